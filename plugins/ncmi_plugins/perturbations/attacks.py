"""L∞ attacks on pixels in [0, 1]. Each returns candidates; whether they work is for the real runtime to say."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Network = Callable[[Tensor], Tensor]


def within(candidates: Tensor, images: Tensor, epsilon: float) -> Tensor:
    return candidates.clamp(images - epsilon, images + epsilon).clamp_(0, 1)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The log-odds against the label. It has cross-entropy's direction, and does not flatten on a confident model."""
    logits = logits.clamp(min=-1e30)
    return logits.scatter(1, labels[:, None], -math.inf).logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]


def ascent(network: Network, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The sign of the gradient, and which images are already misclassified."""
    with torch.enable_grad():
        logits = network(images := images.detach().requires_grad_())
        loss = margin(logits, labels).sum()
        gradient = torch.autograd.grad(loss, images, allow_unused=True)[0] if loss.requires_grad else None
    return torch.zeros_like(images) if gradient is None else gradient.nan_to_num().sign(), logits.argmax(1) != labels


def pgd(
    network: Network,
    images: Tensor,
    labels: Tensor,
    epsilon: float,
    steps: int,
    fooled: Callable[[Tensor, Tensor], Tensor],
    batch: int,
) -> Tensor:
    """Projected gradient ascent with a shrinking step. An image drops out as soon as `fooled` confirms its break."""
    current = images.clone()
    active = torch.arange(len(images), device=images.device)
    for step in range(steps):
        size = epsilon * (0.1 + 0.9 * (1 - step / steps) ** 3)
        still = []
        for part in active.split(batch):
            direction, done = ascent(network, current[part], labels[part])
            if done.any():
                done[done.clone()] = fooled(current[part[done]], labels[part[done]])
            still.append(part := part[~done])
            current[part] = within(current[part] + size * direction[~done], images[part], epsilon)
        if not len(active := torch.cat(still)):
            break
    return current


def square_search(
    model: Network, images: Tensor, labels: Tensor, epsilon: float, queries: int, generator: torch.Generator
) -> Tensor:
    """Random search over squares at the corners of the ε box (Andriushchenko et al., 2020). It needs only outputs."""

    def signs(*shape: int) -> Tensor:
        return (2.0 * torch.randint(2, shape, generator=generator) - 1).to(images.device) * epsilon

    count, channels, height, width = images.shape
    best = (images + signs(count, channels, 1, width)).clamp(0, 1)
    logits = model(best).to(images.device)
    loss = margin(logits, labels)
    active = (logits.argmax(1) == labels).nonzero()[:, 0]
    for query in range(queries):
        if not len(active):
            break
        side = max(1, round(min(height, width) * 0.5 * 0.25 ** (query / queries)))
        top, left = (int(torch.randint(length - side + 1, (), generator=generator)) for length in (height, width))
        window = (..., slice(top, top + side), slice(left, left + side))
        trial = best[active]
        trial[window] = (images[window][active] + signs(len(active), channels, 1, 1)).clamp(0, 1)
        logits = model(trial).to(images.device)
        new = margin(logits, labels[active])
        right = logits.argmax(1) == labels[active]
        better = (new >= loss[active]) | ~right
        best[active[better]], loss[active[better]] = trial[better], new[better]
        active = active[right]
    return best
