"""The restricted backend's RestrictedPython policy: all of ordinary Python, less the ways out.

The stock policy rewrites assignments, calls and printing, and some rewrites change results. This one
leaves a statement as it is or refuses it. Only reads of a few attribute names are wrapped.
"""

import ast
from typing import Any

from RestrictedPython.transformer import INSPECT_ATTRIBUTES, RestrictingNodeTransformer

from .desk import Refusal

GUARD = "<getattr>"  # not an identifier, so no variable or argument can shadow it
_INTERNALS = INSPECT_ATTRIBUTES | frozenset(
    """__globals__ __builtins__ __subclasses__ __code__ __closure__ __self__ __loader__ __spec__
    __import__""".split()  # noqa: SIM905
)
# With no lock, these are the only special attributes that may be named.
_HARMLESS = frozenset(
    """__init__ __name__ __qualname__ __doc__ __class__ __cause__ __context__ __repr__ __str__ __eq__ __lt__
    __hash__ __len__ __iter__ __next__ __contains__ __getitem__ __setitem__ __enter__ __exit__
    __post_init__""".split()  # noqa: SIM905
)
FORMATTERS = ("format", "format_map")
# RestrictedPython refuses any kind of node that it has no rule for. These need none, or no rewriting.
_UNCHANGED = """
    Module Name Call Subscript Assign AugAssign AnnAssign For comprehension With ClassDef FunctionDef
    Nonlocal AsyncFunctionDef Await AsyncFor AsyncWith Match match_case MatchValue MatchSingleton
    MatchSequence MatchMapping MatchStar MatchAs MatchOr TypeAlias TypeVar ParamSpec TypeVarTuple
"""


class NotAllowed(Refusal):
    """The snippet uses something that the restricted backend refuses."""


def attribute_refusal(name: str, strict: bool) -> str | None:
    special = name.startswith("__") and name.endswith("__")
    if name in _INTERNALS - {"tb_next"} or (strict and special and name not in _HARMLESS):
        return (
            f"the attribute {name} opens the interpreter's internals. Use the object's public attributes "
            "(for an error's lines, the traceback module), or the bubblewrap or docker backend"
        )
    return None


class Policy(RestrictingNodeTransformer):
    strict = False

    def check_name(self, node: Any, name: str | None, allow_magic_methods: bool = False) -> None:
        """Any name will do: the one guard cannot be named, and builtins are guarded where they are used."""

    def check_import_names(self, node: ast.Import | ast.ImportFrom) -> ast.AST:
        if getattr(node, "is_lazy", False):
            self.error(node, "a lazy import is not allowed. Write a plain import")
        for alias in node.names:
            for part in alias.name.split("."):
                self._check_attribute(node, part)
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if self.strict and node.id in ("__builtins__", "__import__", "__loader__"):
            self.error(node, f"{node.id} is not allowed. Use an import statement, or the builtin's own name")
        return node

    def visit_TryStar(self, node: ast.AST) -> None:
        self.error(
            node, "except* is not allowed. Write `except ExceptionGroup as group` and use group.exceptions"
        )

    def visit_MatchClass(self, node: ast.MatchClass) -> ast.AST:
        for name in node.kwd_attrs:
            self._check_attribute(node, name)
        # A pattern reads attributes with no guard, and a class can choose their names at run time.
        if self.strict and (node.patterns or any(map(self._needs_guard, node.kwd_attrs))):
            self.error(
                node, "this class pattern is not allowed. Name public attributes: case Point(x=a, y=b)"
            )
        return self.node_contents_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self._check_attribute(node, node.attr)
        node = self.node_contents_visit(node)
        if not (isinstance(node.ctx, ast.Load) and self._needs_guard(node.attr)):
            return node
        call = ast.Call(ast.Name(GUARD, ast.Load()), [node.value, ast.Constant(node.attr)], [])
        return ast.fix_missing_locations(ast.copy_location(call, node))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        target = node.target
        if self.strict and isinstance(target, ast.Attribute) and self._needs_guard(target.attr):
            # `x.a += y` hands x.a to y's own method unguarded. The guard sees the object first.
            self._check_attribute(node, target.attr)
            owner = [self.visit(target.value), ast.Constant(target.attr), ast.Constant(True)]
            target.value = ast.copy_location(ast.Call(ast.Name(GUARD, ast.Load()), owner, []), target)
            node.value = self.visit(node.value)
            return ast.fix_missing_locations(node)
        return self.node_contents_visit(node)

    def _check_attribute(self, node: ast.AST, name: str) -> None:
        if refusal := attribute_refusal(name, self.strict):
            self.error(node, refusal)

    def _needs_guard(self, name: str) -> bool:
        # A name with two leading underscores is mangled by the compiler, to one of the class's own.
        private = name.startswith("_") and not name.startswith("__")
        return self.strict and (private or name in (*FORMATTERS, "obj"))


class StrictPolicy(Policy):
    strict = True


for _kind in _UNCHANGED.split():
    if f"visit_{_kind}" not in vars(Policy):
        setattr(Policy, f"visit_{_kind}", Policy.node_contents_visit)
