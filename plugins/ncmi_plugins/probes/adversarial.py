"""Robust accuracy over a range of ε, and each image's smallest breaking ε."""

import math
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from ncmi_audit.contracts import ProbeContext, ProbeResult, Subject
from ncmi_audit.errors import Unsupported
from ncmi_audit.record import Chart, Exhibits, Finding, Series, Table
from ncmi_audit.toolkit import choose_device, out_of_memory
from ncmi_plugins.perturbations.attacks import Network, apgd, ascent, pgd, square_search, within
from ncmi_plugins.probes.options import AdversarialOptions

LEVELS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)  # ε × 255
HEADLINE = 1.0
_QUERIES, _CHECK_QUERIES, _CHECK_IMAGES = 100, 40, 32


class AttackSuite:
    """Attacks on one model. For each attack, `broken_at` holds every image's smallest breaking level: 0 if it is
    wrong to begin with, and infinity if it held."""

    def __init__(self, context: ProbeContext, options: AdversarialOptions) -> None:
        self.subject = context.subject
        self.steps = options.pgd_steps
        self.restarts = options.apgd_restarts
        self.device = choose_device(context.settings.device)
        self.images = context.images.to(self.device)
        self.labels = context.labels.to(self.device)
        self.start = torch.where(context.logits.argmax(1) == context.labels, math.inf, 0.0).to(self.device)
        self.whole = self._sees_only_whole_levels()
        self.levels = [level for level in LEVELS if level >= 1 or not self.whole]
        self.batch = max(1, self.subject.batch_size // 2)
        self.generator = torch.Generator().manual_seed(context.settings.seed)
        self.broken_at: dict[str, Tensor] = {}

    def _sees_only_whole_levels(self) -> bool:
        """True of integer input, and of a model that rounds its input to 8 bits."""
        if self.subject.model.facts.input_range:
            return True
        sample = (self.images[:8] * 255).round() / 255
        nudge = 0.4 / 255 * torch.randn(sample.shape, generator=torch.Generator().manual_seed(0)).sign().to(self.device)
        return torch.equal(self.subject(sample), self.subject((sample + nudge).clamp(0, 1)))

    def fooled(self, candidates: Tensor, labels: Tensor) -> Tensor:
        return self.subject(candidates).argmax(1).to(self.device) != labels

    def _judge(self, attack: str, indices: Tensor, candidates: Tensor, level: float) -> None:
        """Hold the candidates to the budget, whatever the attack did, and ask the real runtime."""
        wrong = self.fooled(within(candidates, self.images[indices], level / 255), self.labels[indices])
        self.broken_at.setdefault(attack, self.start.clone())[indices[wrong]] = level

    def worst(self) -> Tensor:
        return torch.stack([self.start, *self.broken_at.values()]).amin(0)

    def standing(self, level: float) -> Tensor:
        return (self.worst() > level).nonzero()[:, 0]

    def fgsm(self, network: Network) -> float:
        """Returns the share of images that have a gradient at all."""
        record = self.broken_at["FGSM"] = self.start.clone()
        moved = []
        for part in (self.start > 0).nonzero()[:, 0].split(self.batch):
            direction = ascent(network, self.images[part], self.labels[part])[1]
            moved.append(direction.flatten(1).any(1))
            for level in self.levels:
                if (left := record[part] > level).any():
                    self._judge("FGSM", part[left], self.images[part[left]] + level / 255 * direction[left], level)
        return float(torch.cat(moved).float().mean())

    def iterate(self, attack: str, network: Network) -> None:
        """From the smallest ε up. An image that has fallen at one ε need not be attacked at a larger one."""
        for level in self.levels:
            if len(left := self.standing(level)):
                found = pgd(
                    network, self.images[left], self.labels[left], level / 255, self.steps, self.fooled, self.batch
                )
                self._judge(attack, left, found, level)

    def restart(self, network: Network) -> None:
        """APGD at the headline ε, from several random starts, on the images that PGD left standing."""
        for _ in range(self.restarts):
            for part in self.standing(HEADLINE).split(self.batch):
                if len(part):
                    steps = 2 * self.steps
                    found = apgd(network, self.images[part], self.labels[part], HEADLINE / 255, steps, self.generator)
                    self._judge("APGD", part, found, HEADLINE)

    def search(self, level: float, queries: int, most: int | None = None) -> float:
        """Returns the share of the images tried that fell."""
        if not len(left := self.standing(level)[:most]):
            return 0.0
        found = square_search(self.subject, self.images[left], self.labels[left], level / 255, queries, self.generator)
        self._judge("black-box search", left, found, level)
        return float((self.worst()[left] <= level).float().mean())

    def gradients_mislead(self) -> bool:
        """Honest gradients leave a blind search next to nothing to find."""
        level = max(
            (level for level in self.levels if len(self.standing(level)) > 0.05 * (self.start > 0).sum()), default=0
        )
        tried = min(_CHECK_IMAGES, len(self.standing(level)))
        return bool(level) and self.search(level, _CHECK_QUERIES, _CHECK_IMAGES) * tried > max(1, 0.1 * tried)

    def with_gradients(self) -> str | None:
        """None if they served, else why not."""
        try:
            network = self.subject.differentiable(self.device)
        except Unsupported as reason:
            return reason.cause
        while True:
            try:
                if self.fgsm(network) < 0.5:
                    return "its gradient is zero for most images"
                self.iterate("PGD", network)
                self.restart(network)
                break
            except RuntimeError as error:
                if not out_of_memory(error) or self.batch == 1:
                    raise
                self.batch //= 2
        return (
            "a blind search breaks images that its gradients could not, so they are masked"
            if self.gradients_mislead()
            else None
        )

    def without_gradients(self, baseline: Subject | None) -> None:
        if (
            baseline
            and baseline.outputs == self.subject.outputs
            and baseline.class_map.outputs == self.subject.class_map.outputs
        ):
            with suppress(Unsupported):
                self.iterate("transfer from the baseline", baseline.differentiable(self.device))
        for level in self.levels:
            self.search(level, _QUERIES)


def _accuracy(broken_at: Tensor, levels: list[float]) -> list[float]:
    return [float((broken_at > level).double().mean()) for level in [0, *levels]]


def _exhibits(suite: AttackSuite, name: str) -> Exhibits:
    curves = {"FGSM": suite.broken_at["FGSM"]} if "FGSM" in suite.broken_at else {}
    points = {
        label: _accuracy(broken_at, suite.levels) for label, broken_at in (curves | {name: suite.worst()}).items()
    }
    chart = Chart(
        title="Accuracy under attack",
        note="No pixel moves by more than ε. An ordinary model is near 0 % by 8/255, so compare models at the left.",
        x_label="ε × 255",
        y_label="top-1",
        y_format="percent",
        series=[Series(name=label, x=[0, *suite.levels], y=list(curve)) for label, curve in points.items()],
    )
    table = Table(
        title="Top-1 by ε",
        columns={
            "Attack": "text",
            "Clean": "percent",
            **dict.fromkeys((f"{level:g}/255" for level in suite.levels), "percent"),
        },
        rows=[[label, *curve] for label, curve in points.items()],
    )
    return Exhibits(charts=[chart], tables=[table])


class Adversarial:
    """FGSM and PGD in L∞; a black-box search and transfer where gradients fail."""

    def __init__(self, options: AdversarialOptions) -> None:
        self.options = options

    def run(self, context: ProbeContext) -> ProbeResult:
        suite = AttackSuite(context, self.options)
        findings = []
        right = suite.start > 0
        trouble = suite.with_gradients() if right.any() else None
        if trouble:
            suite.without_gradients(context.baseline)
            findings.append(
                Finding(
                    level="warning",
                    title="Robustness could be tested only with weaker attacks",
                    detail=f"Gradient attacks do not work on this model: {trouble}. The curve is an upper bound and "
                    "likely far too high, so no robust accuracy is credited.",
                    action="For a true figure, audit a differentiable form of the same model.",
                )
            )
        worst = suite.worst()
        clean, robust = _accuracy(worst, [HEADLINE])
        name = " and ".join(attack for attack in suite.broken_at if attack != "FGSM") or "PGD"
        restarts = f", then APGD from {suite.restarts} random starts," if suite.restarts else ""
        how = (
            f"With no usable gradient, {name} leaves at most"
            if trouble
            else f"A {suite.steps}-step PGD attack{restarts} leaves"
        )
        if not trouble and robust < clean / 2:
            findings.append(
                Finding(
                    level="note",
                    title="An invisible attack breaks most of its answers",
                    detail=f"At ε = 1/255, top-1 falls from {clean:.0%} to {robust:.0%}. That is usual for a model not "
                    "trained against it.",
                    action="If someone may craft its inputs, harden it.",
                    topic="attack",
                )
            )
        breaking = worst.cpu().numpy().astype(float) / 255
        return ProbeResult(
            title="Adversarial attacks",
            summary=f"{how} {robust:.1%} top-1 at ε = 1/255, from {clean:.1%} on {len(worst):,} probe images.",
            exhibits=_exhibits(suite, name),
            scores={
                "clean_accuracy": clean,
                "robust_accuracy": None if trouble else robust,
                "robust_upper_bound": robust,
            },
            failures={"attack success": np.where(right.cpu(), (worst <= HEADLINE).cpu(), np.nan)},
            columns={"breaking_epsilon": breaking},
            findings=findings,
        )
