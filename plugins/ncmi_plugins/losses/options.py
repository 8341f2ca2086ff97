"""The options of the losses that have flags of their own."""

from ncmi_audit.options import Options, Positive, Weight, option


class CMICOptions(Options):
    lam: Weight | None = option("λ, the weight of CMI. [default: 0.1; 0.7 from scratch; 0.25 for mcmi]", "X")
    beta: Weight | None = option("β, the weight of Γ. [default: 0.05; 0.4 from scratch]", "X")
    target_ncmi: Positive | None = option("Adjust λ, with β = λR, until NCMI on training batches is R.", "R")


class MCMIOptions(Options):
    lam: Weight = option("λ, the weight of CMI.", "X", 0.25)
