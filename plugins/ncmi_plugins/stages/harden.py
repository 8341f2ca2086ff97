"""Training against corruptions or an attack, at a stated cost in clean accuracy."""

from collections.abc import Iterator
from dataclasses import replace
from types import MappingProxyType

import torch
from torch import Tensor, nn

from ncmi_audit.contracts import Batch, Candidate, StageContext, Subject, Trainable, TrainConfig
from ncmi_audit.record import Audit, Format, ModelRecord, Table, Verdict
from ncmi_audit.toolkit import unit_pixels
from ncmi_plugins.perturbations.attacks import ascent, random_start, within
from ncmi_plugins.perturbations.corruptions import TRAINED_KINDS, corrupt, distort
from ncmi_plugins.stages.learn import Learning
from ncmi_plugins.stages.options import HardenOptions

_EPSILON = 1 / 255
_ATTACKED = 0.7  # of each batch
_MAX_DROPS = {"corruptions": 3.0, "attack": 4.0}
_STRENGTHS = (0.9, 0.8, 0.7, 0.55, 0.4, 0.25, 0.1)  # the last tenth costs more clean accuracy than it gains
# The original teaches from the clean image, at four times the weight of the labels.
_DISTIL_WEIGHT = 4.0
_HARDENING = TrainConfig(
    lr=2.5e-4, steps=4800, batch_size=32, optimizer="muon", train_batch_norm=False, teacher_temperature=2
)
_AGAINST_ATTACK_ALONE = replace(_HARDENING, lr=3e-4, steps=3600)


def _groups(images: Tensor, start: float, stop: float, count: int) -> list[Tensor]:
    """Views of a share of the batch, each of which gets a treatment of its own."""
    chosen = images[round(start * len(images)) : round(stop * len(images))]
    return [part for part in chosen.tensor_split(count) if len(part)]


def corrupted(batch: Batch, _: nn.Module, generator: torch.Generator) -> Batch:
    """The first images of the batch get the trained kinds, and the next ones are distorted. A few get both."""
    images = unit_pixels(batch.images).clone()
    for part in _groups(images, 0, 0.32, 4):
        kind, severity = (int(torch.randint(choices, (), generator=generator)) for choices in (len(TRAINED_KINDS), 3))
        part.copy_(corrupt(part, TRAINED_KINDS[kind], severity, generator))
    for part in _groups(images, 0.18, 0.62, 4):
        part.copy_(distort(part, generator))
    return Batch(images, batch.labels, batch.clean)


def attacked(batch: Batch, network: nn.Module, generator: torch.Generator) -> Batch:
    """The last images of the batch, by one step from a random start."""
    images = unit_pixels(batch.images).clone()
    part = slice(len(images) - round(_ATTACKED * len(images)), None)
    start = random_start(images[part], _EPSILON, generator)
    _, direction, _ = ascent(network, start, batch.labels[part])
    images[part] = within(start + 1.25 * _EPSILON * direction, images[part], _EPSILON)
    return Batch(images, batch.labels, batch.clean)


def _score(model: ModelRecord, probe: str, name: str) -> float | None:
    return model.probes[probe].scores.get(name) if probe in model.probes else None


class Harden(Learning):
    """Trains against corruptions, an attack or both, and keeps the cost within --max-drop."""

    options: HardenOptions
    label = "hardened"
    needs_selection = True
    for_other_classes = ("new-head", "finetune")
    advice = MappingProxyType(
        dict.fromkeys(
            ("max_drop", "max_class_drop"), "Harden for more --epochs or at a lower --lr, or allow a larger drop."
        )
    )

    def __init__(self, options: HardenOptions) -> None:
        super().__init__(options.model_copy(update={"distil_weight": _DISTIL_WEIGHT} | options.given()))
        self.max_drop = max(_MAX_DROPS[threat] for threat in options.harden)
        if "attack" in options.harden:  # it must be judged by a stronger attack than it was trained against
            self.suggests = {"apgd_restarts": 2}

    def _within_limit(self, candidate: Candidate, model: Subject, context: StageContext) -> None:
        """Blend the weights back towards the given model's, until the drop on the selection images fits the limit."""
        assert isinstance(candidate.model, Trainable)
        weights = list(candidate.model.module.parameters())
        hardened = [weight.detach().clone() for weight in weights]
        given = list(model.trainable().module.parameters())
        rows: list[list[str | float | None]] = []
        for strength in _STRENGTHS:
            for weight, start, end in zip(weights, given, hardened, strict=True):
                weight.data = torch.lerp(start.data, end, strength)
            degradation = context.evaluate(replace(candidate))
            rows.append([strength, -degradation.likely_drop])
            if degradation.likely_drop + degradation.margin <= context.limit:
                break
        candidate.scores["strength"] = strength
        if strength < _STRENGTHS[0]:
            candidate.summary = f"To stay within --max-drop, only {strength:.0%} of the change in its weights was kept."
        note = f"Estimated on {len(context.selection().labels):,} selection images. "
        note += "The first that fits the limit with a margin for noise is kept."
        columns: dict[str, Format] = {"Change kept": "percent", "Clean top-1, points": "points"}
        candidate.exhibits.tables = [Table(title="Strength of the hardening", note=note, columns=columns, rows=rows)]

    def apply(self, model: Subject, context: StageContext) -> Iterator[Candidate]:
        threats = self.options.harden
        transforms = [
            transform for name, transform in (("corruptions", corrupted), ("attack", attacked)) if name in threats
        ]
        config = replace(_HARDENING if "corruptions" in threats else _AGAINST_ATTACK_ALONE, transforms=transforms)
        for candidate in self.runs(model, context, config):
            self._within_limit(candidate, model, context)
            yield candidate

    def verdict(self, audit: Audit) -> Verdict | None:
        (result,) = audit.with_role("result")
        if not result.comparison:
            return None
        (original,) = audit.with_role("original")
        aims = {
            "attack": [("under attack at ε = 1/255", "adversarial", "robust_accuracy")],
            "corruptions": [
                ("under the corruptions that it trained on", "corruptions", "trained_kinds"),
                ("under those that it never saw", "corruptions", "unseen_kinds"),
            ],
        }
        changes = []
        gains = []
        for where, probe, name in (aim for threat in self.options.harden for aim in aims[threat]):
            before, after = _score(original, probe, name), _score(result, probe, name)
            if before is None or after is None:
                changes.append(f"Top-1 {where} is not known, since the {probe} probe gave no such figure.")
            else:
                changes.append(f"Top-1 {where} goes from {before:.1%} to {after:.1%}.")
                gains.append((after - before, 2 * (after * (1 - after) / result.probes[probe].samples) ** 0.5, where))
        points = -100 * result.comparison.change
        cost = f"for {points:.1f} clean points" if points > 0 else "at no cost in clean accuracy"
        if not gains:
            return Verdict(
                tone="neutral", headline=f"It was hardened {cost}, but the gain was not measured.", detail=changes
            )
        gain, noise, where = max(gains)
        if gain <= noise:
            return Verdict(tone="neutral", headline=f"Hardening made no clear gain, {cost}.", detail=changes)
        return Verdict(tone="good", headline=f"It gains {100 * gain:.0f} points {where}, {cost}.", detail=changes)
