"""The options of the losses that have flags of their own."""

from typing import Any

from ncmi_audit.options import Options, Positive, Weight, option

_PAIRS = ({"lam": 0.0, "beta": 0.0}, {"lam": 0.7, "beta": 0.4})


class CMICOptions(Options):
    lam: Weight | None = option(
        "λ, the weight of CMI. [default: searched, else 0.1; 0.7 from scratch; 0.25 for mcmi]", "X"
    )
    beta: Weight | None = option("β, the weight of Γ. [default: searched, else 0.05; 0.4 from scratch]", "X")
    target_ncmi: Positive | None = option("Adjust λ, with β = λR, until NCMI on training batches is R.", "R")

    def alternatives(self) -> list[dict[str, Any]]:
        """No CMIC at all, and the weights that pay from scratch."""
        stated = self.given()
        if "target_ncmi" in stated or {"lam", "beta"} <= stated.keys():
            return []
        return [{name: value for name, value in pair.items() if name not in stated} for pair in _PAIRS]


class MCMIOptions(Options):
    lam: Weight = option("λ, the weight of CMI.", "X", 0.25)
