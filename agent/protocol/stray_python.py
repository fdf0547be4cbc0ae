"""Recognises Python in what a model has sent to the terminal."""

import ast
import re
import textwrap
import warnings
from collections.abc import Callable, Container
from typing import NamedTuple

from sandbox import Policy

from .plain_shell import PlainCommand, plain_commands

_PYTHON = re.compile(r"(?:(?:/usr(?:/local)?)?/bin/)?python(?:3(?:\.\d+)?)?")
_NO_EFFECT = ("-u", "-B", "-q")  # in a snippet
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
_ONLY_IN_PYTHON = (
    ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.For, ast.While,
    ast.If, ast.With, ast.Try, ast.comprehension,
)  # fmt: skip


class PythonCommand(NamedTuple):
    """A command line that does nothing but run Python. It has either `code` or a `path` to read."""

    folders: list[str]  # of each `cd` before it
    argv: list[str]
    code: str = ""
    path: str = ""

    @property
    def is_script(self) -> bool:
        return self.argv[0] not in ("", "-", "-c")


def bare_python(text: str, policy: Policy, variables: Callable[[], Container[str]]) -> str | None:
    """Returns the text's code, if it is Python and no command that the policy lets run.

    `variables` gives the session's, which alone tell `df.shape` from `run.sh`.
    """
    verdict = policy.check(text)
    if verdict.trust == "all":  # bash is given anything, so only what it could not run is taken from it
        if plain_commands(text) or Policy().check(text).allowed:
            return None
        return _dedented(text) if _is_python(_dedented(text)) else None
    if verdict.allowed or verdict.needs_approval:
        return None
    code = _dedented(re.sub(r"\A\s*python3?(?:[ \t]*\r?\n|[ \t]+)", "", text))
    first = code.lstrip().partition("\n")[0]  # which is enough, as a later line may have a mistake
    if _is_python(code) or (_is_python(first) and not re.fullmatch(r"\w+ *\(\)\s*", first)):
        return code
    if not (tree := _parsed(text.strip())) or not tree.body or text.split()[0] in policy.programs():
        return None
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if not names:
        return text.strip() if any(isinstance(node, ast.BinOp) for node in ast.walk(tree)) else None
    known = variables()
    return text.strip() if all(name in known for name in names) else None


def python_command(text: str, policy: Policy) -> PythonCommand | None:
    """Reads `python ...`, with any `cd` or pipe of code before it, unless the policy lets that Python run."""
    *before, last = plain_commands(text) or [PlainCommand("", [""], None, None)]
    if not _PYTHON.fullmatch(last.words[0]):
        return None
    verdict = policy.check_argv(last.words)
    if verdict.allowed or verdict.needs_approval:
        return None
    code = last.input_text
    path = last.input_file
    if last.joint == "|":
        source = before.pop()
        if code is not None or path or source.joint == "|" or not policy.check_argv(source.words).allowed:
            return None
        code, path = _piped(source)
        if not (code or path):
            return None
    if not all(len(each.words) == 2 and each.words[0] == "cd" and each.joint != "|" for each in before):
        return None
    folders = [each.words[1] for each in before]
    argv = last.words[1:]
    while argv and argv[0] in _NO_EFFECT:
        del argv[0]
    if argv[:1] in ([], ["-"]):
        is_given = path or (code or "").strip()
        return PythonCommand(folders, argv or [""], _dedented(code or ""), path or "") if is_given else None
    if code is not None or path:  # that is the program's input, which a snippet does not have
        return None
    if argv[0] == "-c" and argv[1:] and argv[1].strip():
        return PythonCommand(folders, ["-c", *argv[2:]], _dedented(argv[1]))
    return None if argv[0].startswith("-") else PythonCommand(folders, argv, path=argv[0])


def _piped(source: PlainCommand) -> tuple[str | None, str | None]:
    """Returns the text that the command prints, or else the file."""
    match source.words:
        case ["cat"]:
            return source.input_text, source.input_file
        case ["cat", path] if not path.startswith("-"):
            return None, path
        case ["echo", "-e", text] | ["printf", text] if source.words[0] == "echo" or "%" not in text:
            if set(re.findall(r"\\(.?)", text, re.DOTALL)) <= _ESCAPES.keys():
                return re.sub(r"\\(.)", lambda found: _ESCAPES[found[1]], text), None
        case ["echo", first, *rest] if not first.startswith("-"):
            return " ".join([first, *rest]), None
    return None, None


def _dedented(code: str) -> str:
    return textwrap.dedent(code) if re.match(r"(?:[ \t]*\n)*[ \t]+\S", code) else code


def _parsed(code: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _is_python(code: str) -> bool:
    """Says whether the code parses and has something that no shell command has. `rm -rf /x` only parses."""
    if not (tree := _parsed(code)):
        return False
    found = False
    for node in ast.walk(tree):
        match node:
            case ast.Expr(ast.Set()) | ast.Call(ast.Name("time")):  # a shell function's body, `time (make)`
                return False
            case ast.Call() | ast.Subscript(slice=ast.Constant(str())):
                found = True
            case ast.Assign([*_, target], value):  # a shell has no spaces around its `=`
                found |= value.col_offset - (target.end_col_offset or 0) > 2
            case _:
                found |= isinstance(node, _ONLY_IN_PYTHON)
    return found
