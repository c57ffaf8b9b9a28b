"""Kernels as WGSL compute shaders. Every element takes 32 bits, and bool is an i32 of 0 or 1."""

import math

import numpy as np

from goldens.export.errors import ExportError
from goldens.export.expr import COMPARISONS, INDEX, Expr
from goldens.export.program import Kernel, Loop, MatMul
from goldens.export.targets.emitter import INFIX, Emitter, helpers_for, neutral

_WORKGROUP = 64
# The limits that every WebGPU device offers.
_MAX_WORKGROUPS = 65535
_MAX_BUFFERS = 8
_EXACT_BUILTINS = ("abs", "floor", "ceil", "trunc", "round")


def _type(dtype: str) -> str:
    return {"float32": "f32", "uint32": "u32"}.get(dtype, "i32")


def _loop(kernel: Kernel) -> Loop:
    return kernel.as_loop() if isinstance(kernel, MatMul) else kernel


def _count(axes: list[Expr]) -> int:
    return math.prod(each.detail for each in axes)


def workgroups(kernel: Kernel) -> list[int]:
    groups = math.ceil(_count(_loop(kernel).axes) / _WORKGROUP)
    rows = math.ceil(groups / _MAX_WORKGROUPS)
    return [math.ceil(groups / rows), rows]


def kernel_source(kernel: Kernel) -> str:
    loop = _loop(kernel)
    emitter = _WgslEmitter(loop)
    emitter.store(loop, workgroups(loop)[0] * _WORKGROUP)
    main = "\n".join(
        [
            f"@compute @workgroup_size({_WORKGROUP})",
            "fn main(@builtin(global_invocation_id) id: vec3<u32>) {",
            *emitter.lines,
            "}",
        ]
    )
    code = "\n".join([*helpers_for(main, "wgsl_helpers.txt").values(), main])
    bindings = [f"var<storage, read_write> result: array<{_type(loop.output.dtype)}>"]
    bindings += [f"var<storage> {name}: array<{_type(each.dtype)}>" for each, name in emitter.operands.items()]
    if "status" in code:
        bindings.append("var<storage, read_write> status: atomic<u32>")
    if len(bindings) > _MAX_BUFFERS:
        raise ExportError(
            f"One operation needs {len(bindings)} buffers, and WebGPU allows {_MAX_BUFFERS}. "
            "Index with fewer tensors at a time."
        )
    return "".join(f"@group(0) @binding({number}) {text};\n" for number, text in enumerate(bindings)) + code


def _wrapped(value: str, dtype: str) -> str:
    """An i32 cut to the range of a narrower dtype."""
    if dtype in ("uint8", "uint16"):
        return f"({value}) & {np.iinfo(dtype).max}"
    if dtype in ("int8", "int16"):
        return f"extractBits({value}, 0u, {np.iinfo(dtype).bits}u)"
    return value


def _binary(op: str, dtype: str, a: str, b: str) -> str:
    if op in COMPARISONS:
        return f"i32({a} {INFIX[op]} {b})"
    if dtype == "float32":
        return f"net_float_{op}({a}, {b})" if op in ("max", "min", "mod", "pow") else f"{a} {INFIX[op]} {b}"
    if op in ("max", "min"):
        return f"{op}({a}, {b})"
    if dtype == "int64" and op in ("add", "sub", "mul", "div"):
        return f"net_int64_{op}({a}, {b})"
    if op in ("div", "mod"):
        b = f"{_type(dtype)}(net_divisor(i32({b})))"
    return _wrapped(f"{a} {INFIX[op]} {b}", dtype)


def _cast(x: str, source: str, dtype: str) -> str:
    if dtype == "bool":
        # != is false for NaN on some drivers.
        return f"i32(!({x} == 0))"
    if dtype == "int64" and source in ("float32", "uint32"):
        return f"net_int64_from_{_type(source)}({x})"
    if source == "float32" and dtype == "uint32":
        return f"select(u32({x}), u32(i32({x})), {x} < 0)"
    return _wrapped(f"{_type(dtype)}({x})", dtype)


class _WgslEmitter(Emitter):
    def store(self, loop: Loop, threads_per_row: int) -> None:
        self.line(f"let thread = id.y * {threads_per_row}u + id.x;")
        self.line(f"if (thread >= {_count(loop.axes)}u) {{ return; }}")
        for number, each in enumerate(loop.axes):
            self.variables[each] = self.fresh("i")
            self.line(
                f"let {self.variables[each]} = i32(thread / {_count(loop.axes[number + 1 :])}u % {each.detail}u);"
            )
        self.line(f"result[{self.value(loop.position)}] = {self.value(loop.value)};")

    def declaration(self, name: str, dtype: str, value: str) -> str:
        # Constants too get a `let`: WGSL refuses a constant expression that overflows or divides by zero.
        return f"let {name}: {_type(dtype)} = {value};"

    def loop_header(self, counter: str, size: int) -> str:
        return f"for (var {counter} = 0; {counter} < {size}; {counter}++)"

    def literal(self, value: float, dtype: str) -> str:
        if dtype == "float32":
            bits = np.array(value, np.float32).view(np.uint32)
            return f"{float(value)!r}f" if math.isfinite(value) else f"net_from_bits({bits:#x}u)"
        if dtype == "int64" and not -(2**31) <= value < 2**31:
            raise ExportError(f"The model uses the int64 constant {value}. WebGPU has 32 bits: use a smaller one.")
        return str(value)

    def operation(self, node: Expr, args: list[str]) -> str:
        op, source, x = node.op, node.args[0].dtype, args[0]
        if op == "where":
            return f"select({args[2]}, {args[1]}, {x} != 0)"
        if len(args) == 2:
            return _binary(op, source, *args)
        if op == "cast":
            return x if node.dtype == INDEX else _cast(x, source, node.dtype)
        if op == "checked":
            return f"net_checked({x}, {node.detail})"
        if op in ("neg", "isnan"):
            return f"-{x}" if op == "neg" else f"i32(net_isnan({x}))"
        return f"{op}({x})" if op in _EXACT_BUILTINS else f"net_{op}({x})"

    def reduction(self, op: str, axes: list[Expr], term: Expr) -> str:
        total, dtype = self.fresh("total"), term.dtype
        if op == "add" and dtype == "float32" and _count(axes) > 8:
            return self._blocked_sum(total, axes, term)
        start = neutral(op, "int32" if dtype == "int64" else dtype)
        self.line(f"var {total}: {_type(dtype)} = {self.literal(start, dtype)};")
        with self.loops(axes):
            self.line(f"{total} = {_binary(op, dtype, total, self.value(term))};")
        return total

    def _blocked_sum(self, total: str, axes: list[Expr], term: Expr) -> str:
        """Three levels of partial sums. A compensated sum would not survive drivers that reorder arithmetic."""
        block = max(4, 2 ** round(math.log2(_count(axes)) / 3))
        seen = self.fresh("seen")
        self.line(f"var {total} = vec3f();")
        self.line(f"var {seen} = 0u;")
        with self.loops(axes):
            self.line(f"{total}.x += {self.value(term)};")
            self.line(f"{seen}++;")
            self.line(f"if ({seen} % {block}u == 0u) {{ {total}.y += {total}.x; {total}.x = 0; }}")
            self.line(f"if ({seen} % {block**2}u == 0u) {{ {total}.z += {total}.y; {total}.y = 0; }}")
        return f"{total}.x + {total}.y + {total}.z"
