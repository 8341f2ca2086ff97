"""Rounding a layer's weights so that its outputs change least (GPTQ, arXiv 2210.17323)."""

import numpy as np
import torch
from torch import Tensor, nn

from ncmi_audit.contracts import StageContext, Subject
from ncmi_plugins.onnx_graph.executor import GraphModule
from ncmi_plugins.stages.float_graph import shuffled
from ncmi_plugins.stages.layerwise import Regression, regressions, set_matrix

FOUR_BITS = (-8, 7)
_FITTING_MACS, _FEWEST_FITTING_IMAGES = 1e12, 64
_BLOCK = 64  # columns whose errors are passed on to the rest at once


def _scales(weights: Tensor, importance: Tensor, bounds: tuple[int, int]) -> Tensor:
    """For each row the step with the least error. With few levels, that clips the largest weights."""
    widest = torch.maximum(weights.amin(1) / bounds[0], weights.amax(1) / bounds[1]).clamp(min=1e-12)
    trials = widest * torch.linspace(0.5, 1, 11, device=weights.device)[:, None]
    errors = [
        ((weights / scale[:, None]).round().clamp(*bounds) * scale[:, None] - weights).square() @ importance
        for scale in trials
    ]
    return trials.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]


def compensated(matrix: Tensor, regression: Regression, bounds: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The matrix with its weights on a grid, and each row's step.

    Columns are rounded in turn, the loudest input's first, and the later ones make up for the error. So does the bias,
    which comes last and is not rounded.
    """
    columns = regression.columns
    scale = _scales(matrix[:, :columns], regression.gram.diagonal()[:columns], bounds)
    order = regression.order.flip(0)
    # With gram = R·Rᵀ and R upper triangular, the best value of a column follows from the errors of those before it.
    factor = regression.factor.flip(0, 1)
    factor = factor / factor.diagonal()
    exact = (matrix[:, order] / scale[:, None]).T.contiguous()
    levels = exact.clone()
    for start in range(0, len(order), _BLOCK):
        stop = min(start + _BLOCK, len(order))
        levels[start:stop].addmm_(factor[:start, start:stop].T, exact[:start] - levels[:start])
        for column in range(start, min(stop, columns)):
            levels[column].round_().clamp_(*bounds)
            levels[column + 1 : stop].addr_(factor[column, column + 1 : stop], exact[column] - levels[column])
    return (levels.T * scale[:, None])[:, order.argsort()], scale


def fitting_inputs(model: Subject, context: StageContext, macs: int) -> Tensor:
    """With their mirrors: a late layer has more weights in a filter than a few images have places."""
    images = shuffled(context.calibration().images)
    most = max(_FEWEST_FITTING_IMAGES, int(_FITTING_MACS / macs))
    return model.normalise(torch.cat([images, images.flip(3)])[:most]).to(context.device)


def round_layer(layer: nn.Module, matrix: Tensor, regression: Regression, bounds: tuple[int, int]) -> np.ndarray:
    """Give the layer the rounded matrix. Returns its steps."""
    rounded, scale = compensated(matrix, regression, bounds)
    set_matrix(layer, rounded)
    return scale.cpu().numpy()


@torch.no_grad()
def round_each(
    copy: GraphModule, original: GraphModule, inputs: Tensor, bounds: tuple[int, int]
) -> dict[str, np.ndarray]:
    """Round each layer of the copy that is not grouped, as if it alone were rounded. Returns their steps."""
    return {
        name: round_layer(copy.weighted[name], regression.start, regression, bounds)
        for name, _, regression in regressions(original, original, inputs)
    }
