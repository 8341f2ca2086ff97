"""Temperature scaling, folded into the model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import torch

from ncmi_audit.contracts import Candidate, Stage, StageContext, Subject, Trainable, Unsupported
from ncmi_audit.record import Audit, Finding, Verdict
from ncmi_audit.toolkit import fit_temperature

if TYPE_CHECKING:
    from onnx import ModelProto


def _with_scaled_head(model: Subject, temperature: float) -> Trainable:
    copy = model.trainable()
    if copy.head is None:
        raise Unsupported("it has no final linear layer")
    for weights in copy.head.parameters():
        weights.data /= temperature
    return copy


def _with_division(model: Subject, temperature: float) -> ModelProto:
    """A Div after the logits, and so before any final Softmax. This suits a quantised graph too."""
    from onnx import helper, numpy_helper

    from ncmi_plugins.onnx_graph import surgery
    from ncmi_plugins.onnx_graph.interface import score_tensor

    graph = model.model.to_onnx(model.example)
    scores = score_tensor(graph.graph, model.entry.output_name if model.model.facts.format == "ONNX" else None)
    taken = {name for node in graph.graph.node for name in node.output}
    raw = next(name for count in range(len(taken) + 1) if (name := f"uncalibrated_{count}") not in taken)
    nodes = list(graph.graph.node)
    place, maker = next((place, node) for place, node in enumerate(nodes) if scores in node.output)
    maker.output[list(maker.output).index(scores)] = raw
    dtype = model.model(model.example.to(model.device)).cpu().numpy().dtype
    graph.graph.initializer.append(numpy_helper.from_array(np.array(temperature, dtype), f"{raw}_temperature"))
    nodes.insert(place + 1, helper.make_node("Div", [raw, f"{raw}_temperature"], [scores]))
    surgery.refill(graph.graph.node, nodes)
    surgery.tidy(graph)
    return graph


class Calibrate(Stage):
    """Divides the logits by the temperature that best fits the selection images. No prediction changes."""

    needs_selection = True
    follows_any = True
    label = "calibrated"

    def apply(self, model: Subject, context: StageContext) -> Iterator[Candidate]:
        sample = context.selection()
        logits = model(sample.images).cpu()
        temperature = fit_temperature(lambda: [(logits, sample.labels)])
        if temperature is None or (logits.argmax(1) == sample.labels).all():
            temperature = 1.0
            detail = "No temperature fits the selection images, as when the model gets all of them right."
            context.report(Finding(level="warning", title="The model was left as it was", detail=detail))
        wanted = (logits[:32] / temperature).softmax(1)
        summary = f"Its logits are divided by {temperature:.2f}, fitted on {len(logits):,} selection images."
        for fold in (_with_scaled_head, _with_division):
            with suppress(Unsupported):
                folded = fold(model, temperature)
                # Something may stand between the last layer and the outputs.
                if torch.allclose(context.subject(folded)(sample.images[:32]).cpu().softmax(1), wanted, atol=0.01):
                    yield Candidate("calibrated", folded, summary, {"temperature": temperature})
                    return
        raise Unsupported("its logits cannot be reached", "Export it without its final activation.")

    def verdict(self, audit: Audit) -> Verdict | None:
        if not audit.with_role("result")[0].parent:
            return None
        before, after = (
            audit.with_role(role)[0].splits[audit.sign_off].calibration_error or 0 for role in ("original", "result")
        )
        line = f"Calibration error goes from {before:.1%} to {after:.1%}"
        if len(audit.stages) > 1:
            return Verdict(tone="neutral", headline="", detail=[f"{line}."])
        paired = audit.with_role("result")[0].comparison
        changed = (
            f"{paired.changed:,} near ties broken otherwise" if paired and paired.changed else "the same predictions"
        )
        return Verdict(tone="good" if after < 0.8 * before else "neutral", headline=f"{line}, with {changed}.")
