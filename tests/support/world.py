"""The shipped small world, with what only our own tests need."""

import onnx
import torch
from torch import nn

from ncmi_audit.testing import world
from ncmi_audit.testing.world import NAMES, SIDE, STATED, as_inputs, draw, tiny, trained, write_folder
from tests.support.oracle import oracle

__all__ = ["NAMES", "SIDE", "STATED", "as_inputs", "draw", "tiny", "trained", "write_folder"]


class Wrapped(nn.Module):
    """The trained network between two functions."""

    def __init__(self, before=None, after=None, classes=6):
        super().__init__()
        self.network, self.before, self.after = trained(classes), before or nn.Identity(), after or nn.Identity()

    def forward(self, x):
        return self.after(self.network(self.before(x)))


def logits_of(images, network=None):
    with torch.no_grad():
        return (network or trained())(as_inputs(images)).numpy()


def truth(images, labels, network=None):
    return oracle(logits_of(images, network), labels)


def export(module, path, example=None, free=True, metadata=None, outputs=("scores",), **options):
    axes = {name: {0: "n"} for name in ("images", *outputs)} if free is True else free or None
    world.export(module, path, example, **{"output_names": list(outputs), "dynamic_axes": axes} | options)
    if metadata:
        model = onnx.load(path)
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, path)
    return path
