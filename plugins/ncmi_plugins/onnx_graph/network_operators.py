"""The operators that make up layers: convolution, pooling, normalisation, attention and resizing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ncmi_plugins.onnx_graph.operators import dequantize, operator, quantize


def window_padding(x: Tensor, kernel: Sequence[int], attributes: dict[str, Any]) -> list[tuple[int, int]]:
    """Before and after, for each spatial axis."""
    rank = len(kernel)
    auto = attributes.get("auto_pad", "NOTSET")
    if not auto.startswith("SAME"):
        pads = attributes.get("pads") or [0] * 2 * rank
        return list(zip(pads[:rank], pads[rank:], strict=True))
    strides = attributes.get("strides", [1] * rank)
    dilations = attributes.get("dilations", [1] * rank)
    totals = [
        max(0, (-(-side // stride) - 1) * stride + (size - 1) * dilation + 1 - side)
        for side, size, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True)
    ]
    befores = [total // 2 if auto == "SAME_UPPER" else total - total // 2 for total in totals]
    return [(before, total - before) for before, total in zip(befores, totals, strict=True)]


def padded(x: Tensor, padding: list[tuple[int, int]], value: float = 0.0) -> Tensor:
    flat = [amount for pair in reversed(padding) for amount in pair]
    return functional.pad(x, flat, value=value) if any(flat) else x


@operator("Conv")
def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, group: int = 1, **attributes: Any) -> Tensor:
    padding = window_padding(x, weight.shape[2:], attributes)
    if any(before != after for before, after in padding):
        x = padded(x, padding)
        padding = [(0, 0)] * len(padding)
    convolve = getattr(functional, f"conv{len(padding)}d")
    strides = attributes.get("strides", 1)
    dilations = attributes.get("dilations", 1)
    return convolve(x, weight, bias, strides, [before for before, _ in padding], dilations, group)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * ((a.T if transA else a) @ (b.T if transB else b))
    return product if c is None else product + beta * c


def _ceiling(
    x: Tensor, kernel: list[int], padding: list[tuple[int, int]], attributes: dict[str, Any]
) -> list[tuple[int, int]]:
    """The further padding that `ceil_mode` implies."""
    extra = []
    ones = [1] * len(kernel)
    axes = zip(
        x.shape[2:], kernel, padding, attributes.get("strides", ones), attributes.get("dilations", ones), strict=True
    )
    for side, size, (before, after), stride, dilation in axes:
        room = side + before + after - (size - 1) * dilation - 1
        more = -room % stride if attributes.get("ceil_mode") else 0
        extra.append((0, more if room + more < side + before else 0))  # no window starts in the padding
    return extra


@operator("MaxPool")
def max_pool(x: Tensor, kernel_shape: list[int], **attributes: Any) -> Tensor:
    padding = window_padding(x, kernel_shape, attributes)
    extra = _ceiling(x, kernel_shape, padding, attributes)
    pool = getattr(functional, f"max_pool{len(padding)}d")
    native = [before for before, _ in padding]
    if any(
        b != a or 2 * b > size or more for (b, a), size, (_, more) in zip(padding, kernel_shape, extra, strict=True)
    ):
        x = padded(padded(x, padding, -math.inf), extra, -math.inf)
        native = [0] * len(padding)
    return pool(x, kernel_shape, attributes.get("strides", 1), native, attributes.get("dilations", 1))


@operator("AveragePool")
def average_pool(x: Tensor, kernel_shape: list[int], count_include_pad: int = 0, **attributes: Any) -> Tensor:
    if max(attributes.get("dilations", [1])) > 1:
        raise NotImplementedError("a dilated AveragePool")
    padding = window_padding(x, kernel_shape, attributes)
    extra = _ceiling(x, kernel_shape, padding, attributes)
    pool = getattr(functional, f"avg_pool{len(padding)}d")
    means = pool(padded(padded(x, padding), extra), kernel_shape, attributes.get("strides", 1))
    if not any(map(any, padding + extra)):
        return means
    counted = padded(padded(x.new_ones(1, 1, *x.shape[2:]), padding, count_include_pad), extra)
    return means / pool(counted, kernel_shape, attributes.get("strides", 1))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)


@operator("BatchNormalization")
def batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return functional.group_norm(x, x.shape[1], scale, bias, epsilon)


@operator("GroupNormalization")
def group_norm(x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float = 1e-5, **_: Any) -> Tensor:
    repeats = x.shape[1] // len(scale)  # before opset 21 they were per group
    return functional.group_norm(
        x, num_groups, scale.repeat_interleave(repeats), bias.repeat_interleave(repeats), epsilon
    )


@operator("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    shape = x.shape[axis:]
    return functional.layer_norm(x, shape, scale.expand(shape), None if bias is None else bias.expand(shape), epsilon)


@operator("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, **_: Any) -> Tensor:
    return functional.rms_norm(x, x.shape[axis:], eps=epsilon) * scale


@operator("LRN")
def local_response_norm(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    return functional.local_response_norm(x.flip(1), size, alpha, beta, bias).flip(
        1
    )  # torch centres even windows the other way


def _softmax(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return run


operator("Softmax")(_softmax(torch.softmax))
operator("LogSoftmax")(_softmax(torch.log_softmax))


@operator("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
) -> Tensor:
    if softcap or is_causal:
        raise NotImplementedError("causal or soft-capped Attention")
    if flat := q.ndim == 3:
        q, k, v = (
            t.unflatten(2, (n, -1)).transpose(1, 2) for t, n in ((q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads))
        )
    mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    return mixed.transpose(1, 2).flatten(2) if flat else mixed


@operator("Resize", host="roi scales sizes")
def resize(
    x: Tensor,
    opset: int,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    mode: str = "nearest",
    **attributes: Any,
) -> Tensor:
    """One axis at a time, as a matrix of interpolation weights."""
    transform = attributes.get("coordinate_transformation_mode", "half_pixel")
    rounding = attributes.get("nearest_mode", "round_prefer_floor")
    if opset < 11:
        scales = scales or roi
        transform = "asymmetric"
        rounding = "floor"
    if attributes.get("antialias") or attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NotImplementedError("Resize with antialiasing or a kept aspect ratio")
    for place, axis in enumerate(attributes.get("axes") or range(x.ndim)):
        old = x.shape[axis]
        scale = sizes[place] / old if sizes else (scales or [])[place]
        new = sizes[place] if sizes else int(old * scale)
        if scale == 1:
            continue
        out = torch.arange(new, dtype=torch.float64)
        source = {
            "half_pixel": (out + 0.5) / scale - 0.5,
            "pytorch_half_pixel": ((out + 0.5) / scale - 0.5) * (new > 1),
            "align_corners": out * (old - 1) / max(1, new - 1),
            "asymmetric": out / scale,
        }[transform]
        if mode == "nearest":
            choices = {"floor": source.floor(), "ceil": source.ceil(), "round_prefer_ceil": (source + 0.5).floor()}
            x = x.index_select(axis, choices.get(rounding, (source - 0.5).ceil()).clamp(0, old - 1).long().to(x.device))
            continue
        taps = source.floor()[:, None] + torch.arange(-1, 3)
        gap = (taps - source[:, None]).abs()
        a = attributes.get("cubic_coeff_a", -0.75)
        cubic = torch.where(gap <= 1, ((a + 2) * gap - a - 3) * gap**2 + 1, a * (((gap - 5) * gap + 8) * gap - 4))
        weights = cubic if mode == "cubic" else (1 - gap).clamp(min=0)
        if attributes.get("exclude_outside"):
            weights = weights * ((taps >= 0) & (taps < old))
            weights /= weights.sum(1, keepdim=True)
        matrix = torch.zeros(new, old, dtype=torch.float64).scatter_add_(1, taps.clamp(0, old - 1).long(), weights)
        x = (x.movedim(axis, -1) @ matrix.T.to(x)).movedim(-1, axis)
    return x


@operator("Upsample", host="scales")
def upsample(x: Tensor, scales: list[float], mode: str = "nearest") -> Tensor:
    return resize(x, 10, scales=scales, mode=mode)


def _centred(levels: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    return dequantize(levels, torch.ones(()), zero, axis)


@operator("ConvInteger")
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    return conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), **attributes)


@operator("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@operator("QLinearConv")
def qlinear_conv(*inputs: Tensor, **attributes: Any) -> Tensor:
    bias = inputs[8] * inputs[1] * inputs[4] if len(inputs) > 8 else None
    return quantize(conv(dequantize(*inputs[:3]), dequantize(*inputs[3:6], axis=0), bias, **attributes), *inputs[6:8])


@operator("QLinearMatMul")
def qlinear_matmul(*inputs: Tensor) -> Tensor:
    return quantize(dequantize(*inputs[:3], axis=-2) @ dequantize(*inputs[3:6], axis=-1), *inputs[6:8])
