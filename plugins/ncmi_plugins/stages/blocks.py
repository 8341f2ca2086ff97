"""Residual blocks: branches whose output is only added to their input, and that a network can do without."""

from dataclasses import dataclass

from onnx import ModelProto, helper

from ncmi_plugins.onnx_graph import surgery


@dataclass(frozen=True)
class Block:
    start: str  # the tensor that passes by
    branch: str  # what is added to it
    total: str
    tensors: frozenset[str]  # all that the branch makes


def find_blocks(model: ModelProto) -> list[Block]:
    graph = model.graph
    made_by = surgery.producers(graph)
    users = surgery.consumers(graph)
    live = surgery.data_dependent(graph)
    outputs = {value.name for value in graph.output}

    def between(start: str, end: str) -> set[str] | None:
        """None if `end` depends on the input by any way that does not pass `start`."""
        found = set[str]()
        waiting = [end]
        while waiting:
            if (name := waiting.pop()) in found or name == start or name not in live:
                continue
            if name not in made_by:
                return None
            found.update(made_by[name].output)
            waiting += surgery.reads(made_by[name])
        return found

    blocks = []
    for add in (node for node in graph.node if node.op_type == "Add" and live.issuperset(node.input)):
        for start, branch in (add.input, add.input[::-1]):
            tensors = between(start, branch) or set()
            reached = {user.output[0] for name in tensors for user in users[name]}
            if tensors and reached <= tensors | {add.output[0]} and not tensors & outputs:
                blocks.append(Block(start, branch, add.output[0], frozenset(tensors)))
    return blocks


def drop_blocks(model: ModelProto, blocks: list[Block]) -> None:
    made_by = surgery.producers(model.graph)
    for block in blocks:
        add = made_by[block.total]
        add.CopyFrom(helper.make_node("Identity", [block.start], [block.total], add.name))
    surgery.tidy(model)
