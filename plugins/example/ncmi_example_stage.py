from collections.abc import Iterator

from ncmi_audit.contracts import Candidate, Stage, StageContext, Subject


class Sparsify(Stage):
    """Sets the smallest weights to zero, so that the file packs smaller."""

    max_drop = 1.0

    def check(self, model: Subject) -> None:
        model.trainable()

    def apply(self, model: Subject, context: StageContext) -> Iterator[Candidate]:
        copy = model.trainable()
        for weights in (each.data for each in copy.module.parameters() if each.ndim > 1):
            count = max(1, round(self.options.sparsity * weights.numel()))
            threshold = weights.abs().flatten().kthvalue(count).values
            weights[weights.abs() <= threshold] = 0
        yield Candidate("sparse", copy, summary=f"{self.options.sparsity:.0%} of the weights are zero.")
