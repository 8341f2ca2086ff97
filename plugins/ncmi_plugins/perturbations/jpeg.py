"""What JPEG loses, on a whole batch and on any device: chroma subsampling and quantised 8×8 DCT blocks."""

import io
import math
from functools import cache

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

_TO_YCC = torch.tensor([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
_DCT = (torch.arange(8)[:, None] * (2 * torch.arange(8) + 1) * math.pi / 16).cos() / 2
_DCT[0] /= math.sqrt(2)


@cache
def _steps(quality: int) -> Tensor:
    """The luma and chroma tables that a real encoder uses at this quality."""
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG", quality=quality)
    return torch.tensor(list(Image.open(file).quantization.values())).view(2, 8, 8) / 255  # type: ignore[attr-defined]


def _quantised(planes: Tensor, steps: Tensor) -> Tensor:
    dct = _DCT.to(planes)
    blocks = planes.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
    blocks = dct.T @ ((dct @ blocks @ dct.T / steps).round() * steps) @ dct
    return blocks.transpose(3, 4).reshape(planes.shape)


def jpeg(images: Tensor, quality: float) -> Tensor:
    height, width = images.shape[2:]
    luma, chroma = _steps(int(quality)).to(images)
    planes = functional.pad(images, (0, -width % 16, 0, -height % 16), mode="replicate") - 128 / 255
    if planes.shape[1] == 1:
        planes = _quantised(planes, luma)
    else:
        planes = torch.einsum("oc,nchw->nohw", _TO_YCC.to(planes), planes)
        colour = _quantised(functional.avg_pool2d(planes[:, 1:], 2), chroma)
        planes = torch.cat(
            [_quantised(planes[:, :1], luma), functional.interpolate(colour, scale_factor=2.0, mode="bilinear")], 1
        )
        planes = torch.einsum("oc,nchw->nohw", _TO_YCC.inverse().to(planes), planes)
    return planes[:, :, :height, :width] + 128 / 255
