"""Fingerprints of code, so that editing a function retrains the runs that use it."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import sys
import textwrap
from collections.abc import Iterator
from types import CodeType
from typing import Any

from common.files import digest

CONSTANTS = (bool, int, float, str, tuple, list, dict)


@functools.cache
def fingerprint(definition: Any) -> str:
    """Of a function or class, with the helpers and constants of its own module that it names.

    Comments, docstrings, annotations and layout make no difference.
    """
    namespace = vars(sys.modules[definition.__module__])
    parts, seen, waiting = [], set(), [definition]
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        if isinstance(item, CONSTANTS):
            text = repr(item)
            parts.append("" if " at 0x" in text else text)  # addresses change from run to run
        elif isinstance(item, property):
            waiting.append(item.fget)
        elif getattr(item, "__module__", None) != definition.__module__:
            continue
        elif inspect.isclass(item):
            seen.add(id(item))
            members = vars(item).items()
            waiting += item.__bases__
            waiting += [value for name, value in members if callable(value) or name[:2] != "__"]
        elif inspect.isfunction(function := inspect.unwrap(item)):
            seen.add(id(item))
            parts.append(_text(function))
            waiting += [namespace[name] for name in _globals_read(function) if name in namespace]
            waiting += function.__defaults__ or ()
    return digest(parts)[:8]


def _globals_read(function: Any) -> Iterator[str]:
    for code in _nested(function.__code__):
        yield from (one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _text(function: Any) -> str:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda inside a longer statement
        return repr([_compiled(code) for code in _nested(function.__code__)])
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns, node.decorator_list = None, []
            node.body = node.body[1:] if ast.get_docstring(node) else node.body
    return ast.unparse(tree)


def _compiled(code: CodeType) -> tuple[Any, ...]:
    constants = [
        sorted(map(repr, value)) if isinstance(value, frozenset) else value  # a set's order varies
        for value in code.co_consts
        if not isinstance(value, CodeType)
    ]
    return code.co_code, code.co_names, constants
