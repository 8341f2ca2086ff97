"""What each runtime asks of a quantised graph."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Target:
    title: str
    rules: str
    signed: bool = False  # activations are S8 around a zero point of 0, and only the inputs of layers are rounded
    integer_levels: int = 64  # without VNNI, x86 adds pairs of U8×S8 products in 16 bits, which these cannot overflow
    folds_casts: bool = True  # it widens integer constants on loading, so weights can be stored in any type
    timed_here: bool = False

    def where_it_ran(self) -> str:
        caveat = "" if self.timed_here else f", and has not been run in {self.title}"
        return f"It was scored and timed in ONNX Runtime{caveat}."

    def statement(self) -> str:
        return f"It follows {self.title}'s rules: {self.rules}. {self.where_it_ran()}"

    def rounded(self, bounds: tuple[float, float], x: Tensor) -> Tensor:
        """An activation as the quantised graph would have it, with a straight-through gradient."""
        low, high = bounds
        if self.signed:
            return torch.fake_quantize_per_tensor_affine(x.float(), max(-low, high) / 127, 0, -128, 127)
        scale = (high - low) / 255
        return torch.fake_quantize_per_tensor_affine(x.float(), scale, round(-low / scale), 0, 255)


_X86 = "unsigned activations, and signed weights that cannot overflow on a CPU without VNNI"
TARGETS = {
    "onnxruntime": Target("ONNX Runtime", _X86, timed_here=True),
    "openvino": Target("OpenVINO", _X86),
    "tensorrt": Target(
        "TensorRT",
        "signed 8-bit values with a zero point of 0, float biases, and integer constants only before DequantizeLinear",
        signed=True,
        integer_levels=127,
        folds_casts=False,
    ),
}
