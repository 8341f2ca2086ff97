"""A smaller float network that has yet to learn what the original knows."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

from onnx import ModelProto
from torch import nn

from ncmi_audit.contracts import Candidate, StageContext, TrainConfig, TrainOptions
from ncmi_audit.record import Exhibits


@dataclass(eq=False)
class Trainee:
    name: str
    summary: str
    module: nn.Module  # it takes the given model's own input
    head: nn.Linear | None
    config: TrainConfig
    graph: Callable[[], ModelProto]  # with the module's present weights
    scores: dict[str, float | None] = field(default_factory=dict)
    exhibits: Exhibits = field(default_factory=Exhibits)
    while_training: Callable[[], AbstractContextManager[None]] = nullcontext

    def candidate(self, name: str, trained: bool) -> Candidate:
        return Candidate(name, self.graph(), self.summary, dict(self.scores), self.exhibits, trained=trained)

    def train(self, run: str, context: StageContext, options: TrainOptions, **changes: float | None) -> None:
        """`changes` are to its own `TrainConfig`."""
        with self.while_training():
            context.fit(run, self.module, self.head, replace(self.config, **changes), options)  # type: ignore[arg-type]
