"""KL divergence in log space."""

from torch import Tensor


def divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """The mean of KL(P ‖ Q). `kl_div` with a differentiable target gives NaN gradients at large logits."""
    return (log_p.exp() * (log_p - log_q)).sum(1).mean()
