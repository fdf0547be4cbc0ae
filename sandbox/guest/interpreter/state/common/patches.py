"""Finds what the session's code has changed in libraries, such as `json.dumps = mine`, from the code's text.

Nothing else tells a snippet's change from those that a library makes to itself.
"""

import _ast
from collections.abc import Iterator
from typing import Any

Target = tuple[str, str]  # the dotted name of an object, and the name of its attribute
_CHANGING = frozenset(["append", "extend", "insert", "update", "add", "remove", "pop", "clear", "setdefault"])
# What these register cannot be read back.
_HOOKS = {
    "addaudithook": "an audit hook",
    "register_at_fork": "a function registered with os.register_at_fork",
    "register_error": "an error handler registered with codecs",
    "codecs.register": "a codec",
    "mimetypes.add_type": "a type added to mimetypes",
    "resource.setrlimit": "a limit set with resource.setrlimit",
}


class Patches:
    """The attributes, containers and hooks of libraries that the snippets' text changes."""

    def __init__(self) -> None:
        self.assigned: set[Target] = set()  # or deleted
        self.mutated: set[Target] = set()  # the attribute is a container, and its items were changed
        self.hooks: set[str] = set()  # each a noun phrase
        self._imported: dict[str, str] = {}  # what each name was imported as, since it may be local or gone

    def read(self, text: str) -> None:
        try:
            tree = compile(text.removeprefix("\ufeff"), "", "exec", _ast.PyCF_ONLY_AST)
        except (SyntaxError, ValueError, RecursionError, MemoryError):  # then it never ran
            return
        nodes = list(_walk(tree))
        for node in nodes:
            if type(node) is _ast.Import:
                self._imported.update((each.asname, each.name) for each in node.names if each.asname)
            elif type(node) is _ast.ImportFrom:
                self._imported.update(
                    (each.asname or each.name, f"{node.module}.{each.name}") for each in node.names
                )
        for node in nodes:
            if type(node) is _ast.Call:
                self._read_call(node)
            elif type(node) in (_ast.Attribute, _ast.Subscript) and type(node.ctx) is not _ast.Load:
                is_item = type(node) is _ast.Subscript
                self._add(
                    self.mutated if is_item else self.assigned, _dotted(node.value if is_item else node)
                )

    def _read_call(self, call: _ast.Call) -> None:
        called = _dotted(call.func)
        owner, _, name = called.rpartition(".")
        texts = [each.value if type(each) is _ast.Constant else None for each in call.args[:2]] + [None, None]
        if name in _CHANGING:
            self._add(self.mutated, owner)
        elif (name in ("setattr", "delattr") or called.endswith("patch.object")) and type(texts[1]) is str:
            self._add(self.assigned, f"{_dotted(call.args[0])}.{texts[1]}")
        elif name == "patch" and type(texts[0]) is str:
            self._add(self.assigned, texts[0])
        elif hook := _HOOKS.get(called) or _HOOKS.get(name):
            self.hooks.add(hook)

    def _add(self, targets: set[Target], dotted: str) -> None:
        first, dot, rest = dotted.partition(".")
        for each in {dotted, self._imported.get(first, first) + dot + rest}:
            owner, _, name = each.rpartition(".")
            if owner and not owner.startswith("."):
                targets.add((owner, name))


def _dotted(node: Any) -> str:
    """Returns a dotted name as text. For any other expression, the text starts with a dot or is empty."""
    if type(node) is _ast.Attribute:
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if type(node) is _ast.Name else ""


def _walk(tree: _ast.AST) -> Iterator[Any]:
    """Yields every node, like `ast.walk`, whose module is slow to load."""
    pending: list[Any] = [tree]
    while pending:
        if type(node := pending.pop()) is list:
            pending += node
        elif isinstance(node, _ast.AST):
            yield node
            pending += vars(node).values()
