"""The benchmark's models in ONNX Runtime with every inner tensor exposed, and bugs that are planted in their graphs."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch

import goldens

Graph = Any
Node = Any


class Bug(NamedTuple):
    """An edit to one node, whose result is then the first wrong tensor."""

    operator: str
    occurrence: int
    edit: Callable[[Graph, Node], None]


def _attribute(name: str, value: object) -> Callable[[Graph, Node], None]:
    def edit(graph: Graph, node: Node) -> None:
        kept = [attribute for attribute in node.attribute if attribute.name != name]
        del node.attribute[:]
        node.attribute.extend([*kept, onnx.helper.make_attribute(name, value)])

    return edit


def _operator(name: str) -> Callable[[Graph, Node], None]:
    def edit(graph: Graph, node: Node) -> None:
        node.op_type = name
        del node.attribute[:]

    return edit


def _weight(change: Callable[[np.ndarray], np.ndarray]) -> Callable[[Graph, Node], None]:
    def edit(graph: Graph, node: Node) -> None:
        (stored,) = (each for each in graph.initializer if each.name == node.input[1])
        changed = np.ascontiguousarray(change(onnx.numpy_helper.to_array(stored)))
        stored.CopyFrom(onnx.numpy_helper.from_array(changed, stored.name))

    return edit


BUGS = {
    "decoder": {
        "softmax over the queries": Bug("Softmax", 1, _attribute("axis", -2)),
        "a weight transposed": Bug("MatMul", 9, _weight(np.transpose)),
        "a weight 10% too large": Bug("MatMul", -2, _weight(lambda weight: weight * 1.1)),
    },
    "encoder": {
        "norm with an epsilon of 1e-2": Bug("LayerNormalization", 0, _attribute("epsilon", 1e-2)),
        "a norm's gain reversed": Bug("LayerNormalization", 3, _weight(np.flip)),
        "relu for gelu": Bug("Gelu", 1, _operator("Relu")),
        "softmax over the heads": Bug("Softmax", 2, _attribute("axis", 1)),
    },
    "convnet": {
        "padding on one side": Bug("Conv", 0, _attribute("pads", [0, 0, 1, 1])),
        "kernel's axes swapped": Bug("Conv", 3, _weight(lambda weight: weight.swapaxes(2, 3))),
        "softplus for relu": Bug("Relu", 1, _operator("Softplus")),
    },
}


def exported(case: goldens.Case, given: Mapping[str, np.ndarray], dtype: torch.dtype) -> Graph:
    """A case's model with the dump's weights, as ONNX."""
    model: Any = case.model()
    weights = {name.removeprefix("weight "): torch.from_numpy(a) for name, a in given.items() if name.startswith("w")}
    model.load_state_dict(weights)
    for name, tensor in model.state_dict(keep_vars=True).items():  # Rotary tables stay in fp32.
        tensor.data = tensor.data.to(dtype) if weights[name].is_floating_point() else tensor.data
    inputs = tuple(map(torch.from_numpy, _inputs(given, dtype)))
    program: Any = torch.onnx.export(model.eval(), inputs, dynamo=True, opset_version=20, verbose=False)
    return program.model_proto


def run(
    model: Graph, given: Mapping[str, np.ndarray], dtype: torch.dtype, bug: Bug | None = None
) -> tuple[dict[str, np.ndarray], str | None]:
    """The result of every node, and the name of the first one that the bug makes wrong."""
    model, wrong = copy.deepcopy(model), None
    graph = model.graph
    if bug:
        node = [node for node in graph.node if node.op_type == bug.operator][bug.occurrence]
        bug.edit(graph, node)
        wrong = node.output[0]
    names = [name for node in graph.node for name in node.output if name]
    exposed = {output.name for output in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in exposed)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = {entry.name: array for entry, array in zip(session.get_inputs(), _inputs(given, dtype), strict=True)}
    return dict(zip(names, session.run(names, feeds), strict=True)), wrong


def _inputs(given: Mapping[str, np.ndarray], dtype: torch.dtype) -> list[np.ndarray]:
    inputs = [array for name, array in given.items() if name.startswith("input ")]
    return [a.astype(str(dtype).removeprefix("torch.")) if a.dtype.kind == "f" else a for a in inputs]
