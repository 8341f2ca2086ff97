"""L∞ attacks on pixels in [0, 1]. Each returns candidates; whether they work is for the real runtime to say."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ncmi_audit.toolkit import fast_arithmetic

Network = Callable[[Tensor], Tensor]


def within(candidates: Tensor, images: Tensor, epsilon: float) -> Tensor:
    return candidates.clamp(images - epsilon, images + epsilon).clamp_(0, 1)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The log-odds against the label. It has cross-entropy's direction, and does not flatten on a confident model."""
    logits = logits.clamp(min=-1e30)
    return logits.scatter(1, labels[:, None], -math.inf).logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]


def ascent(network: Network, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's margin, the sign of its gradient, and whether it is misclassified."""
    with torch.enable_grad(), fast_arithmetic(images.device):
        logits = network(images := images.detach().requires_grad_())
        margins = margin(logits, labels)
        gradient = torch.autograd.grad(margins.sum(), images, allow_unused=True)[0] if margins.requires_grad else None
    direction = torch.zeros_like(images) if gradient is None else gradient.nan_to_num().sign()
    return margins.detach(), direction, logits.argmax(1) != labels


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
            _, direction, done = ascent(network, current[part], labels[part])
            if done.any():
                done[done.clone()] = fooled(current[part[done]], labels[part[done]])
            still.append(part := part[~done])
            current[part] = within(current[part] + size * direction[~done], images[part], epsilon)
        if not len(active := torch.cat(still)):
            break
    return current


def random_start(images: Tensor, epsilon: float, generator: torch.Generator) -> Tensor:
    noise = 2 * torch.rand(images.shape, generator=generator).to(images.device) - 1
    return (images + epsilon * noise).clamp(0, 1)


def _checkpoints(steps: int) -> list[int]:
    """At 22 % of the run, and then at intervals that shrink by 3 % of it, to no less than 6 %."""
    shares = itertools.accumulate(max(0.22 - 0.03 * count, 0.06) for count in range(9))
    return sorted({math.ceil(share * steps) for share in shares})


def apgd(
    network: Network, images: Tensor, labels: Tensor, epsilon: float, steps: int, generator: torch.Generator
) -> Tensor:
    """Auto-PGD from a random start (Croce and Hein, 2020), on one batch.

    It has momentum, and each image has a step size of its own. That halves, and the image goes back to its best
    point, when its margin has stopped rising. A point that fools the network counts as better than any other.
    """
    current = previous = best = random_start(images, epsilon, generator)
    value, direction, fooled = ascent(network, current, labels)
    best_value, best_direction = value + 1e6 * fooled, direction
    size = torch.full_like(value, 2 * epsilon)
    rises = torch.zeros_like(value)
    value_at_check, halved, last_check = best_value, torch.ones_like(fooled), 0
    for step in range(1, steps + 1):
        ahead = within(current + size.view(-1, 1, 1, 1) * direction, images, epsilon)
        pull = 0.75 if step > 1 else 1.0
        previous, current = (
            current,
            within(current + pull * (ahead - current) + (1 - pull) * (current - previous), images, epsilon),
        )
        before = value
        value, direction, fooled = ascent(network, current, labels)
        rises += value > before
        better = value + 1e6 * fooled > best_value
        best_value = torch.where(better, value + 1e6 * fooled, best_value)
        best = torch.where(better.view(-1, 1, 1, 1), current, best)
        best_direction = torch.where(better.view(-1, 1, 1, 1), direction, best_direction)
        if step in _checkpoints(steps):
            halved = (rises < 0.75 * (step - last_check)) | (~halved & (best_value <= value_at_check))
            size = torch.where(halved, size / 2, size)
            current = torch.where(halved.view(-1, 1, 1, 1), best, current)
            direction = torch.where(halved.view(-1, 1, 1, 1), best_direction, direction)
            rises, value_at_check, last_check = torch.zeros_like(rises), best_value, step
    return best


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
