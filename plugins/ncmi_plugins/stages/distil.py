"""Distilling the model into a smaller network."""

from collections.abc import Iterator

from ncmi_audit.contracts import AuditError, Budget, Candidate, StageContext, Subject, Unsupported
from ncmi_audit.record import Finding
from ncmi_audit.toolkit import say
from ncmi_plugins.stages.float_graph import Compressor, FloatGraph
from ncmi_plugins.stages.options import DistilOptions
from ncmi_plugins.stages.prune import pruned_to
from ncmi_plugins.stages.students import KNOWN, student_of
from ncmi_plugins.stages.trainee import Trainee

_USUAL_SHARE = 0.25  # of the size, where there is no limit
_ADVICE = dict.fromkeys(
    ("max_drop", "max_class_drop", "min_accuracy"),
    "Train for more --epochs, add --unlabelled images, or name a larger --student.",
) | dict.fromkeys(("max_size_mb", "max_latency_ms"), "Name a smaller --student, or end --method with int8.")


def picked_student(teacher: Subject, context: StageContext, budget: Budget) -> Trainee:
    """The most capable pretrained network that fits the budget in float, and has at most half of the weights."""
    most = min(budget.size / 4, (teacher.model.facts.parameters or 0) / 2)
    reason = "no pretrained student is small enough"
    for known in (each for each in KNOWN if each.weights + each.features * teacher.outputs <= most):
        try:
            student = student_of(teacher, context, known.name)
        except AuditError as error:
            reason = error.cause
            continue
        if context.latency(student.graph()) <= budget.latency:
            say(f"The student is timm:{known.name}.")
            return student
        reason = "no pretrained student is fast enough"
    raise Unsupported(reason)


class Distil(Compressor):
    """Trains a smaller network, pretrained if it can be, to give the model's outputs."""

    options: DistilOptions
    needs_training = True
    label = "distilled"
    advice = _ADVICE

    def _student(self, model: Subject, context: StageContext) -> Trainee:
        if self.options.student:
            return student_of(model, context, self.options.student)
        budget = context.budget or Budget(_USUAL_SHARE * context.size(model.model.to_onnx(model.example)))
        try:
            return picked_student(model, context, budget)
        except Unsupported as reason:
            detail = f"It is the model itself, pruned, since {reason.cause.rstrip('.')}. --student names another."
            context.report(Finding(level="note", title="The student is not a pretrained network", detail=detail))
            return pruned_to(FloatGraph(model, context), context, "taylor", budget)

    def apply(self, model: Subject, context: StageContext) -> Iterator[Candidate]:
        student = self._student(model, context)
        student.train(f"distillation into {student.name}", context, self.options)
        yield student.candidate(student.name, trained=True)
