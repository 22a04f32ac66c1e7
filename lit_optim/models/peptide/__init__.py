"""Two de novo peptide sequencers: a recursive one, and one that follows ladders of ions."""

from lit_optim.models.peptide.data import PeptideData
from lit_optim.models.peptide.ladder_module import LadderSequencer
from lit_optim.models.peptide.module import PeptideSequencer
from lit_optim.models.peptide.simulator import Stage
from lit_optim.models.peptide.spectra import Preprocessing

__all__ = ["LadderSequencer", "PeptideData", "PeptideSequencer", "Preprocessing", "Stage"]
