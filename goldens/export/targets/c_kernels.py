"""Kernels as C99 functions."""

import math

from goldens.export.expr import COMPARISONS, FLOATS, INDEX, Expr, axis, const
from goldens.export.program import Kernel, Loop, MatMul
from goldens.export.targets.emitter import INFIX, Emitter, neutral

INCLUDES = "".join(f"#include <{header}.h>\n" for header in ("math", "stddef", "stdint", "string"))
HELPERS = "c_helpers.h"


def c_type(dtype: str) -> str:
    return {"float32": "float", "float64": "double", "bool": "uint8_t", INDEX: "ptrdiff_t"}.get(dtype, f"{dtype}_t")


def kernel_source(kernel: Kernel) -> str:
    """The function's parameters and body, without its name."""
    emitter = _CEmitter(kernel)
    if isinstance(kernel, Loop):
        emitter.store(kernel)
    elif kernel.left.dtype == "float32" and min(kernel.product.shape[-2:]) > 1 and kernel.left.shape[-1]:
        emitter.matmul(kernel)
    else:
        emitter.store(kernel.as_loop())
    body = "\n".join(emitter.lines)
    parameters = [f"{c_type(kernel.output.dtype)} *restrict result"]
    parameters += [f"const {c_type(buffer.dtype)} *restrict {name}" for buffer, name in emitter.operands.items()]
    if "status" in body:
        parameters.append("int32_t *status")
    return f"({', '.join(parameters)}) {{\n{body}\n}}"


def _binary(op: str, dtype: str, a: str, b: str) -> str:
    if op in ("max", "min"):
        nan_wins = f" || isnan({a})" if dtype in FLOATS else ""
        return f"({a} {'>' if op == 'max' else '<'} {b}{nan_wins}) ? {a} : {b}"
    if dtype in FLOATS and op in ("mod", "pow"):
        return f"{'fmod' if op == 'mod' else op}{'f' if dtype == 'float32' else ''}({a}, {b})"
    if dtype in FLOATS or op in (*COMPARISONS, "and", "or", "xor"):
        return f"{a} {INFIX[op]} {b}"
    if op in ("div", "mod"):
        return f"({c_type(dtype)})net_{op}({a}, {b}, status)"
    # Torch's integers wrap; in C only unsigned ones may.
    return f"({c_type(dtype)})((uint64_t){a} {INFIX[op]} (uint64_t){b})"


class _CEmitter(Emitter):
    def store(self, loop: Loop) -> None:
        with self.loops(loop.axes):
            self.line(f"result[{self.value(loop.position)}] = {self.value(loop.value)};")

    def matmul(self, kernel: MatMul) -> None:
        *batch_shape, rows, columns = kernel.product.shape
        batch = [axis(size) for size in batch_shape]
        corner = [*batch, const(0, INDEX), const(0, INDEX)]
        with self.loops([each for each in batch if each.op == "axis"]):
            arguments = [f"result + {self.value(kernel.product.position(corner))}"]
            for view in (kernel.left, kernel.right):
                arguments.append(f"{self.operands[view.buffer]} + {self.value(view.position(corner))}")
                arguments += map(str, view.strides[-2:])
            self.line(f"net_matmul({', '.join(arguments)}, {rows}, {columns}, {kernel.left.shape[-1]});")

    def load(self, element: str, dtype: str) -> str:
        return f"{element} != 0" if dtype == "bool" else element

    def declaration(self, name: str, dtype: str, value: str) -> str:
        return f"{c_type(dtype)} {name} = {value};"

    def loop_header(self, counter: str, size: int) -> str:
        return f"for (ptrdiff_t {counter} = 0; {counter} < {size}; {counter}++)"

    def literal(self, value: float, dtype: str) -> str:
        if dtype not in FLOATS:
            return "INT64_MIN" if value == -(2**63) else str(value)
        if math.isfinite(value):
            return repr(float(value)) + ("f" if dtype == "float32" else "")
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"

    def operation(self, node: Expr, args: list[str]) -> str:
        op, source, x = node.op, node.args[0].dtype, args[0]
        if op == "where":
            return f"{x} ? {args[1]} : {args[2]}"
        if len(args) == 2:
            return _binary(op, source, *args)
        if op == "checked":
            return f"net_checked({x}, {node.detail}, status)"
        if op == "cast" and node.dtype == "bool":
            return f"{x} != 0"
        if op == "cast":
            truncates = source in FLOATS and node.dtype not in FLOATS
            return f"({c_type(node.dtype)}){f'net_to_integer({x})' if truncates else x}"
        if op in ("neg", "isnan"):
            return f"-{x}" if op == "neg" else f"isnan({x}) != 0"
        function = {"abs": "fabs", "round": "nearbyint"}.get(op, op)
        return f"{function}{'f' if source == 'float32' else ''}({x})"

    def reduction(self, op: str, axes: list[Expr], term: Expr) -> str:
        total = self.fresh("total")
        # A float32 running sum loses accuracy with its length; torch's blocked sums do not.
        dtype = "float64" if term.dtype == "float32" and op in ("add", "mul") else term.dtype
        self.line(self.declaration(total, dtype, self.literal(neutral(op, dtype), dtype)))
        if dtype == "float64" and term.dtype == dtype and op == "add":
            return self._compensated_sum(total, axes, term)
        with self.loops(axes):
            self.line(f"{total} = {_binary(op, dtype, total, self.value(term))};")
        return f"({c_type(term.dtype)}){total}"

    def _compensated_sum(self, total: str, axes: list[Expr], term: Expr) -> str:
        lost = self.fresh("lost")
        self.line(f"double {lost} = 0;")
        with self.loops(axes):
            self.line(f"net_accumulate(&{total}, &{lost}, {self.value(term)});")
        return f"isfinite({total}) ? {total} + {lost} : {total}"
