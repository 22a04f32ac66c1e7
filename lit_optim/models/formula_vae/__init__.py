"""A variational autoencoder that spells superconductors' formulas from a latent vector."""

from lit_optim.models.formula_vae.data import FormulaData
from lit_optim.models.formula_vae.module import FormulaVAE, decoding_task

__all__ = ["FormulaData", "FormulaVAE", "decoding_task"]
