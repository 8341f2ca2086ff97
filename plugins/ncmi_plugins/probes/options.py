"""The probes' options."""

from typing import Annotated

from pydantic import Field

from ncmi_audit.options import Count, Options, Percent, ScoreGate, option


class AdversarialOptions(Options):
    pgd_steps: Count = option("PGD steps at each ε.", "N", 10)
    apgd_restarts: Annotated[int, Field(ge=0)] = option(
        "Runs of APGD at ε = 1/255, after PGD. Hardening makes it 2.", "N", 0
    )
    min_robust_accuracy: Percent | None = option("Fail if accuracy under attack at ε = 1/255 is lower.", "PERCENT")

    def gates(self) -> list[ScoreGate]:
        if self.min_robust_accuracy is None:
            return []
        what = "Accuracy under a gradient attack at ε = 1/255"
        advice = "Train against the attack: `ncmi-audit finetune --harden attack`."
        return [
            ScoreGate("min_robust_accuracy", "robust_accuracy", self.min_robust_accuracy, what, advice, percent=True)
        ]
