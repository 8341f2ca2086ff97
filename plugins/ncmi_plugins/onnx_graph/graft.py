"""Another network behind a graph's inputs and outputs."""

from onnx import ModelProto, compose, helper

from ncmi_plugins.onnx_graph import surgery


def grafted(original: ModelProto, scores: str, network: ModelProto) -> ModelProto:
    """`network` gives the tensor `scores`. What follows that, such as a Softmax, stays; other outputs go."""
    version = max(surgery.opset(original), surgery.opset(network))
    model = surgery.raise_opset(original, version)
    network = compose.add_prefix(surgery.raise_opset(network, version), "student")
    graph = model.graph
    body = network.graph
    nodes = [
        helper.make_node("Identity", [surgery.real_inputs(graph)[0].name], [body.input[0].name]),
        *body.node,
        helper.make_node("Identity", [body.output[0].name], [scores]),
        *(node for node in graph.node if scores not in node.output),
    ]
    following = {scores}
    for node in graph.node:
        if following.intersection(surgery.reads(node)):
            following.update(node.output)
    surgery.refill(graph.node, nodes)
    surgery.refill(graph.output, (value for value in graph.output if value.name in following))
    graph.initializer.extend(body.initializer)
    del graph.value_info[:]
    model.ir_version = max(model.ir_version, network.ir_version)
    surgery.tidy(model)
    return model
