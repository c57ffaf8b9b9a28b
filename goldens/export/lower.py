"""Turn torch.export's graph into a Program, or list everything that stands in the way."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg

from goldens.base.wording import some_of
from goldens.export.errors import ExportError, UnsupportedUse
from goldens.export.memory import live_kernels, plan_scratch
from goldens.export.operators import RULES, Step
from goldens.export.program import Kernel, Program, View
from goldens.export.targets import Target
from goldens.export.trace import DATA_DEPENDENT_ADVICE, Flat, trace, with_plain_names
from goldens.numerics.summary import dtype_name

_DATA_DEPENDENT_OPERATORS = ("cond", "while_loop", "aten._local_scalar_dense.default", "aten.item.default")
_TRAINING_OPERATORS = ("dropout", "bernoulli", "batch_norm_legit_functional")
_EVAL_ADVICE = "If the model is in training mode, call model.eval() first."


def lower(model: Any, inputs: Sequence[Tensor], target: Target, prefix: str = "model.") -> Program:
    """Trace and lower a model. `prefix` is what wrappers put before the names of the user's modules and weights."""
    return _Lowering(model, inputs, target, prefix).program()


def _examples(node: Node) -> list[Any]:
    value = node.meta.get("val")
    return list(value) if isinstance(value, (tuple, list)) else [value]


def _is_data_dependent(node: Node) -> bool:
    sizes = [size for value in _examples(node) if isinstance(value, Tensor) for size in value.shape]
    return str(node.target) in _DATA_DEPENDENT_OPERATORS or not all(isinstance(size, int) for size in sizes)


def _like(example: Tensor) -> View:
    return View.dense(example.shape, dtype_name(example.dtype))


class _Lowering:
    def __init__(self, model: Any, inputs: Sequence[Tensor], target: Target, prefix: str) -> None:
        module, self.real_names = with_plain_names(Flat(model))
        self.exported, self.target, self.prefix = trace(module, inputs, decompose=True), target, prefix
        self.kernels: list[Kernel] = []
        self.values: dict[Node, Any] = {}
        self.inputs: list[View] = []
        self.weights: dict[tuple[Any, ...], View] = {}
        self.state: dict[str, Tensor] = {}
        # Obstacle -> where it occurs, and the advice for each kind of obstacle. Dicts keep the order of discovery.
        self.problems: dict[str, dict[str, None]] = {}
        self.advice: dict[str, None] = {}

    def program(self) -> Program:
        results = self._results()
        needed = set(results)
        for node in reversed(self.exported.graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        self._bind_placeholders(needed)
        for node in self.exported.graph.nodes:
            if node in needed and node.op == "call_function":
                self._visit(node)
        if self.problems:
            raise ExportError(self._report())

        outputs = [self._as_output(self.values[node], number) for number, node in enumerate(results)]
        kernels = live_kernels(self.kernels, [view.buffer for view in outputs])
        read = {buffer for kernel in kernels for buffer in kernel.reads}
        weights = [view.buffer for view in self.weights.values() if view.buffer in read]
        return Program(self.inputs, outputs, weights, plan_scratch(kernels), kernels, self.state)

    def _results(self) -> list[Node]:
        results = []
        returned = list(self.exported.graph.nodes)[-1].args[0]
        for spec, node in zip(self.exported.graph_signature.output_specs, returned, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                results.append(node)
            elif spec.kind != OutputKind.USER_INPUT_MUTATION and spec.target is not None:
                advice = f"An exported program keeps no state between calls. {_EVAL_ADVICE}"
                self._problem("forward() updates its own state", self._weight_name(spec.target), advice)
        return results

    def _bind_placeholders(self, needed: set[Node]) -> None:
        nodes = {node.name: node for node in self.exported.graph.nodes}
        tensors: dict[Any, Any] = {**self.exported.constants, **self.exported.state_dict}
        for spec in self.exported.graph_signature.input_specs:
            node = nodes[spec.arg.name]
            if spec.kind == InputKind.USER_INPUT:
                view = self.values[node] = _like(node.meta["val"])
                view.buffer.name = f"input{len(self.inputs)}"
                self.inputs.append(view)
                self._check_dtype(view.dtype, view.buffer.name)
            elif isinstance(tensors.get(spec.target), Tensor):
                self.values[node] = self._weight(str(spec.target), tensors[spec.target], node in needed)

    def _weight_name(self, traced: str) -> str:
        return self.real_names.get(traced, traced).removeprefix(self.prefix)

    def _weight(self, name: str, tensor: Tensor, needed: bool) -> View:
        name = self._weight_name(name)
        # safetensors keeps this key for itself.
        while name in self.state or name == "__metadata__":
            name += "_"
        if tensor.is_meta or tensor.layout != torch.strided:
            raise ExportError(f"The weight {name!r} has no dense data. Load or densify it before exporting.")
        self.state[name] = tensor.detach().to("cpu", copy=True).contiguous()
        view = _like(tensor)
        if not needed:
            return view
        self._check_dtype(view.dtype, f"weight {name}")
        view.buffer.name, view.buffer.weight = f"weight{len(self.weights)}", name
        # Tied weights are stored once.
        return self.weights.setdefault((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()), view)

    def _visit(self, node: Node) -> None:
        sources = node.all_input_nodes
        # What follows from a data-dependent value has no value here, and is not reported again.
        if any(source not in self.values and source.op != "get_attr" for source in sources):
            return
        if _is_data_dependent(node):
            self._problem(
                f"data-dependent control flow or shape: {node.target}", self._owner(node), DATA_DEPENDENT_ADVICE
            )
        elif node.target is operator.getitem:
            self.values[node] = self.values[sources[0]][node.args[1]]
        else:
            views = self._apply(node)
            self.values[node] = views if isinstance(node.meta.get("val"), (tuple, list)) else views[0]

    def _apply(self, node: Node) -> list[Any]:
        """Return the node's results. If it cannot be lowered, return placeholders, so later obstacles are found too."""
        name, owner = str(node.target), self._owner(node)
        results = [_like(value) if isinstance(value, Tensor) else None for value in _examples(node)]
        given = {dtype_name(v.dtype) for n in node.all_input_nodes for v in _examples(n) if isinstance(v, Tensor)}
        made = {view.dtype for view in results if view}
        for dtype in sorted(made - given):
            self._check_dtype(dtype, owner)
        try:
            if name not in RULES:
                raise UnsupportedUse()
            if all(dtype in self.target.dtypes for dtype in given | made):
                args, kwargs = map_arg((node.args, node.kwargs), self.values.__getitem__)
                lowered = RULES[name](Step(self.kernels, node), *args, **kwargs)
                return _verified(node, lowered if isinstance(lowered, list) else [lowered], results)
        except UnsupportedUse as use:
            training = any(word in name for word in _TRAINING_OPERATORS)
            advice = _EVAL_ADVICE if training else "Rewrite these with the operators that docs/export.md lists."
            self._problem(f"unsupported operator {name} {use}".strip(), owner, advice)
        return results

    def _as_output(self, view: View, number: int) -> View:
        fills_buffer = view.meta().is_contiguous() and view.meta().numel() == view.buffer.count
        if view.buffer.name or not fills_buffer:
            view = Step(self.kernels, None).copy(view)
        view.buffer.name = f"output{number}"
        return view

    def _owner(self, node: Node) -> str:
        stack = list((node.meta.get("nn_module_stack") or {}).values())
        path, kind = stack[-1] if stack else ("", "")
        if not path.startswith(self.prefix):
            return "the model's own forward()"
        return f"{path.removeprefix(self.prefix)} ({str(kind).rpartition('.')[2]})"

    def _check_dtype(self, dtype: str, place: str) -> None:
        if dtype not in self.target.dtypes:
            advice = f"Cast the model and its inputs to dtypes that it has: {', '.join(self.target.dtypes)}."
            self._problem(f"the target has no {dtype}", place, advice)

    def _problem(self, obstacle: str, place: str, advice: str) -> None:
        self.problems.setdefault(obstacle, {})[place] = None
        self.advice[advice] = None

    def _report(self) -> str:
        lines = [f"Cannot export this model to {self.target.name}:"]
        lines += [f"  {obstacle}, in {some_of(list(places), 8)}" for obstacle, places in self.problems.items()]
        return "\n".join([*lines, *self.advice])


def _verified(node: Node, lowered: list[View], expected: list[Any]) -> list[View]:
    """Check that each result that the graph reads is as torch describes it. A rule may omit trailing results."""
    several = isinstance(node.meta["val"], (tuple, list))
    used: list[Any] = [user.args[1] for user in node.users if user.users] if several else [0]
    for number in used:
        if number >= len(lowered):
            raise UnsupportedUse(f"with its result {number} in use")
        if (lowered[number].shape, lowered[number].dtype) != (expected[number].shape, expected[number].dtype):
            raise UnsupportedUse("with these shapes and dtypes")
    return lowered
