"""torchmetrics classes over pure functions."""

from lit_optim.metrics.exact_match import SequenceExactMatch

__all__ = ["SequenceExactMatch"]
