"""What the tests of compression share."""

import copy
from functools import cache

import numpy as np
import torch
from torch import nn

from ncmi_plugins.models.onnx_file import OnnxModel
from tests.support.commands import job
from tests.support.world import STATED, export, trained


def compress(model, **flags):
    return job("compress", model, **{"max_drop": 5, "epochs": 3} | STATED | flags)


def candidates(report):
    table = report.json["compression"][-1]["tables"][0]
    return {row[0]: dict(zip(table["columns"], row, strict=True)) for row in table["rows"]}


def time_by(monkeypatch, milliseconds):
    """Tiny models are too quick to time, so each candidate's latency follows from its graph."""
    monkeypatch.setattr(OnnxModel, "bare_call", lambda self, example: lambda: milliseconds(self.proto.graph))
    monkeypatch.setattr("ncmi_audit.jobs.stage_context.latencies", lambda calls, **_: [call() for call in calls])


def lopsided(factor):
    """The same function, with one channel of the first layer so loud that it leaves the rest no levels."""
    network = trained()
    with torch.no_grad():
        network[1].weight[0] *= factor
        network[1].bias[0] *= factor
        network[3].weight[:, 0] /= factor
    return export(network, "lopsided.onnx")


def weights_in(graph):
    return sum(int(np.prod(tensor.dims)) for tensor in graph.initializer)


@cache
def _oversized():
    """The trained network, with each channel of its second layer eight times over, and a little noise on them."""
    network = trained()
    torch.manual_seed(0)
    wide, head = nn.Conv2d(32, 384, 3, 2, 1), nn.Linear(384 * 4, 6)
    with torch.no_grad():
        wide.weight.copy_(network[3].weight.repeat(8, 1, 1, 1) + 0.002 * torch.randn_like(wide.weight))
        wide.bias.copy_(network[3].bias.repeat(8))
        head.weight.copy_(network[6].weight.repeat(1, 8) / 8)
        head.bias.copy_(network[6].bias)
    network[3], network[6] = wide, head
    return network


def oversized():
    """0.48 MB as ONNX."""
    return copy.deepcopy(_oversized())
