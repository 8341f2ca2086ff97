"""From --arch to a network, and from a state dict into it."""

import inspect
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ncmi_audit.errors import AuditError, brief, listing
from ncmi_audit.toolkit import import_function
from ncmi_plugins.models.architectures import BUILT_IN, built_in_name
from ncmi_plugins.models.weight_keys import for_network

TRANSFORMED = ".transformed"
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


@dataclass
class Hints:
    """What a checkpoint says of how its network was built."""

    size: tuple[int, int] | None = None
    weights: dict[str, Tensor] = field(default_factory=dict)
    foreign: bool = False  # another tool wrote it
    timm_arguments: dict[str, Any] = field(default_factory=dict)

    def ending(self, key: str) -> Tensor | None:
        return next((tensor for name, tensor in self.weights.items() if name.endswith(key)), None)


def _torchvision(name: str, tag: str, hints: Hints) -> Builder:
    from torchvision import models

    extra: dict[str, Any] = {}
    size = (299, 299) if name == "inception_v3" else (224, 224)
    if name in ("googlenet", "inception_v3"):
        # With its own weights, torchvision has these two rescale their input. No weight shows that.
        transformed = tag == TRANSFORMED or (hints.foreign and not tag)
        auxiliary = not hints.weights or any(re.search(r"(^|\.)(aux1|AuxLogits)\.", key) for key in hints.weights)
        extra = {"init_weights": False, "transform_input": transformed, "aux_logits": auxiliary}
        tag = TRANSFORMED * transformed
    elif name.startswith("vit_"):
        places, patch = hints.ending("pos_embedding"), hints.ending("conv_proj.weight")
        side = hints.size[0] if hints.size else size[0]
        if places is not None and patch is not None:
            side = math.isqrt(places.shape[1] - 1) * patch.shape[-1]
        extra = {"image_size": side}
        size = side, side
    return Builder(
        f"torchvision:{name}{tag}", lambda classes, _: models.get_model(name, num_classes=classes, **extra), size
    )


def _timm(name: str, hints: Hints) -> Builder:
    import timm

    config = timm.get_pretrained_cfg(name)
    # A file may shape the network, and not have it load anything.
    own = {key: value for key, value in hints.timm_arguments.items() if not re.search("pretrained|path|dir", key)}
    extra = timm_size(name, hints.size) | own

    def make(classes: int, channels: int) -> nn.Module:
        try:
            return timm.create_model(name, **extra | {"num_classes": classes, "in_chans": channels})
        except (TypeError, ValueError, KeyError, AssertionError) as error:
            raise AuditError(f"timm cannot build {name} with {extra}: {brief(error)}", "Check --arch.") from error

    return Builder(None if own else f"timm:{name}", make, tuple(config.input_size[1:]) if config else None)


def builders(arch: str, hints: Hints) -> Iterator[Builder]:
    """Every library that knows the name, each imported only if those before it did not serve."""
    if ".py:" in arch:
        yield _from_code(arch)
        return
    library, _, name = arch.rpartition(":")
    if library in ("", "builtin") and (known := built_in_name(name)):
        yield Builder(f"builtin:{known}", BUILT_IN[known], (32, 32))
    if library in ("", "torchvision"):
        from torchvision import models

        plain, dot, tag = name.partition(".")
        if plain in models.list_models(models) and dot + tag in ("", TRANSFORMED, ".plain"):
            yield _torchvision(plain, dot + tag, hints)
    if library in ("", "timm"):
        import timm

        if timm.is_model(name):
            yield _timm(name, hints)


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


def fill(builder: Builder, weights: dict[str, Tensor]) -> tuple[nn.Module, list[str]]:
    """A strict load, with the number of classes and of channels read from the weights. Also gives the keys left out."""
    skeleton = _skeleton(builder, _MARKER)
    weights, left_out = for_network(weights, set(skeleton))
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
        raise AuditError(
            f"The weights do not fit {builder.name or 'the architecture'}. {keys}", "Check --arch and --size."
        )
    network.load_state_dict(weights)
    return network, left_out


def build_with(arch: str, hints: Hints) -> tuple[nn.Module, list[str], Builder]:
    failures = []
    for builder in builders(arch, hints):
        try:
            return *fill(builder, hints.weights), builder
        except AuditError as failure:
            failures.append(failure)
    raise failures[0] if failures else unknown_architecture(arch)


def lookalike(weights: dict[str, Tensor]) -> str | None:
    """A built-in architecture with these very keys. That does not prove it the same network, so it is only a hint."""
    for name, make in BUILT_IN.items():
        keys = set(_skeleton(Builder(name, make), _MARKER))
        with suppress(AuditError):
            if keys == set(for_network(weights, keys)[0]):
                return name
    return None
