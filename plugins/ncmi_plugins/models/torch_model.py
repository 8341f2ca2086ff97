"""A torch module as a model, wherever it came from."""

from __future__ import annotations

import copy
import io
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ncmi_audit.contracts import Model, ModelFacts, Trainable
from ncmi_audit.errors import AuditError, Unsupported, listing
from ncmi_audit.options import ModelOptions, Preparation
from ncmi_audit.toolkit import metadata

if TYPE_CHECKING:
    from onnx import ModelProto

GRAPH_KEY = "ncmi_audit_graph"


class Scores(nn.Module):
    """Finds the class scores in whatever a module returns."""

    def __init__(self, network: nn.Module, name: str | None) -> None:
        super().__init__()
        self.network = network
        self.name = name

    def forward(self, inputs: Tensor) -> Tensor:
        weight = next((weight for weight in self.network.parameters() if weight.is_floating_point()), inputs)
        result = self.network(inputs.to(weight.dtype))
        scores = result if isinstance(result, Tensor) else self._find(result)
        return scores.reshape(len(inputs), -1) if scores.ndim < 2 or scores.shape[2:] == (1, 1) else scores

    def _find(self, result: Any) -> Tensor:
        if hasattr(result, "_asdict"):
            result = result._asdict()
        if isinstance(result, tuple | list):
            result = {str(place): value for place, value in enumerate(result)}
        named = result if isinstance(result, Mapping) else {"logits": getattr(result, "logits", None)}
        tables = {str(name): value for name, value in named.items() if isinstance(value, Tensor) and value.ndim == 2}
        if (name := self.name or "logits") in tables:
            return tables[name]
        if len(tables) > 1 and not self.name:  # features beside logits: the last linear layer tells which is which
            widths = [layer.out_features for layer in self.network.modules() if isinstance(layer, nn.Linear)]
            tables = {name: value for name, value in tables.items() if [value.shape[1]] == widths[-1:]} or tables
        if len(tables) == 1 and not self.name:
            return next(iter(tables.values()))
        raise AuditError(
            f"The model returns {listing(named) or type(result).__name__}, with no one clear N×C tensor of scores.",
            "Name it, or its place in the tuple, with --output-name. Detectors cannot be audited.",
        )


class StraightThrough(TorchFunctionMode):
    """Lets gradients through rounding, whose true gradient of zero would pass for robustness."""

    _STEPS = frozenset({"round", "floor", "ceil", "trunc", "fix", "sign", "floor_divide", "__floordiv__"})
    _CASTS = frozenset({"to", "type", "byte", "char", "short", "int", "long"})
    needed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if not (args and isinstance(args[0], Tensor) and args[0].requires_grad):
            return func(*args, **kwargs)
        x = args[0]
        if name.removesuffix("_") in self._STEPS or name in self._STEPS:
            result = func(x.detach().clone(), *args[1:], **kwargs)
        else:
            result = func(*args, **kwargs)
            if (
                name not in self._CASTS
                or not isinstance(result, Tensor)
                or result.is_floating_point()
                or result.dtype == torch.bool
            ):
                return result
        self.needed = True
        return result.to(x.dtype) + (x - x.detach())


class TorchModel(Model):
    def __init__(
        self,
        network: nn.Module,
        options: ModelOptions,
        device: torch.device,
        arch: str | None = None,
        borrowed: bool = False,
        **facts: Any,
    ) -> None:
        """`arch` is a name from which the network can be built again without running anyone's code."""
        self.module = Scores(network.to(device), options.output_name)
        self.arch = arch
        if not isinstance(network, torch.fx.GraphModule) or network.training:
            for layer in network.modules():
                layer.training = False  # an exported program refuses eval()
        first = next((weight for weight in network.parameters() if weight.ndim == 4), None)
        weights = [tensor for tensor in network.state_dict().values() if isinstance(tensor, Tensor)]
        self.facts = ModelFacts(
            format="PyTorch",
            runtime=f"PyTorch {torch.__version__}",
            device=device,
            size_bytes=sum(tensor.nbytes for tensor in weights),
            parameters=sum(weight.numel() for weight in network.parameters()),
            channels=first.shape[1] if first is not None and first.shape[1] == 3 else None,
            **facts,
        )
        self._channels_last = device.type != "cuda"  # in plain float32, cuDNN is a fifth faster without
        self._filters = [] if borrowed else [m.weight for m in network.modules() if isinstance(m, nn.Conv2d)]
        self._lay_out(torch.channels_last if self._channels_last else torch.contiguous_format)

    def _lay_out(self, layout: torch.memory_format) -> None:
        for weight in self._filters:
            weight.data = weight.data.clone(memory_format=layout)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._channels_last:
            try:
                return self.module(_to_channels_last(self.module, (inputs,)))
            except RuntimeError as error:  # faster, but a module that calls .view() cannot take it
                if "view size is not compatible" not in str(error):
                    raise
                self._channels_last = False
                self._lay_out(torch.contiguous_format)
        return self.module(inputs.contiguous())

    def macs(self, example: Tensor) -> int | None:
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter, torch.no_grad():
            self(example[:1].to(self.facts.device))
        return counter.get_total_flops() // 2 or None

    def differentiable(self, example: Tensor, device: torch.device) -> Callable[[Tensor], Tensor]:
        def rounded(inputs: Tensor) -> Tensor:
            with mode:
                return self(inputs)

        mode = StraightThrough()
        example = example.to(self.facts.device)
        try:
            with torch.enable_grad():
                scores = rounded(inputs := example.clone().requires_grad_())
                torch.autograd.grad(scores[:, 0].sum(), inputs)
        except (RuntimeError, TypeError, IndexError) as error:
            raise Unsupported("no gradient reaches its input") from error
        return rounded if mode.needed else self

    def trainable(self, example: Tensor) -> Trainable:
        network = copy.deepcopy(self.module.network).float().requires_grad_()
        options = ModelOptions(output_name=self.module.name)
        twin = TorchModel(network, options, torch.device("cpu"), borrowed=not self._filters)
        module = twin.module
        example = example.cpu()
        called = list[nn.Module]()
        hooks = [
            m.register_forward_hook(lambda m, *_: called.append(m))
            for m in module.modules()
            if isinstance(m, nn.Linear)
        ]
        with torch.no_grad():
            outputs = twin(example).shape[1]
        if twin._channels_last:
            module.register_forward_pre_hook(_to_channels_last)
        for hook in hooks:
            hook.remove()
        head = next(
            (layer for layer in reversed(called) if isinstance(layer, nn.Linear) and layer.out_features == outputs),
            None,
        )

        def save(path: Path, preparation: Preparation) -> None:
            _save(Scores(module.network, module.name), example, path, preparation, self.arch)

        def as_model(device: torch.device) -> Model:
            return TorchModel(copy.deepcopy(module.network), options, device, self.arch)

        return Trainable(module, head, (".pt", ".pth", ".safetensors", ".onnx"), save, as_model, module.network)

    def to_onnx(self, example: Tensor) -> ModelProto:
        return _export(copy.deepcopy(self.module).cpu().float(), example)


def _export(module: nn.Module, example: Tensor) -> ModelProto:
    from ncmi_plugins.onnx_graph.export import export

    return export(module, example)


def _to_channels_last(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return (
        inputs[0].contiguous(memory_format=torch.channels_last) if inputs[0].shape[1] <= 3 else inputs[0].contiguous()
    )


def _save(module: Scores, example: Tensor, path: Path, preparation: Preparation, arch: str | None) -> None:
    weights = {name: tensor.contiguous().clone() for name, tensor in module.network.state_dict().items()}
    if path.suffix == ".onnx":
        graph = _export(module, example)
        metadata.stamp(graph, preparation)
        path.write_bytes(graph.SerializeToString())
        return
    extras = {}
    if arch is None:  # a file must not be able to name code to run, so its graph goes along
        with suppress(Unsupported):  # the weights then need --arch again
            content = bytearray(_export(module, example).SerializeToString())
            extras[GRAPH_KEY] = torch.frombuffer(content, dtype=torch.uint8)
    if path.suffix == ".safetensors":
        from safetensors.torch import save

        path.write_bytes(save(weights | extras, {metadata.KEY: metadata.encode(preparation, arch)}))
    else:
        file = io.BytesIO()  # torch would garble a failed write
        torch.save({"state_dict": weights, metadata.KEY: metadata.encode(preparation, arch), **extras}, file)
        path.write_bytes(file.getbuffer())
