"""Tells which snippets need no new standby, because the old one can run them again to the same effect.

Those only compute on plain values: numbers, texts, and small lists, tuples and dicts of them. They call only
such values' methods, `math` and a few builtins, so they can reach nothing else, and give the same result each
time. A fork costs more than such a call.
"""

import _ast
import _signal  # type: ignore[import-not-found]
import _thread
import sys
from gc import callbacks, get_stats
from sys import getprofile, gettrace
from time import process_time
from types import BuiltinFunctionType, ModuleType
from typing import Any

from ...wire.messages import LONGEST_REPLAYED, MOST_REPLAYED
from .shelter import BUILTINS

_MOST_SECONDS = 0.02  # that a rollback may spend on running them again
_MOST_BYTES = 16384  # of a value, as it is checked in each call, and the standby holds on to it
_SCALARS = frozenset([int, float, complex, str, bytes, bool, type(None)])
_FUNCTION_NAMES = """
    abs all any bin bool chr dict divmod float format hex int len list max min oct ord pow print range repr
    round sorted str sum tuple
"""
_FUNCTIONS = {name: BUILTINS[name] for name in _FUNCTION_NAMES.split()}
# Not `format`, which follows attributes, nor those that give views, which combine into sets.
_METHOD_NAMES = """
    append clear copy count endswith extend find get index insert join lower lstrip pop remove replace reverse
    rsplit rstrip setdefault sort split splitlines startswith strip title update upper zfill
"""
_METHODS = frozenset(_METHOD_NAMES.split())
# No set, as the order of one may depend on addresses; no generator or lambda, as their repr does.
_NODE_NAMES = """
    Module Expr Assign AugAssign For While If Pass Break Continue Assert BoolOp BinOp UnaryOp IfExp Compare
    Call keyword Dict List Tuple ListComp DictComp comprehension JoinedStr FormattedValue Subscript Slice
"""
_NO_CODE = ("ctx", "op", "ops", "arg", "conversion", "is_async", "type_comment", "type_ignores")
_CHILDREN = {
    kind: [field for field in kind._fields if field not in _NO_CODE]
    for kind in (getattr(_ast, name) for name in _NODE_NAMES.split())
}
_SIGNALS = [number for number in _signal.valid_signals() if number != _signal.SIGINT]
_STDOUT, _UNBOUND = sys.stdout, object()


class Journal:
    """Counts the snippets since the last fork. The supervisor keeps their text."""

    def __init__(self, variables: dict[str, Any], builtins: dict[str, Any]) -> None:
        self._variables, self._builtins = variables, builtins
        self.start(nothing_is_open=True)

    def start(self, nothing_is_open: bool) -> None:
        """Just before a fork."""
        self._room = MOST_REPLAYED if nothing_is_open and _is_undisturbed() else 0
        self._seconds, self._collected = _MOST_SECONDS, _collected()
        self._admitted_at: float | None = None

    def consider(self, source: str, tree: _ast.Module) -> None:
        """Just before a snippet runs."""
        self._admitted_at = None
        if self._room and len(source) <= LONGEST_REPLAYED and self._only_computes(tree):
            self._admitted_at = process_time()

    def note_value(self) -> None:
        """Just before the snippet's value replaces `_`."""
        if not _is_plain(self._builtins.get("_")):
            self._admitted_at = None

    def takes_it(self) -> bool:
        """After a snippet that ended well."""
        if self._admitted_at is None:
            return False
        self._room, self._seconds = self._room - 1, self._seconds - (process_time() - self._admitted_at)
        return self._seconds > 0 and self._collected == _collected()  # a finalizer may have run

    def _only_computes(self, tree: _ast.Module) -> bool:
        pending: list[Any] = [tree]
        while pending:
            if (kind := type(node := pending.pop())) is list:
                pending += node
            elif kind is _ast.Name:
                value = self._variables.get(node.id, self._builtins.get(node.id))
                if value is not _FUNCTIONS.get(node.id, _UNBOUND) and not _is_plain(value):
                    return False
            elif kind is _ast.Call and type(node.func) is _ast.Attribute:
                if not (self._is_math(node.func) or node.func.attr in _METHODS):
                    return False
                pending += node.args, node.keywords, None if self._is_math(node.func) else node.func.value
            elif kind is _ast.Attribute and self._is_math(node):
                continue
            elif kind in _CHILDREN:
                pending += [getattr(node, field) for field in _CHILDREN[kind]]
            elif kind is not _ast.Constant and node is not None:
                return False
        return True

    def _is_math(self, node: _ast.Attribute) -> bool:
        module = self._variables.get(node.value.id) if type(node.value) is _ast.Name else None
        if type(module) is not ModuleType or type(node.ctx) is not _ast.Load:
            return False
        found = vars(module).get(node.attr)
        is_own = type(found) is BuiltinFunctionType and found.__self__ is module
        return vars(module).get("__name__") == "math" and (is_own or type(found) is float)


def _is_plain(value: Any) -> bool:
    pending, room = [value], _MOST_BYTES
    while pending and room > 0:
        if type(kind := type(each := pending.pop())) is not type:  # even its hash could run code
            return False
        if kind is dict:
            pending += [*each, *each.values()] if len(each) < room else ()
        elif kind in (list, tuple):
            pending += each if len(each) < room else ()
        elif kind not in _SCALARS:
            return False
        room -= each.__sizeof__() + 16
    return room > 0


def _collected() -> list[int]:
    return [generation["collected"] for generation in get_stats()]


def _is_undisturbed() -> bool:
    """Whether no other code of the session's can run beside a snippet, or between two."""
    return not (
        _thread._count()
        or gettrace()
        or getprofile()
        or callbacks
        or getattr(sys, "stdout", None) is not _STDOUT
        or "write" in vars(_STDOUT)
        or any(map(callable, map(_signal.getsignal, _SIGNALS)))
    )
