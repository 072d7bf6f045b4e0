"""A user's function as text that is alike under every version of Python, where its source can be found."""

import ast
import functools
import linecache
import types
import warnings
from collections.abc import Iterator
from typing import Any

# None of these can change what a function's body computes. The values of defaults are compared apart.
_IGNORED = ("annotation", "returns", "type_comment", "type_params", "kind", "ctx")
_Definition = ast.FunctionDef | ast.Lambda


def code_text(code: types.CodeType) -> Any:
    """The syntax tree. Without a source that compiles to this very code, the bytecode."""
    compiled = _bytecode(code)
    for twin, definitions in _functions("".join(linecache.getlines(code.co_filename))):
        if twin.co_name == code.co_name and _bytecode(twin) == compiled:
            found = [node for node in definitions if _defines(node, twin)]
            if found:
                return _plain([found[-1].args, found[-1].body])  # Of nested lambdas, the innermost.
    return compiled


def names_used(code: types.CodeType) -> set[str]:
    return {name for each in _nested(code) for name in each.co_names}


@functools.lru_cache(maxsize=16)
def _functions(source: str) -> list[tuple[types.CodeType, list[_Definition]]]:
    try:
        with warnings.catch_warnings(action="ignore"):  # They were given when the file was imported.
            tree = ast.parse(source)
            module = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return []
    definitions = [node for node in ast.walk(tree) if isinstance(node, _Definition)]
    return [(code, definitions) for code in _nested(module)]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _bytecode(code: types.CodeType) -> list[Any]:
    constants = [_bytecode(each) if isinstance(each, types.CodeType) else each for each in code.co_consts]
    return [code.co_code, constants, code.co_names, code.co_varnames]


def _defines(node: _Definition, code: types.CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if (code.co_name, code.co_firstlineno) != ("<lambda>", node.lineno):
        return False
    # Several lambdas may share a line.
    starts = [(line, start) for line, _, start, end in code.co_positions() if end]
    span = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return bool(starts) and all(span[0] <= start < span[1] for start in starts)


def _plain(node: Any) -> Any:
    """Empty fields are left out, because a new version of Python may add some. So are docstrings."""
    if isinstance(node, list):
        kept = (each for each in node if not isinstance(each, ast.Expr) or not _is_constant(each.value))
        return list(map(_plain, kept))
    if _is_constant(node):
        return repr(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _plain(value) for name, value in ast.iter_fields(node) if name not in _IGNORED}
    return [type(node).__name__, sorted(pair for pair in fields.items() if pair[1] not in (None, []))]


def _is_constant(node: Any) -> bool:
    return isinstance(node, ast.Constant)
