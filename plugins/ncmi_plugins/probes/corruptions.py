"""Common corruptions at three severities, made in batches on the model's device."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ncmi_audit.contracts import ProbeContext, ProbeResult
from ncmi_audit.measures.accumulator import NCMIAccumulator
from ncmi_audit.record import Chart, Exhibits, Finding, Measures, Series, Table
from ncmi_plugins.probes.jpeg import jpeg

_SEVERITIES = ("mild", "moderate", "severe")
_CHUNK_VALUES = 2**21


def _scale(images: Tensor) -> float:
    """Lengths are stated for 32 pixels. They grow more slowly than the side, as the detail that models use does."""
    return (min(images.shape[2:]) / 32) ** 0.75


def _random(draw: Callable[..., Tensor], shape: tuple[int, ...], like: Tensor, generator: torch.Generator) -> Tensor:
    """Drawn on the host, so that every device sees the same images."""
    return draw(shape, generator=generator).to(like.device, non_blocking=True)


def noise(images: Tensor, sigma: float, generator: torch.Generator) -> Tensor:
    return images + sigma * _random(torch.randn, images.shape, images, generator)


def speckles(images: Tensor, share: float, generator: torch.Generator) -> Tensor:
    draws = _random(torch.rand, (len(images), 1, *images.shape[2:]), images, generator)
    return torch.where(draws < share, (draws < share / 2).float(), images)


def blur(images: Tensor, sigma: float, _: torch.Generator) -> Tensor:
    sigma, channels = sigma * _scale(images), images.shape[1]
    radius = math.ceil(3 * sigma)
    taps = (-(torch.arange(-radius, radius + 1.0, device=images.device) ** 2) / (2 * sigma**2)).softmax(0)
    images = functional.pad(images, (radius,) * 4, mode="replicate")
    for shape in ((1, -1), (-1, 1)):
        images = functional.conv2d(images, taps.view(1, 1, *shape).repeat(channels, 1, 1, 1), groups=channels)
    return images


def pixelate(images: Tensor, share: float, _: torch.Generator) -> Tensor:
    block = max(2, round(2 * _scale(images)))
    blocky = functional.interpolate(functional.avg_pool2d(images, block, ceil_mode=True), scale_factor=float(block))
    return torch.lerp(images, blocky[:, :, : images.shape[2], : images.shape[3]], share)


def contrast(images: Tensor, kept: float, _: torch.Generator) -> Tensor:
    return torch.lerp(images.mean((2, 3), keepdim=True), images, kept)


CORRUPTIONS: dict[str, tuple[Callable[[Tensor, float, torch.Generator], Tensor], tuple[float, float, float]]] = {
    "noise": (noise, (0.02, 0.05, 0.1)),
    "speckles": (speckles, (0.005, 0.02, 0.05)),
    "blur": (blur, (0.45, 0.7, 1.0)),
    "pixelation": (pixelate, (0.35, 0.7, 1.0)),
    "JPEG": (lambda images, quality, _: jpeg(images, quality), (75, 40, 15)),
    "contrast": (contrast, (0.65, 0.4, 0.2)),
    "brightness": (lambda images, added, _: images + added, (0.1, 0.25, 0.4)),
}


def corrupt(images: Tensor, name: str, severity: int, generator: torch.Generator) -> Tensor:
    """Rounded to 8 bits, as a real image would be."""
    function, amounts = CORRUPTIONS[name]
    return (function(images, amounts[severity], generator).clamp(0, 1) * 255).round() / 255


def _under(context: ProbeContext, name: str, severity: int) -> tuple[Measures | None, Tensor]:
    """The measures, unless the model gives NaN, and which images it gets wrong."""
    subject, generator = context.subject, torch.Generator().manual_seed(context.settings.seed)
    sums, step = NCMIAccumulator(context.labels.unique().tolist()), max(1, _CHUNK_VALUES // context.images[0].numel())
    wrong, finite = [], []
    for images, labels in zip(context.images.split(step), context.labels.split(step), strict=True):
        logits = subject(corrupt(images.to(subject.device), name, severity, generator))
        sums.update(logits, labels)
        finite.append(logits.amax(1).isfinite())
        wrong.append((logits.argmax(1) != labels.to(logits.device)) | ~finite[-1])
    return sums.compute() if torch.cat(finite).all() else None, torch.cat(wrong).cpu()


class Corruptions:
    """Accuracy under noise, blur, JPEG, pixelation and changes of contrast and brightness."""

    def run(self, context: ProbeContext) -> ProbeResult:
        clean = float((context.logits.argmax(1) == context.labels).double().mean())
        results = {(name, level): _under(context, name, level) for name in CORRUPTIONS for level in range(3)}
        curves = {
            name: [1 - float(results[name, level][1].double().mean()) for level in range(3)] for name in CORRUPTIONS
        }
        failed = torch.stack([wrong for _, wrong in results.values()]).double().mean(0).numpy()
        mean, worst = 1 - float(failed.mean()), min(curves, key=lambda name: float(np.mean(curves[name])))
        chart = Chart(
            title="Accuracy under corruption",
            x_label="severity (0 is clean)",
            y_label="top-1",
            y_format="percent",
            series=[Series(name=name, x=[0, 1, 2, 3], y=[clean, *curve]) for name, curve in curves.items()],
        )
        table = Table(
            title="Top-1 by corruption",
            columns={"Corruption": "text", "Mild": "percent", "Moderate": "percent", "Severe": "percent"},
            rows=[[name, *curve] for name, curve in curves.items()],
        )
        findings = []
        if fragile := [f"{name} ({curve[0]:.0%})" for name, curve in curves.items() if curve[0] < clean - 0.15]:
            findings.append(
                Finding(
                    level="warning",
                    title="Even mild corruption costs a lot of accuracy",
                    detail=f"From {clean:.0%} on the clean probe images, top-1 falls under mild {', '.join(fragile)}.",
                    action="If deployed images can look like that, train with it as an augmentation.",
                )
            )
        return ProbeResult(
            title="Corruptions",
            summary=f"Common corruptions take top-1 from {clean:.1%} to {mean:.1%} on average over "
            f"{len(failed):,} probe images; {worst} hurts most.",
            exhibits=Exhibits(charts=[chart], tables=[table]),
            scores={"clean_accuracy": clean, "corrupted_accuracy": mean},
            failures={"corrupted error": failed},
            conditions={f"{_SEVERITIES[level]} {name}": m for (name, level), (m, _) in results.items() if m},
            columns={"corrupted_error": failed},
            findings=findings,
        )
