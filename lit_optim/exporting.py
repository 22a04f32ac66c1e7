"""`lit-optim export`."""

import argparse
import importlib
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from lit_optim.errors import import_extra, require
from lit_optim.startup import import_quickly
from lit_optim.tables import align

ROUNDS = 3


def run(args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lit-optim export", description="Write a model as ONNX, and check it against PyTorch."
    )
    add = parser.add_argument
    add("--ckpt_path", required=True, help="Of a peptide sequencer, a formula VAE or a GPT")
    add("--output", type=Path, default=Path("onnx"), help="A folder, by default onnx")
    add("--int8", action="store_true", help="Also write INT8, and compare it with float32")
    add("--val_path", help="Data for that comparison. By default, the run's validation data")
    export(**vars(parser.parse_args(args[1:])))


def export(ckpt_path: str, output: Path, int8: bool, val_path: str | None) -> None:
    checkpoints = import_quickly("lit_optim.training.checkpoints")  # `--help` has no need of it
    from lit_optim.shipping import graphs

    import_extra("onnxruntime", "export")
    output = output.expanduser()
    require(
        not output.is_file() and output.suffix.lower() != ".onnx",
        f"--output must name a folder, as a model has several files, not {output}.",
    )
    require(int8 or not val_path, "--val_path is for the comparison that --int8 makes.")
    checkpoint = checkpoints.load(ckpt_path)
    model = checkpoints.model_in(checkpoint)
    require(bool(model), f"{ckpt_path} holds no peptide sequencer, formula VAE or GPT.")
    exporter = importlib.import_module(f"lit_optim.models.{model}.exporting")
    with graphs.quiet():
        shipment = exporter.shipment(checkpoint, val_path, with_data=int8)
    del checkpoint

    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", dir=output) as name:
        folder, lines = Path(name), []
        for stem, graph in shipment.graphs.items():
            error = graphs.write(graph, folder / f"{stem}.onnx")
            lines.append(f"{stem}.onnx agrees with PyTorch to {error:.0e} of its outputs' size.")
            if int8:
                graphs.quantize(folder / f"{stem}.onnx", folder / f"{stem}.int8.onnx")
        if int8:
            lines += ["", _comparison(shipment, folder), ""]
        for name, text in shipment.texts.items():
            (folder / name).write_text(text, encoding="utf-8")
        for stale in (x for stem in shipment.graphs for x in output.glob(f"{stem}.int8.onnx*")):
            stale.unlink()  # it belongs to the float32 file that is being replaced
        names = [file.replace(output / file.name).name for file in sorted(folder.iterdir())]
    print(*lines, f"Wrote to {output}: {', '.join(names)}", sep="\n")


def _comparison(shipment: Any, folder: Path) -> str:
    import torch

    from lit_optim.shipping.graphs import Session

    ends = {"float32": ".onnx", "INT8": ".int8.onnx"}
    sides = {
        kind: {stem: Session(folder / f"{stem}{end}") for stem in shipment.graphs}
        for kind, end in ends.items()
    }
    rates: dict[str, list[float]] = {kind: [] for kind in sides}
    with torch.no_grad():
        qualities = [shipment.evaluate(runners) for runners in sides.values()]
        for kind, runners in [*sides.items()] * ROUNDS:
            start = time.perf_counter()
            rates[kind].append(shipment.work(runners) / (time.perf_counter() - start))
    sizes = [
        sum(file.stat().st_size for x in shipment.graphs for file in folder.glob(f"{x}{end}*"))
        / 2**20
        for end in ends.values()
    ]
    columns = (sizes, list(map(statistics.median, rates.values())), qualities)
    rows = [
        (kind, f"{size:,.1f}", f"{rate:,.0f}", f"{quality:.4f}")
        for kind, size, rate, quality in zip(sides, *columns, strict=True)
    ]
    changes = [f"{new / old - 1:+.2%}" if old else "" for old, new in columns]
    header = ("onnxruntime", "MiB", f"{shipment.unit}/s", shipment.quality)
    return align([header, *rows, ("change", *changes)], range(1, 4))
