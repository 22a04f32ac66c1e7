"""Tables for the terminal."""

from collections.abc import Container, Sequence


def align(rows: Sequence[Sequence[str]], numbers: Container[int] = ()) -> str:
    """Columns whose index is in `numbers` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            cell.rjust(widths[n]) if n in numbers else cell.ljust(widths[n])
            for n, cell in enumerate(row)
        )
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)
