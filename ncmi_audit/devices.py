"""Choosing a device, and keeping its arithmetic exact while scoring."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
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


def decoding_cores() -> int:
    """Torchrun gives each rank one thread, though a rank that feeds a GPU needs its share of the machine."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "0"))
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(32, max(1, usable // ranks) if ranks else cores())


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


@contextmanager
def _float32(tf32: bool) -> Iterator[None]:
    backends: Any = torch.backends
    on_gpu = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    on_cpu = (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)
    with ExitStack() as stack:
        for switch in on_gpu + on_cpu:
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # Torch refuses to read its older switches while they disagree with the newer ones, so both kinds are set.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = tf32
        for switch in on_gpu + on_cpu:
            switch.fp32_precision = "tf32" if tf32 else "ieee"
        yield


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Plain float32 with gradients, whatever the caller has set. TF32 is coarse enough to move predictions."""
    with _float32(tf32=False), torch.inference_mode(mode=False), ExitStack() as stack:
        # Within any `torch.autocast`, even a disabled one, an inner one keeps its first copies of the weights.
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        yield


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """It casts the weights afresh each time, since they change."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def fast_arithmetic(device: torch.device) -> AbstractContextManager[None]:
    """TF32 on a GPU, for gradients, which no figure is read from."""
    return _float32(tf32=True) if device.type == "cuda" else nullcontext()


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
