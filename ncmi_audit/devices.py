"""Choosing a device, and keeping its arithmetic exact while scoring."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch

from ncmi_audit.errors import AuditError


def choose_device(asked: str) -> torch.device:
    if asked == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % torch.cuda.device_count()
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    if asked == "cuda":
        raise AuditError("CUDA was asked for, but PyTorch finds no usable GPU.", "Use --device cpu or --device auto.")
    return torch.device("cpu")


def describe_device(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


@cache
def cores() -> int:
    """The cores that this process may use: torch's count honours affinity, OMP_NUM_THREADS and torchrun."""
    return torch.get_num_threads()


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Plain float32 with gradients, whatever the caller has set. TF32 is coarse enough to move predictions."""
    backends: Any = torch.backends
    mkldnn = backends.mkldnn
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    with ExitStack() as stack:
        for switch in switches:
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # Torch refuses to read its older switches while they disagree with the newer ones, so both kinds are set.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for switch in switches:
            switch.fp32_precision = "ieee"
        for device in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(torch.inference_mode(False))
        yield


@contextmanager
def cores_left_to(provider: str | None) -> Iterator[None]:
    """Torch's threads spin after each small operation, on the very cores that another CPU runtime needs."""
    cores()
    before = torch.get_num_threads()
    torch.set_num_threads(1 if provider == "CPUExecutionProvider" else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def out_of_memory(error: BaseException) -> bool:
    """ONNX Runtime and torch's CPU allocator say so only in words."""
    words = ("out of memory", "failed to allocate memory", "can't allocate memory", "bad_alloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(w in str(error).lower() for w in words)
