"""From --arch to a network, and from a state dict into it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ncmi_audit.errors import AuditError, brief, listing
from ncmi_audit.toolkit import import_function
from ncmi_plugins.models.architectures import BUILT_IN, built_in_name

_MARKER = 7  # classes, in a trial build: the tensors that follow it are the head


@dataclass
class Builder:
    name: str | None  # None for the user's code
    make: Callable[[int, int], nn.Module]  # from classes and channels
    size: tuple[int, int] | None = None


def _from_code(reference: str) -> Builder:
    function = import_function(reference)
    takes_classes = "num_classes" in inspect.signature(function).parameters

    def make(classes: int, _: int) -> nn.Module:
        try:
            network = function(num_classes=classes) if takes_classes else function()
        except Exception as error:
            raise AuditError(
                f"{reference} failed: {brief(error)}", "It may take num_classes, and must need nothing else."
            ) from error
        if not isinstance(network, nn.Module):
            raise AuditError(f"{reference} returned {type(network).__name__}.", "It must return an nn.Module.")
        return network

    return Builder(None, make)


def timm_size(name: str, size: tuple[int, int] | None) -> dict[str, tuple[int, int]]:
    """Transformers and their kin are built for one size of image, and must be told of another."""
    import timm

    config = timm.get_pretrained_cfg(name)
    return {"img_size": size} if size and config and config.fixed_input_size else {}


def builders(arch: str, size: tuple[int, int] | None = None) -> Iterator[Builder]:
    """Every library that knows the name, each imported only if those before it did not serve."""
    if ".py:" in arch:
        yield _from_code(arch)
        return
    library, _, name = arch.rpartition(":")
    if library in ("", "builtin") and (known := built_in_name(name)):
        yield Builder(f"builtin:{known}", BUILT_IN[known], (32, 32))
    if library in ("", "torchvision"):
        from torchvision import models

        if name in models.list_models(models):
            extra = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
            usual = (299, 299) if name == "inception_v3" else (224, 224)
            yield Builder(
                f"torchvision:{name}", lambda classes, _: models.get_model(name, num_classes=classes, **extra), usual
            )
    if library in ("", "timm"):
        import timm

        if timm.is_model(name):
            config = timm.get_pretrained_cfg(name)
            sized = timm_size(name, size)
            yield Builder(
                f"timm:{name}",
                lambda classes, channels: timm.create_model(name, num_classes=classes, in_chans=channels, **sized),
                tuple(config.input_size[1:]) if config else None,
            )


def unknown_architecture(arch: str) -> AuditError:
    return AuditError(
        f"No architecture is named {arch!r}.",
        f"Give one of {listing(BUILT_IN)}, a torchvision or timm name, or file.py:function.",
    )


def _skeleton(builder: Builder, classes: int) -> dict[str, Tensor]:
    if builder.name:
        with suppress(NotImplementedError, RuntimeError), torch.device("meta"):  # a few builders read tensor values
            return builder.make(classes, 3).state_dict()
    return builder.make(classes, 3).state_dict()


def _without_wrappers(weights: dict[str, Tensor], wanted: set[str]) -> dict[str, Tensor]:
    """DataParallel, torch.compile and Lightning each put their own name before every key."""
    weights = {key.replace("_orig_mod.", ""): value for key, value in weights.items()}
    best = weights
    while len(fronts := {key.partition(".")[0] for key in weights}) == 1 and all("." in key for key in weights):
        weights = {key.partition(".")[2]: value for key, value in weights.items()}
        if fronts == {"module"} or len(wanted & weights.keys()) > len(wanted & best.keys()):
            best = weights if len(wanted & weights.keys()) >= len(wanted & best.keys()) else best
    return best


def fill(builder: Builder, weights: dict[str, Tensor]) -> nn.Module:
    """A strict load, with the number of classes and of channels read from the weights."""
    skeleton = _skeleton(builder, _MARKER)
    weights = _without_wrappers(weights, set(skeleton))
    heads = [key for key, tensor in skeleton.items() if tensor.shape[:1] == (_MARKER,) and key in weights]
    stem = next((weights.get(key) for key, tensor in skeleton.items() if tensor.ndim == 4), None)
    network = builder.make(
        len(weights[heads[-1]]) if heads else _MARKER, 1 if stem is not None and stem.shape[1] == 1 else 3
    )
    wanted = network.state_dict()
    faults = {
        "missing": [key for key in wanted if key not in weights and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in weights if key not in wanted],
        "of another shape": [key for key in wanted if key in weights and weights[key].shape != wanted[key].shape],
    }
    if any(faults.values()):
        keys = " ".join(f"Keys {fault}: {listing(keys)}." for fault, keys in faults.items() if keys)
        raise AuditError(f"The weights do not fit {builder.name or 'the architecture'}. {keys}", "Check --arch.")
    network.load_state_dict(weights)
    return network


def build_with(arch: str, weights: dict[str, Tensor], size: tuple[int, int] | None = None) -> tuple[nn.Module, Builder]:
    failures = []
    for builder in builders(arch, size):
        try:
            return fill(builder, weights), builder
        except AuditError as failure:
            failures.append(failure)
    raise failures[0] if failures else unknown_architecture(arch)


def lookalike(weights: dict[str, Tensor]) -> str | None:
    """A built-in architecture with these very keys. That does not prove it the same network, so it is only a hint."""
    for name, make in BUILT_IN.items():
        keys = set(_skeleton(Builder(name, make), _MARKER))
        if keys == set(_without_wrappers(weights, keys)):
            return name
    return None
