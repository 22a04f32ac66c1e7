"""`lit-optim generate` for a formula VAE."""

import math
from typing import Any

import torch

from lit_optim.errors import InputError, require, require_positive
from lit_optim.hardware.device import default_device
from lit_optim.models.formula_vae.batches import Sample
from lit_optim.models.formula_vae.formulas import END, Formula, Unusable, decode, parse
from lit_optim.models.formula_vae.module import FormulaVAE
from lit_optim.training.batches import copied

NEAR_SPREAD, ROWS_AT_ONCE = 1.1, 256


@torch.no_grad()
def write(
    checkpoint: dict[str, Any],
    prompt: str = "",
    towards: str | None = None,
    num_samples: int = 10,
    spread: float | None = None,
    tc: float = math.nan,
    seed: int | None = None,
    **options: Any,
) -> None:
    require(bool(prompt), "Give --prompt, the formula to sample near.")
    require_positive(num_samples=num_samples)
    spread = (0 if towards else NEAR_SPREAD) if spread is None else spread
    require(spread >= 0, f"spread cannot be {spread}.")
    ends = [Sample(_given(text), tc) for text in (prompt, towards or prompt)]
    model = FormulaVAE.restored(checkpoint).to(default_device()).eval()
    first, last = model.encode(copied(model.featurizer(ends), model.device))

    generator = torch.Generator()
    generator.seed() if seed is None else generator.manual_seed(seed)
    known, found = set(model.compositions.tolist()), []
    for shares in torch.linspace(0, 1, num_samples).split(ROWS_AT_ONCE):
        z = first.lerp(last, shares[:, None].to(model.device))
        noise = torch.randn(z.shape, generator=generator).to(model.device)
        z += spread * z.square().mean(1, keepdim=True).sqrt() * noise
        draw = int(torch.randint(2**62, (), generator=generator))
        for tokens in model.spell(model.remembered(z), seed=draw, **options).tolist():
            found.append(key := composition_of(tokens))
            verdict = "invalid" if key is None else "known" if key in known else "new"
            print(f"{verdict:8}{decode(tokens)}")
    valid = [key for key in found if key is not None]
    print(
        f"\nValid: {len(valid)} of {num_samples}. Distinct compositions: {len(set(valid))}. "
        f"Of those, not in the training data: {len(set(valid) - known)}."
    )


def composition_of(tokens: list[int]) -> int | None:
    """None unless the tokens are a finished formula, spelled as the training data would be."""
    try:
        formula = parse(decode(tokens))
    except Unusable:
        return None
    valid = END in tokens and formula.tokens() == tokens[: tokens.index(END) + 1]
    return formula.composition() if valid else None


def _given(text: str) -> Formula:
    try:
        formula = parse(text)
    except Unusable as reason:
        raise InputError(f"Cannot read the formula {text!r}: {reason}.") from None
    for change in formula.changes:
        print(f"{text}: {change}.")
    return formula
