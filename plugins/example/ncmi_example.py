from ncmi_audit.contracts import ProbeContext, ProbeResult
from ncmi_audit.record import Exhibits, Table


class Mirror:
    """Accuracy on images flipped left to right."""

    def run(self, context: ProbeContext) -> ProbeResult:
        mirrored = context.subject(context.images.flip(3)).cpu()
        wrong = (mirrored.argmax(1) != context.labels).double()
        before = float((context.logits.argmax(1) == context.labels).double().mean())
        after = 1 - float(wrong.mean())
        rows: list[list[str | float | None]] = [["as they are", before], ["mirrored", after]]
        table = Table(title="Top-1", columns={"Images": "text", "Top-1": "percent"}, rows=rows)
        return ProbeResult(
            title="Mirror images",
            summary=f"Mirroring takes top-1 from {before:.1%} to {after:.1%}.",
            exhibits=Exhibits(tables=[table]),
            scores={"mirrored_accuracy": after},
            failures={"mirrored error": wrong.numpy()},
        )
