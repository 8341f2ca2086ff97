"""The table of ONNX operators in torch, and the element-wise, shape and quantisation ones.

An operator is a function of its tensor inputs and, by keyword, its attributes. Inputs named in `host` arrive as Python
values under those names, which are also the attributes that older opsets used for them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor
from torch.nn import functional

from ncmi_plugins.onnx_graph.interface import DTYPES


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    host: tuple[str, ...] = ()  # the names of the inputs after the first


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, host: str = "") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OPERATORS.update(dict.fromkeys(names, Operator(function, tuple(host.split()))))
        return function

    return register


def to_tensor(proto: TensorProto) -> Tensor:
    values = numpy_helper.to_array(proto)
    if proto.data_type in (TensorProto.INT4, TensorProto.UINT4):
        values = values.astype("int8")
    return torch.from_numpy(values.copy())


def straight_through(x: Tensor, stepped: Tensor) -> Tensor:
    """`stepped`, with the gradient of x. A step's true gradient of zero would pass for robustness."""
    return stepped.detach() + (x - x.detach()) if x.requires_grad else stepped


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _stepped(step: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: straight_through(x, step(x))


def _folded(pair: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *tensors: reduce(pair, tensors)


_SAME_IN_TORCH = "Abs Add Cos Erf Exp Greater Less Log MatMul Mul Neg Reciprocal Relu Sigmoid Sin Sqrt Sub Tanh Where"
_SIMPLE: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_IN_TORCH.split()},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Or", "Xor", "Not")},
    **{name: _stepped(getattr(torch, name.lower())) for name in ("Round", "Floor", "Ceil", "Sign")},
    "Identity": lambda x: x,
    "Div": _divide,
    "Pow": lambda x, y: (x**y).to(x.dtype),
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "IsNaN": torch.isnan,
    "Sum": _folded(torch.add),
    "Max": _folded(torch.maximum),
    "Min": _folded(torch.minimum),
    "Mean": lambda *tensors: reduce(torch.add, tensors) / len(tensors),
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Celu": lambda x, alpha=1.0: functional.celu(x, alpha),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * functional.elu(x, alpha),
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Swish": lambda x, alpha=1.0: x * (alpha * x).sigmoid(),
    "Mish": functional.mish,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Size": lambda x: torch.tensor(x.numel()),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Concat": lambda *tensors, axis: torch.cat(tensors, axis),
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Range": lambda start, limit, delta: torch.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype),
    "Einsum": lambda *tensors, equation: torch.einsum(equation, *tensors),
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
}
OPERATORS.update({name: Operator(function) for name, function in _SIMPLE.items()})


@operator("Constant")
def constant(**values: Any) -> Tensor:
    (value,) = values.values()
    return to_tensor(value) if isinstance(value, TensorProto) else torch.tensor(value)


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, value: TensorProto | None = None) -> Tensor:
    return (to_tensor(value).reshape(()) if value else torch.tensor(0.0)).expand(shape.tolist()).clone()


def _convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    if not x.requires_grad or dtype == torch.bool:
        return x.to(dtype)
    return x if dtype.is_floating_point else straight_through(x, x.trunc())


@operator("Cast")
def cast(x: Tensor, to: int, **_: Any) -> Tensor:
    return _convert(x, DTYPES[to])


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, **_: Any) -> Tensor:
    return _convert(x, like.dtype)


@operator("Clip", host="min max")
def clip(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


@operator("Dropout", host="ratio training_mode")
def dropout(x: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    return x, torch.ones((), dtype=torch.bool).expand(x.shape)


@operator("Reshape", host="shape")
def reshape(x: Tensor, shape: list[int], allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[axis] if side == 0 and not allowzero else side for axis, side in enumerate(shape)])


@operator("Squeeze", host="axes")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze(axes) if axes else x.squeeze()


@operator("Unsqueeze", host="axes")
def unsqueeze(x: Tensor, axes: list[int] | int) -> Tensor:
    axes = [axes] if isinstance(axes, int) else axes
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)


@operator("Expand", host="shape")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


@operator("Tile", host="repeats")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@operator("Split", host="split")
def split(x: Tensor, outputs: int, split: list[int] | None = None, axis: int = 0, num_outputs: int = 0) -> tuple:
    return x.split(split or -(-x.shape[axis] // outputs), axis)


@operator("Slice", host="starts ends axes steps")
def slice_(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        if step > 0:
            x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]
        else:
            x = x.index_select(
                axis, torch.tensor(range(x.shape[axis])[start:end:step], dtype=torch.int64, device=x.device)
            )
    return x


@operator("CumSum", host="axis")
def cumulative_sum(x: Tensor, axis: int | list[int], exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = axis[0] if isinstance(axis, list) else axis
    sums = x.flip(axis).cumsum(axis, dtype=x.dtype).flip(axis) if reverse else x.cumsum(axis, dtype=x.dtype)
    return sums - x if exclusive else sums


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    deep = functional.pixel_unshuffle(x, blocksize)
    return deep.unflatten(1, (x.shape[1], -1)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else deep


@operator("DepthToSpace")
def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x
    return functional.pixel_shuffle(x, blocksize)


@operator("Gather")
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (indices.long(),)]


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    grids = (
        torch.meshgrid(*(torch.arange(side, device=x.device) for side in indices.shape[:-1]), indexing="ij")
        if batch_dims
        else ()
    )
    return x[(*grids[:batch_dims], *indices.unbind(-1))]


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    return x.index_put(indices.unbind(-1), updates, accumulate={"none": False, "add": True}[reduction])


@operator("Pad", host="pads value axes")
def pad(x: Tensor, pads: list[int], value: Any = 0, axes: list[int] | None = None, mode: str = "constant") -> Tensor:
    if not any(pads):
        return x
    half = len(pads) // 2
    by_axis = {axis % x.ndim: (pads[i], pads[half + i]) for i, axis in enumerate(axes or range(x.ndim))}
    if mode == "constant":
        flat = [amount for axis in reversed(range(x.ndim)) for amount in by_axis.get(axis, (0, 0))]
        return functional.pad(x, flat, value=value[0] if isinstance(value, list) else value)
    for axis, (before, after) in by_axis.items():
        side = x.shape[axis]
        places = torch.arange(-before, side + after, device=x.device)
        period = max(1, 2 * side - 2)
        reflected = torch.minimum(places % period, -places % period)
        x = x.index_select(axis, {"edge": places.clamp(0, side - 1), "wrap": places % side, "reflect": reflected}[mode])
    return x


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axes: list[int] | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not axes and noop_with_empty_axes:
            return function(x[None], [0], False)
        return function(x, axes or list(range(x.ndim)), bool(keepdims))

    return run


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    product = reduce(lambda partial, axis: partial.prod(axis, True), axes, x)
    return product if keep else product.squeeze(axes)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Mean": torch.mean,
    "Sum": torch.sum,
    "Max": torch.amax,
    "Min": torch.amin,
    "Prod": _product,
    "L1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "L2": lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep),
    "SumSquare": lambda x, axes, keep: x.square().sum(axes, keep),
}
OPERATORS.update({f"Reduce{name}": Operator(_reduction(f), ("axes",)) for name, f in _REDUCTIONS.items()})


def _along(values: Tensor, axis: int, like: Tensor, block_size: int = 0) -> Tensor:
    """A scale or zero point, shaped to broadcast."""
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, like.shape[axis])
    return values.reshape(()) if values.numel() == 1 else values.reshape(-1, *[1] * (like.ndim - 1 - axis % like.ndim))


@operator("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    **_: Any,
) -> Tensor:
    """The levels stay in float, so that a gradient can pass straight through."""
    zero = torch.zeros_like(scale, dtype=DTYPES[output_dtype or TensorProto.UINT8]) if zero is None else zero
    levels = x / _along(scale, axis, x, block_size)
    bounds = torch.iinfo(zero.dtype)
    levels = straight_through(levels, levels.round()) + _along(zero.float(), axis, x, block_size)
    return levels.clamp(bounds.min, bounds.max)


@operator("DequantizeLinear")
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1, block_size: int = 0, **_: Any
) -> Tensor:
    offset = 0 if zero is None else _along(zero.float(), axis, x, block_size)
    return (x.float() - offset) * _along(scale, axis, x, block_size)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = ((high - low) / 255).clamp(min=1e-30)
    zero = (-low / scale).round().clamp(0, 255).to(torch.uint8)
    return quantize(x, scale, zero), scale, zero
