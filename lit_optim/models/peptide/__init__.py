"""A recursive de novo peptide sequencer."""

from lit_optim.models.peptide.data import PeptideData
from lit_optim.models.peptide.module import PeptideSequencer
from lit_optim.models.peptide.simulator import Stage
from lit_optim.models.peptide.spectra import Preprocessing

__all__ = ["PeptideData", "PeptideSequencer", "Preprocessing", "Stage"]
