"""What the model looks at in the classes whose outputs scatter most."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ncmi_audit.contracts import ProbeContext, ProbeResult
from ncmi_audit.errors import Unsupported
from ncmi_audit.record import Exhibits, Finding, Gallery, Picture
from ncmi_audit.toolkit import choose_device, thumbnail, unit_pixels
from ncmi_plugins.perturbations.attacks import Network

_CLASSES, _EACH_END, _STEPS = 3, 2, 12


def heat_maps(network: Network, images: Tensor, targets: Tensor, batch: int) -> Tensor:
    """Integrated gradients from each image's mean colour: N×1×H×W, smoothed and scaled to [0, 1]."""
    from captum.attr import IntegratedGradients

    plain = images.mean((2, 3), keepdim=True).expand_as(images)
    method = IntegratedGradients(lambda x: network(x).log_softmax(1))
    with torch.enable_grad():
        credit = method.attribute(images, plain, targets, n_steps=_STEPS, internal_batch_size=max(batch, len(images)))
    heat = credit.detach().abs().sum(1, keepdim=True).float()
    radius = round(min(images.shape[2:]) / 40)
    for _ in range(2):
        heat = functional.avg_pool2d(heat, 2 * radius + 1, 1, radius, count_include_pad=False)
    return heat / heat.amax((2, 3), keepdim=True).clamp(min=1e-30)


def _overlay(image: Tensor, heat: Tensor) -> np.ndarray:
    fire = torch.cat([2.5 * heat, 2.5 * heat - 1, 4 * heat - 3]).clamp(0, 1)
    return torch.lerp(0.6 * image.mean(0, keepdim=True).expand_as(fire), fire, heat.sqrt()).cpu().numpy()


class Attribution:
    """Captum heat maps for the most diffuse classes."""

    def run(self, context: ProbeContext) -> ProbeResult:
        scored = context.scored
        names = context.subject.output_names
        device = choose_device(context.settings.device)
        spread = {label: m.ncmi for label, m in scored.sums.per_class().items() if m.ncmi is not None}
        if not spread:
            raise Unsupported("NCMI for at least one class")
        network = None
        findings = []
        galleries = []
        try:
            network = context.subject.differentiable(device)
        except Unsupported as reason:
            findings.append(
                Finding(
                    level="note", title="There are no heat maps", detail=f"They need gradients, but {reason.cause}."
                )
            )
        # The probes' budget shrinks for a very large input, and heat maps cost more than any other pass.
        pairs = max(1, len(context.labels) // 2)
        diffuse = sorted(spread, key=lambda label: -spread[label])[: min(_CLASSES, max(1, pairs // _EACH_END))]
        samples = scored.samples
        for label in diffuse:
            members = np.flatnonzero(scored.labels == label)
            members, ends = (
                members[np.argsort(samples.distance[members], kind="stable")],
                min(_EACH_END, pairs, len(members) // 2),
            )
            chosen = np.concatenate([members[:ends], members[-ends:]])
            images = unit_pixels(scored.pixels.batch(chosen)).to(device)
            shown = [[thumbnail(image.cpu().numpy())] for image in images]
            if network:
                targets = torch.from_numpy(samples.predicted[chosen]).to(device)
                for own, image, heat in zip(
                    shown, images, heat_maps(network, images, targets, context.subject.batch_size // 2), strict=True
                ):
                    own.append(thumbnail(_overlay(image, heat)))
            captions = [
                [
                    f"{'nearest' if place < ends else 'farthest'}: distance {samples.distance[index]:.2f}",
                    f"model: {names[samples.predicted[index]]} ({samples.confidence[index]:.0%})",
                    scored.pixels.split.ids[index],
                ]
                for place, index in enumerate(chosen.tolist())
            ]
            leans = ", ".join(f"{name} ({mass:.0%})" for name, mass in scored.leanings[label])
            pictures = [Picture(images=own, caption=caption) for own, caption in zip(shown, captions, strict=True)]
            galleries.append(
                Gallery(
                    title=f"{names[label]}: NCMI {spread[label]:.3f}",
                    note=f"Its centroid leans toward {leans}.",
                    pictures=pictures,
                )
            )
        return ProbeResult(
            title="The most diffuse classes",
            summary="For each, the images nearest to and farthest from its centroid."
            + (" Bright areas weighed most in the model's answer, by integrated gradients." if network else ""),
            exhibits=Exhibits(galleries=galleries),
            findings=findings,
        )
