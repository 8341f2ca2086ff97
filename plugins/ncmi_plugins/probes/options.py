"""The probes' options."""

from ncmi_audit.options import Count, Options, Percent, ScoreGate, option


class AdversarialOptions(Options):
    pgd_steps: Count = option("PGD steps at each ε.", "N", 10)
    min_robust_accuracy: Percent | None = option("Fail if accuracy under attack at ε = 1/255 is lower.", "PERCENT")

    def gates(self) -> list[ScoreGate]:
        if self.min_robust_accuracy is None:
            return []
        what = "Accuracy under a gradient attack at ε = 1/255"
        advice = "Only training against attacks raises this much."
        return [
            ScoreGate("min_robust_accuracy", "robust_accuracy", self.min_robust_accuracy, what, advice, percent=True)
        ]
