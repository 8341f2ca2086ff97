from ncmi_audit.options import Fraction, Options, option


class SparsifyOptions(Options):
    sparsity: Fraction = option("The share of each layer's weights to set to zero.", "FRACTION", 0.2)
