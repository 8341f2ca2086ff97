"""The stages of a job, each built with its own options. A chain that cannot work is refused before any work."""

from dataclasses import dataclass, field

from ncmi_audit import registry
from ncmi_audit.contracts import Stage
from ncmi_audit.errors import AuditError, listing
from ncmi_audit.options import Options, TrainOptions
from ncmi_audit.plugin_options import PluginOptions
from ncmi_audit.settings import StageEntry


@dataclass
class Step:
    name: str
    stage: Stage
    loss: str | None  # the loss that its options name
    loss_options: Options | None
    later: list[Stage] = field(default_factory=list)

    @property
    def makes_the_baseline(self) -> bool:
        """What it starts from cannot be scored on the data, so later stages are held against its result."""
        return self.stage.fresh or self.stage.replaces_classes

    @property
    def teacher_options(self) -> TrainOptions | None:
        options = self.stage.options
        return options if isinstance(options, TrainOptions) and options.teacher else None


def _step(entry: StageEntry, plugins: PluginOptions) -> Step:
    table = entry.model_extra or {}
    options = plugins.of("stages", entry.name, table)
    stage = registry.build("stages", entry.name, options)
    if not isinstance(stage, Stage):
        raise AuditError(
            f"The stage {entry.name} is not a subclass of ncmi_audit.contracts.Stage.", "Mend that plugin."
        )
    loss = options.loss if isinstance(options, TrainOptions) else None
    if loss:
        registry.load("losses", loss)
    loss_options = plugins.of("losses", loss, table) if loss else None
    known = [name for each in (options, loss_options) if each is not None for name in type(each).model_fields]
    if unknown := table.keys() - known:
        raise AuditError(
            f"The stage {entry.name} has no option {listing(sorted(unknown))}.",
            f"Its options are: {listing(known, 30) or 'none'}.",
        )
    return Step(entry.name, stage, loss, loss_options)


def build_steps(entries: list[StageEntry], plugins: PluginOptions) -> list[Step]:
    if not entries:
        raise AuditError("No stage was given.", f"Choose from: {listing(registry.installed('stages'), 30)}.")
    steps = [_step(entry, plugins) for entry in entries]
    for place, step in enumerate(steps):
        step.later = [each.stage for each in steps[place + 1 :]]
        if step.stage.final and not all(stage.follows_any for stage in step.later):
            raise AuditError(f"No stage can work on the result of {step.name}.", "Put it last.")
    for step in steps[1:]:
        if step.makes_the_baseline:
            raise AuditError(f"{step.name} does not build on the stages before it.", "Put it first.")
    for step in steps:
        plugins.suggest(step.stage.suggests)
    return steps
