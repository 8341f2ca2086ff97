"""Where ONNX Runtime spends its time on one image, in float and with every layer but the first in integers.

Accuracy is left aside, so this is the most that `int8` could gain. Give model names to run only some.
"""

import json
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import onnx
import onnxruntime
from common import exported, int8_search, opened, photo_splits, table

from ncmi_plugins.stages.int8 import usual_plan

MODELS = ("mobilenetv3_small_100.lamb_in1k", "efficientnet_b0.ra_in1k", "resnet18.tv_in1k")
KINDS = ("Dense layers", "Depthwise", "Activations, gates and sums", "Conversions")
CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "Transpose", "ReorderInput", "ReorderOutput")


def kind_of(node):
    if any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute):
        return KINDS[1]
    if any(word in node.op_type for word in ("Conv", "Gemm", "MatMul")):
        return KINDS[0]
    return KINDS[3 if node.op_type in CONVERSIONS else 2]


def profiled(graph, stem):
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(stem)
    options.optimized_model_filepath = f"{stem}.onnx"
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])


def milliseconds(session):
    """By kind, from each node's median."""
    durations = defaultdict(list)
    for event in json.loads(Path(session.end_profiling()).read_text()):
        durations[event["name"]].append(event["dur"])
    totals = Counter()
    for node in onnx.load(session.get_session_options().optimized_model_filepath).graph.node:
        totals[kind_of(node)] += statistics.median(durations[f"{node.name}_kernel_time"]) / 1000
    return [totals[kind] for kind in KINDS]


def rows_of(name):
    with opened(exported(name), data=photo_splits(0), calibration_samples=8) as (job, subject):
        search = int8_search(job, subject)
        graphs = {"float": search.source.graph, "integer": search.graph_for(usual_plan(search.layers))}
        for place, node in enumerate(graphs["integer"].graph.node):
            node.name = node.name or f"unnamed-{place}"
        feed = search.source.runner.feed(search.source.inputs[:1])
    with tempfile.TemporaryDirectory() as folder:
        sessions = [profiled(graph, Path(folder, label)) for label, graph in graphs.items()]
        for session in 40 * sessions:
            session.run(None, {session.get_inputs()[0].name: feed.numpy()})
        for label, times in zip(graphs, map(milliseconds, sessions), strict=True):
            yield [name, label, *(f"{each:.2f}" for each in (*times, sum(times)))]


if __name__ == "__main__":
    body = [row for name in sys.argv[1:] or MODELS for row in rows_of(name)]
    table("Milliseconds in each kind of kernel, on one thread", ["Model", "Arithmetic", *KINDS, "All"], body)
