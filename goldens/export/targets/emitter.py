"""What the C and WGSL renderers share: one statement for each operation, helper functions, and equal kernels."""

import contextlib
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

import numpy as np

from goldens.export.expr import FLOATS, Expr
from goldens.export.program import Buffer, Kernel, Program

INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%",
    "and": "&", "or": "|", "xor": "^", "eq": "==", "lt": "<", "le": "<=",
}  # fmt: skip
STATUS = Buffer("int32", 1, "status")
_HELPER_CALL = re.compile(r"\b(net_\w+)\(")


def packaged(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


@functools.cache
def _helpers(file: str) -> dict[str, str]:
    """Read a file of helper functions. After its heading, each is one paragraph, and comes before its callers."""
    return {_HELPER_CALL.findall(text)[0]: text.strip() for text in packaged(file).split("\n\n")[1:]}


def helpers_for(source: str, file: str) -> dict[str, str]:
    """The helpers that `source` calls, directly or not."""
    needed = set(_HELPER_CALL.findall(source))
    for name, text in reversed(_helpers(file).items()):
        if name in needed:
            needed.update(_HELPER_CALL.findall(text))
    return {name: text for name, text in _helpers(file).items() if name in needed}


def neutral(op: str, dtype: str) -> float:
    """The value from which a reduction starts."""
    if op in ("add", "mul"):
        return int(op == "mul")
    if dtype in FLOATS:
        return -np.inf if op == "max" else np.inf
    if dtype == "bool":
        return int(op == "min")
    return np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max


@dataclass(frozen=True)
class Launch:
    function: str
    buffers: list[Buffer]
    kernel: Kernel


def launches(program: Program, render: Callable[[Kernel], str]) -> tuple[dict[str, str], list[Launch]]:
    """The distinct kernel sources by name, and the calls to them. A repeated layer costs no more code."""
    names: dict[str, str] = {}
    calls = []
    for kernel in program.kernels:
        source = render(kernel)
        status = [STATUS] if re.search(r"\bstatus\b", source) else []
        name = names.setdefault(source, f"kernel{len(names)}")
        calls.append(Launch(name, [kernel.output, *kernel.reads, *status], kernel))
    return {name: source for source, name in names.items()}, calls


class Emitter(ABC):
    """Writes a kernel's body. Its buffers are `result`, `operand0`, ..., so no user's name reaches the source."""

    def __init__(self, kernel: Kernel) -> None:
        self.operands = {buffer: f"operand{number}" for number, buffer in enumerate(kernel.reads)}
        self.lines: list[str] = []
        self.variables: dict[Expr, str] = {}
        self._depth = 1
        self._count = 0

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    @contextlib.contextmanager
    def loops(self, axes: Sequence[Expr]) -> Iterator[None]:
        outer_variables = dict(self.variables)
        for each in axes:
            self.variables[each] = self.fresh("i")
            self.line(self.loop_header(self.variables[each], each.detail) + " {")
            self._depth += 1
        yield
        for _ in axes:
            self._depth -= 1
            self.line("}")
        self.variables = outer_variables

    def value(self, node: Expr) -> str:
        """Emit whatever computes `node`, and return a name or a bracketed expression for it."""
        if node in self.variables:
            return self.variables[node]
        if node.op == "reduce":
            text = self.reduction(node.detail[0], node.detail[1], node.args[0])
        elif node.op == "load":
            text = self.load(f"{self.operands[node.detail]}[{self.value(node.args[0])}]", node.dtype)
        elif node.dtype == "index" and node.op == "const":
            return str(node.detail) if node.detail >= 0 else f"({node.detail})"
        elif node.dtype == "index" and node.op in INFIX:
            return f"({self.value(node.args[0])} {INFIX[node.op]} {self.value(node.args[1])})"
        elif node.op == "const":
            text = self.literal(node.detail, node.dtype)
        else:
            text = self.operation(node, [self.value(arg) for arg in node.args])
        self.variables[node] = self.fresh("v")
        self.line(self.declaration(self.variables[node], node.dtype, text))
        return self.variables[node]

    def load(self, element: str, dtype: str) -> str:
        return element

    @abstractmethod
    def declaration(self, name: str, dtype: str, value: str) -> str: ...

    @abstractmethod
    def loop_header(self, counter: str, size: int) -> str: ...

    @abstractmethod
    def literal(self, value: float, dtype: str) -> str: ...

    @abstractmethod
    def operation(self, node: Expr, args: list[str]) -> str: ...

    @abstractmethod
    def reduction(self, op: str, axes: list[Expr], term: Expr) -> str: ...
