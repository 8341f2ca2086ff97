"""Running a classifier's graph in ONNX Runtime, on any number of images."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, defs
from torch import Tensor

from ncmi_audit.errors import AuditError, brief, listing
from ncmi_audit.toolkit import cores, out_of_memory
from ncmi_plugins.onnx_graph import surgery
from ncmi_plugins.onnx_graph.installation import ort
from ncmi_plugins.onnx_graph.interface import ImageInput, as_rows, score_tensor

CPU = torch.device("cpu")
CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
# For each multiplying operator, the input that holds its weights or its right-hand matrix.
WEIGHT_SLOT = {
    "Conv": 1,
    "FusedConv": 1,
    "ConvInteger": 1,
    "QLinearConv": 3,
    "QGemm": 3,
    "QLinearMatMul": 3,
} | dict.fromkeys(
    ["Gemm", "FusedGemm", "MatMul", "FusedMatMul", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"], 1
)


def session_options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = cores()
    # Threads that spin between runs take the cores from image decoding and from torch.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def open_session(model: ModelProto, providers: list[Any] | None = None, options: Any = None) -> ort.InferenceSession:
    try:
        return ort.InferenceSession(
            model.SerializeToString(), options or session_options(), providers or [CPU_PROVIDER]
        )
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        known = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft", *(function.domain for function in model.functions)}
        unknown = {
            f"{node.op_type} ({node.domain})" if node.domain else node.op_type
            for node in surgery.all_nodes(model.graph)
            if node.domain not in known or (not node.domain and not defs.has(node.op_type))
        }
        if unknown:
            raise AuditError(
                f"The model uses operators that ONNX Runtime does not have: {listing(sorted(unknown), 30)}.",
                "Export it with standard operators, or audit logits saved from the runtime that it needs.",
            ) from None
        cause = re.sub(r"/\S+\.(cc|h):\d+", "", str(error))
        raise AuditError(
            f"ONNX Runtime cannot load the model: {brief(RuntimeError(cause))}", "Export it again."
        ) from None


class Runner:
    """Scores for a batch. On the first call it finds whether the graph takes any batch size, or can be made to."""

    def __init__(self, model: ModelProto, output_name: str | None = None, device: torch.device = CPU) -> None:
        self.input = ImageInput.of(model.graph)
        self.scores = score_tensor(model.graph, output_name)
        self.model = model  # the whole graph, with its batch axis freed if that proves safe
        self.batch: int | None = None  # the only batch size it takes, if there is one
        self.device = CPU
        self._fitted = False
        self._providers = None
        if device.type == "cuda" and CUDA_PROVIDER in ort.get_available_providers():
            # On a stream that torch knows of, neither side need wait for the other on the host.
            self._stream = torch.cuda.Stream(device)
            cuda = {"device_id": device.index, "use_tf32": 0, "user_compute_stream": str(self._stream.cuda_stream)}
            self._providers = [(CUDA_PROVIDER, cuda | {"cudnn_conv_algo_search": "HEURISTIC"}), CPU_PROVIDER]
        self._row: Tensor | None = None  # one image's output, as a pattern for the rest
        self.provider = self.session.get_providers()[0] if self._providers else CPU_PROVIDER  # it may have fallen back
        if self.provider == CUDA_PROVIDER:
            self.device = device

    @cached_property
    def session(self) -> ort.InferenceSession:
        """A large graph takes a second to open, and some are only passed on."""
        return self._open(self.model)

    def _open(self, model: ModelProto) -> ort.InferenceSession:
        session = open_session(surgery.with_outputs(model, [self.scores]), self._providers)
        session.disable_fallback()
        return session

    def feed(self, inputs: Tensor) -> Tensor:
        inputs = self.input.fit(inputs)
        if bounds := self.input.integer_range:
            inputs = inputs.round().clamp(*bounds)
        return inputs.to(self.input.dtype).contiguous()

    def _run(self, session: ort.InferenceSession, inputs: Tensor) -> Tensor:
        scores = session.run(None, {self.input.name: self.feed(inputs).cpu().numpy()})[0]
        return as_rows(torch.from_numpy(scores), len(inputs))

    def _run_in_place(self, inputs: Tensor, row: Tensor) -> Tensor:
        """Read and write torch's own memory, so that a batch on the GPU stays there."""
        inputs = self.feed(inputs)
        binding = self.session.io_binding()
        options = ort.RunOptions()
        scores = torch.empty(len(inputs), *row.shape, dtype=row.dtype, device=self.device)
        for bind, name, tensor in (
            (binding.bind_input, self.input.name, inputs),
            (binding.bind_output, self.scores, scores),
        ):
            element = torch.empty(0, dtype=tensor.dtype).numpy().dtype.type
            bind(name, self.device.type, self.device.index or 0, element, tuple(tensor.shape), tensor.data_ptr())
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        if on_gpu := self.device.type == "cuda":
            self._stream.wait_stream(torch.cuda.current_stream())
        self.session.run_with_iobinding(binding, options)
        if on_gpu:
            torch.cuda.current_stream().wait_stream(self._stream)
        return as_rows(scores, len(inputs))

    def _native_batch(self, trial: Tensor) -> int:
        """The declared batch size; or, where the axis is declared free, one that any Reshape inside allows."""
        session = self.session
        failure: Exception | None = None
        for batch in [self.input.shape[0]] if self.input.shape and self.input.shape[0] else [1, 2, 4, 8, 16, 32, 64]:
            try:
                if len(self._run(session, cycled(trial, batch))) == batch:
                    return batch
            except Exception as error:
                failure = failure or error
        raise failure or ValueError("its output has no batch axis")

    def fit_batch(self, inputs: Tensor) -> None:
        if self._fitted:
            return
        batch = self._native_batch(inputs)
        inputs = inputs.cpu()
        # Different images, so that a graph which mixes them up cannot pass.
        trial = cycled(inputs, 3 * batch)
        trial = trial + (inputs.std() + 0.1) * torch.randn(trial.shape, generator=torch.Generator().manual_seed(0)) / 2
        expected = torch.cat([self._run(self.session, part) for part in trial.split(batch)]).float()

        def agrees(session: ort.InferenceSession) -> bool:
            try:
                scores = self._run(session, trial).float()
            except Exception as error:
                if out_of_memory(error):
                    raise
                return False
            tolerance = (
                1e-4 * float(expected.nan_to_num().abs().max()) * (50 if self.input.dtype == torch.float16 else 1)
            )
            return scores.shape == expected.shape and torch.allclose(scores, expected, atol=tolerance, equal_nan=True)

        if not agrees(self.session):
            free = surgery.with_free_batch(self.model, batch)
            try:
                session = self._open(free)
            except AuditError:
                session = self.session
            if agrees(session):
                self.model = free
                self.session = session
            else:
                self.batch = batch
        first = self.session.run(None, {self.input.name: self.feed(trial[:batch]).numpy()})[0]
        self._row = torch.from_numpy(first[:1])[0] if first.ndim == 2 else None
        self._fitted = True

    def __call__(self, inputs: Tensor) -> Tensor:
        self.fit_batch(inputs)
        parts = inputs.split(self.batch or len(inputs))
        return torch.cat([self._run_batch(cycled(part, self.batch or len(part)))[: len(part)] for part in parts])

    def _run_batch(self, inputs: Tensor) -> Tensor:
        if self._row is None:
            return self._run(self.session, inputs).to(self.device)
        return self._run_in_place(inputs.to(self.device), self._row)

    def bare_call(self, example: Tensor) -> Callable[[], object]:
        """One image through the session, or one batch where the size is fixed."""
        self.fit_batch(example)
        feed = {self.input.name: self.feed(cycled(example, self.batch or 1)).cpu().numpy()}
        return partial(self.session.run, None, feed)

    def observe(
        self, names: Iterable[str], inputs: Tensor, model: ModelProto | None = None, options: Any = None
    ) -> Iterator[dict[str, np.ndarray]]:
        """The values of inner tensors, a few images at a time, which bounds the memory that they take."""
        self.fit_batch(inputs)
        names = list(dict.fromkeys(names))
        session = open_session(surgery.with_outputs(model or self.model, names), options=options)
        step = self.batch or max(1, 2**17 // inputs[0].numel())
        for part in inputs.split(step):
            values = session.run(
                names, {self.input.name: self.feed(cycled(part, self.batch or len(part))).cpu().numpy()}
            )
            yield dict(zip(names, values, strict=True))

    def layer_macs(self, example: Tensor, model: ModelProto | None = None) -> list[tuple[str, str, int]]:
        """Each multiplying node's output name, operator and MACs for one image, from the shapes of a real run."""
        nodes = [node for node in (model or self.model).graph.node if node.op_type in WEIGHT_SLOT]
        if not nodes:
            return []
        tensors = [name for node in nodes for name in (node.output[0], node.input[WEIGHT_SLOT[node.op_type]])]
        options = session_options()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # it runs only once
        values = next(self.observe(tensors, example[:1], model, options))
        shapes = {name: value.shape for name, value in values.items()}
        counts = []
        for node in nodes:
            weight = shapes[node.input[WEIGHT_SLOT[node.op_type]]]
            transposed = surgery.attributes(node).get("transB", 0)
            depth = (
                math.prod(weight[1:])
                if "Conv" in node.op_type
                else weight[-1 if transposed or len(weight) == 1 else -2]
            )
            counts.append(
                (node.output[0], node.op_type, math.prod(shapes[node.output[0]]) * depth // (self.batch or 1))
            )
        return counts


def cycled(inputs: Tensor, size: int) -> Tensor:
    """Exactly `size` rows, repeating some if there are too few."""
    return inputs if len(inputs) == size else inputs[torch.arange(size) % len(inputs)]
