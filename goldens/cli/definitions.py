"""Reads from a test file's source whether the tests that it defines depend on the machine."""

import ast
import re
from collections.abc import Iterator

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


def may_define_elsewhere(tree: ast.AST, name: str) -> bool:
    """Whether a case that this machine lacks, such as "Net[wide]" or "test_a.py::test_b[2]", may exist on another.

    That is so if it is defined under a condition, or if its variants or parameters are computed.
    """
    base, bracket, _ = name.partition("[")
    parts = base.split("::")[1:] or [base]
    found = [(node, hidden) for node, hidden in _definitions(tree, False) if node.name in parts]
    if not any(node.name == parts[-1] or not isinstance(node, ast.ClassDef) for node, _ in found):
        return False
    return any(hidden or (bool(bracket) and not _is_spelt_out(node)) for node, hidden in found)


def _definitions(parent: ast.AST, conditional: bool) -> Iterator[tuple[Definition, bool]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, _DEFINITIONS):
            yield node, conditional
        yield from _definitions(node, conditional or not isinstance(node, ast.ClassDef))


def _is_spelt_out(node: Definition) -> bool:
    marks = [
        mark for mark in node.decorator_list if isinstance(mark, ast.Call) and "parametrize" in ast.unparse(mark.func)
    ]
    lists = [
        *(value for mark in marks for value in mark.args),
        *(word.value for mark in marks for word in mark.keywords),
    ]
    if isinstance(node, ast.ClassDef):
        return all(map(_is_literal, lists + [word.value for word in node.keywords if word.arg == "variants"]))
    # Any other argument is a fixture, which may have parameters of its own.
    given = " ".join(ast.unparse(mark.args[0]) for mark in marks if mark.args)
    fixtures = {argument.arg for argument in node.args.args} - {"self", "check_golden", *re.findall(r"\w+", given)}
    return not fixtures and all(map(_is_literal, lists))


def _is_literal(node: ast.AST) -> bool:
    """Whether it is written out in full. Its items may be names, such as torch.float16."""
    computes = (ast.Starred, ast.IfExp, ast.Call, ast.comprehension, ast.BoolOp)
    is_listed = isinstance(node, ast.List | ast.Tuple | ast.Dict | ast.Constant)
    return is_listed and not any(
        isinstance(each, computes) or None in getattr(each, "keys", ()) for each in ast.walk(node)
    )
