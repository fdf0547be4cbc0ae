"""Completion, help and "is this cell finished?". The work is done in the sandbox, whose word is checked."""

import re
from collections.abc import Callable

from ...box import Sandbox
from ...text import printable
from .messages import JsonObject

_LONGEST_NAME = 200
_MAX_MATCHES = 1000
_NAME_AT_THE_END = re.compile(r"[\w.]*\Z")


def complete(box: Sandbox, request: JsonObject) -> JsonObject:
    code, cursor = _code_and_cursor(request)
    *path, start = _name_before(code, cursor).split(".")
    found = box.call_in_session(_look_up, path, start)
    names = found[:_MAX_MATCHES] if isinstance(found, list) else []
    matches = [name for name in names if isinstance(name, str) and name[:_LONGEST_NAME].isidentifier()]
    return {
        "matches": [name[:_LONGEST_NAME] for name in matches],
        "cursor_start": cursor - len(start),
        "cursor_end": cursor,
        "metadata": {},
    }


def inspect(box: Sandbox, request: JsonObject) -> JsonObject:
    code, cursor = _code_and_cursor(request)
    rest = re.match(r"\w*", code[cursor : cursor + _LONGEST_NAME])
    names = [_callee(code, cursor), _name_before(code, cursor + (rest.end() if rest else 0))]
    for name in filter(None, names):
        if isinstance(text := box.call_in_session(_look_up, name.split("."), None), str):
            shown = printable(text[: box.limits.output_chars])
            return {"found": True, "data": {"text/plain": shown}, "metadata": {}}
    return {"found": False, "data": {}, "metadata": {}}


def is_complete(box: Sandbox, request: JsonObject) -> JsonObject:
    code, _ = _code_and_cursor(request)
    status = box.call_in_session(_completeness, code)
    if status != "incomplete":
        return {"status": status if status in ("complete", "invalid") else "unknown"}
    last = code.rpartition("\n")[2]
    indent = len(last) - len(last.lstrip())
    if last.rstrip().endswith(":"):
        indent += 4
    return {"status": status, "indent": " " * indent}


ANSWERS: dict[str, Callable[[Sandbox, JsonObject], JsonObject]] = {
    "complete_request": complete,
    "inspect_request": inspect,
    "is_complete_request": is_complete,
}


def python_version() -> str:
    """Returns Python's version. It runs in the sandbox."""
    import sys

    return sys.version.split()[0]


def _code_and_cursor(request: JsonObject) -> tuple[str, int]:
    code = request.get("code")
    cursor = request.get("cursor_pos")
    if not isinstance(code, str) or not isinstance(cursor, int | None):
        raise ValueError("code must be text, and cursor_pos a whole number.")
    return code, len(code) if cursor is None else min(max(cursor, 0), len(code))


def _name_before(code: str, end: int) -> str:
    name = _NAME_AT_THE_END.search(code, max(end - _LONGEST_NAME, 0), end)
    return name[0] if name else ""


def _callee(code: str, cursor: int) -> str:
    """Returns the name before the bracket that the cursor is in."""
    depth = 0
    for index in range(cursor - 1, max(cursor - 2000, -1), -1):
        if code[index] == ")":
            depth += 1
        elif code[index] == "(":
            depth -= 1
        if depth < 0:
            return _name_before(code, index)
    return ""


def _look_up(path: list[str], start: str | None) -> list[str] | str | None:
    """Returns the names under `path` that begin with `start`, or else help on it. It runs in the session."""
    import builtins
    import inspect
    import keyword
    import sys
    import types

    names = {**vars(builtins), **vars(sys.modules["__main__"])}
    try:
        value = names[path[0]] if path else None
        for name in path[1:]:
            found = inspect.getattr_static(value, name)  # a property is the user's code: Tab must not run it
            binds = isinstance(found, types.FunctionType | classmethod | staticmethod)
            value = getattr(value, name) if binds else found
    except (KeyError, AttributeError):
        return None
    if start is not None:
        known = dir(value) if path else [*names, *keyword.kwlist]
        return sorted({n for n in known if n.startswith(start) and (start or n[:1] != "_")})[:1000]
    try:
        title = f"{path[-1]}{inspect.signature(value)}"  # type: ignore[arg-type]
    except (TypeError, ValueError):
        title = f"{path[-1]}: {type(value).__name__}"
    return f"{title}\n\n{inspect.getdoc(value) or ''}".rstrip()


def _completeness(code: str) -> str:
    """Says whether code is complete; a block ends with an empty line. It runs in the session."""
    import ast
    import codeop
    import warnings

    compiler = codeop.CommandCompiler()
    compiler.compiler.flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        with warnings.catch_warnings(action="ignore"):
            if compiler(code, symbol="exec") is None:
                return "incomplete"
            statements = ast.parse(code).body
    except (SyntaxError, ValueError, OverflowError):
        return "invalid"
    last = code.rpartition("\n")[2]
    in_a_block = statements and hasattr(statements[-1], "body") and last[:1].isspace() and last.strip()
    return "incomplete" if in_a_block else "complete"
