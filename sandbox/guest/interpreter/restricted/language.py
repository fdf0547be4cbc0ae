"""The restricted backend's RestrictedPython policy: all of ordinary Python, less the ways out.

The stock policy rewrites assignments, calls and printing, and some rewrites change results. This one
leaves a statement as it is or refuses it.
"""

import ast
from typing import Any

from RestrictedPython.transformer import INSPECT_ATTRIBUTES, RestrictingNodeTransformer

from ..questions import SandboxRefusal

_OURS = "__globals__ __builtins__ __subclasses__ __code__ __closure__ __self__ __loader__ __spec__ __import__"
_INTERNALS = (INSPECT_ATTRIBUTES | frozenset(_OURS.split())) - {"tb_next"}
# RestrictedPython refuses any kind of node that it has no rule for. These need none, or no rewriting.
_UNCHANGED = """
    Module Call Subscript Assign AugAssign AnnAssign For comprehension With ClassDef FunctionDef
    Nonlocal AsyncFunctionDef Await AsyncFor AsyncWith Match match_case MatchValue MatchSingleton
    MatchSequence MatchMapping MatchStar MatchAs MatchOr TypeAlias TypeVar ParamSpec TypeVarTuple
"""


class NotAllowed(SandboxRefusal):
    """The snippet uses something that the restricted backend refuses."""


def attribute_refusal(name: str) -> str | None:
    if name in _INTERNALS:
        return (
            f"the attribute {name} opens the interpreter's internals. Use the object's public attributes "
            "(for an error's lines, the traceback module), or the bubblewrap or docker backend"
        )
    return None


class LanguagePolicy(RestrictingNodeTransformer):
    def check_name(self, node: Any, name: str | None, allow_magic_methods: bool = False) -> None:
        """Allows any name, as builtins are guarded where they are used."""

    def check_import_names(self, node: ast.Import | ast.ImportFrom) -> ast.AST:
        if getattr(node, "is_lazy", False):
            self.error(node, "a lazy import is not allowed. Write a plain import")
        for alias in node.names:
            for part in alias.name.split("."):
                self._check_attribute(node, part)
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return node

    def visit_TryStar(self, node: ast.AST) -> None:
        self.error(
            node, "except* is not allowed. Write `except ExceptionGroup as group` and use group.exceptions"
        )

    def visit_MatchClass(self, node: ast.MatchClass) -> ast.AST:
        for name in node.kwd_attrs:
            self._check_attribute(node, name)
        return self.node_contents_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self._check_attribute(node, node.attr)
        return self.node_contents_visit(node)

    def _check_attribute(self, node: ast.AST, name: str) -> None:
        if refusal := attribute_refusal(name):
            self.error(node, refusal)


for _kind in _UNCHANGED.split():
    setattr(LanguagePolicy, f"visit_{_kind}", LanguagePolicy.node_contents_visit)
