"""The distillation loss of Hinton, Vinyals and Dean (2015)."""

from torch import Tensor


def distillation_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """τ²·KL(teacher ‖ student) for each row of logits. The teacher gets no gradient."""
    ours, theirs = ((x.float() / temperature).log_softmax(-1) for x in (student, teacher.detach()))
    return temperature**2 * (theirs.exp() * (theirs - ours)).sum(-1)
