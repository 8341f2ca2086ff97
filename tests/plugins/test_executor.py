"""ONNX graphs in torch: every operator, then whole families of networks."""

import warnings
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from ncmi_audit.devices import exact_arithmetic
from ncmi_plugins.onnx_graph import surgery
from ncmi_plugins.onnx_graph.executor import bind, executor_for
from ncmi_plugins.onnx_graph.operators import OPERATORS
from ncmi_plugins.onnx_graph.runtime import Runner, open_session
from tests.support.families import FAMILIES, build
from tests.support.world import as_inputs, export, trained

# Variants that no classifier uses. A graph that does is refused by the check against ONNX Runtime.
NOT_COVERED = (
    "training",
    "argmax",
    "antialias",
    "not_larger",
    "not_smaller",
    "tf_crop",
    "half_pixel_symmetric",
    "zero_size",
    "empty",
)
NOT_COVERED += ("scatternd_m", "bool_inputs", "zero_input", "high_rank", "negative_pad")
PLAIN = {np.dtype(name) for name in ("float32", "int64", "int32", "int8", "uint8", "bool")}


@cache
def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases() if len(case.model.graph.node) == 1]
    return [
        case
        for case in cases
        if all(getattr(array, "dtype", None) in PLAIN for array in [*case.data_sets[0][0], *case.data_sets[0][1]])
        and not any(word in case.name for word in NOT_COVERED)
    ]


def test_every_operator_passes_onnxs_own_node_cases():
    passed, failed = set(), {}
    for case in node_cases():
        (node,), (inputs, outputs) = case.model.graph.node, case.data_sets[0]
        if node.op_type not in OPERATORS or (
            node.op_type == "Attention" and (len(node.input) > 4 or len(outputs) > 1 or "window" in case.name)
        ):
            continue
        values = {
            value.name: torch.from_numpy(np.array(array))
            for value, array in zip(case.model.graph.input, inputs, strict=True)
        }
        try:
            found = bind(node, surgery.opset(case.model))(*map(values.get, node.input))
            for tensor, array in zip(found if isinstance(found, tuple) else [found], outputs, strict=False):
                assert tensor.shape == array.shape
                np.testing.assert_allclose(
                    tensor.numpy(), array, rtol=1e-3, atol=1 if node.op_type.startswith("QLinear") else 1e-5
                )
            passed.add(node.op_type)
        except NotImplementedError:
            assert node.op_type == "Attention" or (node.op_type == "AveragePool" and "dilation" in case.name)
        except Exception as error:
            failed[case.name] = repr(error)[:100]
    assert not failed, "\n".join(map(str, failed.items()))
    assert OPERATORS.keys() - passed == {"Cast", "CastLike", "Einsum"}  # their cases are all in other types; see below


@pytest.mark.parametrize(
    ("operator", "opset", "constants", "attributes"),
    [
        ("Cast", 13, [], {"to": onnx.TensorProto.INT32}),
        ("CastLike", 15, [np.array([1])], {}),
        ("Einsum", 12, [np.ones((5, 2), np.float32)], {"equation": "nchw,wk->nkh"}),
        ("Softmax", 7, [], {"axis": 2}),
        ("Clip", 7, [], {"min": -1.0, "max": 2.0}),
        ("Pad", 7, [], {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "value": 3.0}),
        ("Slice", 7, [], {"starts": [1], "ends": [-1], "axes": [2]}),
        ("Unsqueeze", 7, [], {"axes": [0, 3]}),
        ("ReduceMean", 7, [], {"axes": [2, 3], "keepdims": 0}),
        ("Upsample", 7, [], {"scales": [1.0, 1.0, 2.0, 2.0]}),
        ("Resize", 10, [np.array([1, 1, 2, 2], np.float32)], {"mode": "linear"}),
        ("MaxPool", 8, [], {"kernel_shape": [2, 2], "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ("Conv", 8, [np.ones((2, 3, 2, 2), np.float32)], {"auto_pad": "SAME_LOWER"}),
    ],
)
def test_older_forms_agree_with_onnx_runtime(operator, opset, constants, attributes):
    x = 3 * torch.randn(2, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    node = helper.make_node(operator, ["x", "c"][: 1 + len(constants)], ["y"], **attributes)
    given = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)]
    graph = helper.make_graph(
        [node], "one", given, [onnx.ValueInfoProto(name="y")], [numpy_helper.from_array(c, "c") for c in constants]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    expected = open_session(model).run(None, {"x": x.numpy()})[0]
    assert bind(node, opset)(x, *map(torch.from_numpy, constants)).numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("dynamo", [False, True], ids=["traced", "dynamo"])
@pytest.mark.parametrize("family", FAMILIES)
@exact_arithmetic()
def test_families_match_the_runtimes_outputs_and_the_sources_gradients(family, dynamo, device):
    network, inputs = build(family), torch.randn(3, 3, 64, 64, requires_grad=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network.eval(), (inputs[:1].detach(),), "model.onnx", dynamo=dynamo)
    runner = Runner(onnx.load("model.onnx"))
    scores = executor_for(runner, inputs.detach(), torch.device(device))(inputs.to(device)).cpu()
    expected, (found, source) = (
        runner(inputs.detach()),
        (torch.autograd.grad(z[:, 1].sum(), inputs)[0] for z in (scores, network(inputs))),
    )
    slack = 10 if device == "cuda" else 1  # cuDNN takes other roads to a convolution
    assert (scores - expected).norm() <= 1e-4 * slack * expected.norm()
    assert source.norm() > 0 and (found - source).norm() <= 5e-3 * slack * source.norm()


def test_trained_weights_go_back_into_the_graph(world):
    inputs, model = as_inputs(world.images[:5]), onnx.load(export(trained(), "model.onnx", do_constant_folding=False))
    module = executor_for(Runner(model), inputs, torch.device("cpu"))
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.1 * torch.randn_like(weight)
        assert torch.allclose(Runner(module.written_into(model))(inputs), module(inputs), atol=1e-4)
        assert not torch.allclose(Runner(model)(inputs), module(inputs), atol=0.1)
