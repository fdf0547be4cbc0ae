"""Reads which of the user's modules a snippet imports, and which those import in turn."""

import ast
from collections.abc import Collection, Iterator, Mapping
from importlib.util import resolve_name
from types import ModuleType
from typing import Any

_IMPORTERS = ("import_module", "__import__", "reload")


def reload_order(
    source: str, variables: dict[str, Any], paths: Mapping[str, str], changed: Collection[str]
) -> list[str]:
    """Returns the changed modules that the snippet leads to and those on the way, each after its imports.

    `paths` has the file of each of the user's modules that is loaded.
    """
    order: list[str] = []
    imports: dict[str, list[str]] = {}
    pending = [(name, False) for name in _imported_by(source, "", variables, paths)]
    while pending:
        name, is_visited = pending.pop()
        if is_visited:
            if name in changed or any(each in order for each in imports[name]):
                order.append(name)
        elif name not in imports:
            package = name if paths[name].endswith("/__init__.py") else name.rpartition(".")[0]
            imports[name] = _imported_by(_text_of(paths[name]), package, {}, paths)
            pending += [(name, True), *((each, False) for each in imports[name])]
    return order


def _text_of(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _imported_by(
    source: str | bytes, package: str, variables: dict[str, Any], loaded: Collection[str]
) -> list[str]:
    try:
        nodes = ast.walk(ast.parse(source))
        names = {name for node in nodes for name in _names_in(node, package, variables, loaded)}
    except (SyntaxError, ValueError, ImportError, RecursionError):
        return []
    for name in list(names):  # a package is imported before its modules, unless one of them is importing
        while (name := name.rpartition(".")[0]) and not f"{package}.".startswith(f"{name}."):
            names.add(name)
    return sorted(names.intersection(loaded), reverse=True)


def _names_in(
    node: ast.AST, package: str, variables: dict[str, Any], loaded: Collection[str]
) -> Iterator[str]:
    match node:
        case ast.Import(names=aliases):
            for alias in aliases:  # a package's loaded modules are its attributes
                yield from (name for name in loaded if f"{name}.".startswith(f"{alias.name}."))
        case ast.ImportFrom(module=module, names=aliases, level=level):
            yield (base := resolve_name("." * level + (module or ""), package))
            yield from (f"{base}.{alias.name}" for alias in aliases)
        case ast.Call(func=ast.Name(id=function) | ast.Attribute(attr=function), args=[first, *_]):
            value = variables.get(first.id) if isinstance(first, ast.Name) else getattr(first, "value", None)
            if function in _IMPORTERS and type(value) in (str, ModuleType):
                yield str(getattr(value, "__name__", value))
