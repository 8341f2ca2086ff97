"""What each layer does to the outputs when it alone is in 8 bits."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor
from torch.func import functional_call

from ncmi_audit.contracts import Degradation, StageContext, Unsupported
from ncmi_audit.toolkit import track
from ncmi_plugins.stages.aware import RoundedWeights
from ncmi_plugins.stages.float_graph import FloatGraph
from ncmi_plugins.stages.qdq import Mode, Plan, Quantiser, levels_of
from ncmi_plugins.stages.sensitivity import harms, ranking_images

RANKINGS: dict[str, Callable[[Degradation], float]] = {
    "kl": lambda degradation: degradation.kl,
    "ncmi": lambda degradation: degradation.ncmi_shift or 0.0,
    "top1": lambda degradation: degradation.drop + 1e-6 * degradation.kl,  # top-1 is full of ties
}


def _in_8_bits(quantiser: Quantiser, name: str, mode: Mode, layer: Any, x: Tensor) -> Tensor:
    node = quantiser.layers[name].node
    target = quantiser.target
    ranges = quantiser.statistics.ranges if mode == "integer" else {}
    if node.input[0] in ranges:
        x = target.rounded(ranges[node.input[0]], x)
    y = functional_call(layer, {"weight": RoundedWeights(levels_of(mode, target))(layer.weight)}, x)
    if node.op_type == "Conv" and node.output[0] in ranges and not target.signed:
        return target.rounded(ranges[node.output[0]], y)
    return y


def _estimated(source: FloatGraph, quantiser: Quantiser, mode: Mode, images: int) -> dict[str, float]:
    """For the layers that the executor holds as such."""
    module = source.in_torch()
    names = {output: name for output, name in quantiser.layer_of.items() if output in module.weighted}
    changed = {key: partial(_in_8_bits, quantiser, name, mode, module.weighted[key]) for key, name in names.items()}
    found = harms(module, source.to_logits, source.inputs[:images].to(source.device), changed) if changed else {}
    return {names[output]: harm for output, harm in found.items()}


def layer_harms(
    source: FloatGraph, quantiser: Quantiser, context: StageContext, mode: Mode, rank_by: str
) -> dict[str, float]:
    """KL comes from one backward pass. Whatever that cannot give takes a whole forward pass for each layer."""
    images = ranking_images(sum(layer.macs for layer in quantiser.layers.values()))
    found = {}
    if rank_by == "kl":
        with suppress(Unsupported):
            found = _estimated(source, quantiser, mode, images)
    untouched: Plan = dict.fromkeys(quantiser.layers, "float")
    for name in track([name for name in untouched if name not in found], "Measuring each layer's sensitivity"):
        found[name] = RANKINGS[rank_by](context.evaluate(quantiser.build({**untouched, name: mode}), images))
    return {name: found[name] for name in untouched}
