"""`/export`: a chat's steps as a notebook or a script that runs again, outside the sandbox."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sandbox.text import printable

from ..sessions.tools import source_of
from .record import Cell, Record
from .report import CommandError

_WARNING = "A model wrote this code, and here it runs with no sandbox. Read it first."
_SET_UP = """\
# The steps run in a new folder, on copies, so that they cannot change the files that were shared.
def _set_up(shared, mounted):
    import os, shutil, tempfile

    os.chdir(tempfile.mkdtemp(prefix="sandcell-"))
    for name, source in shared:
        if os.path.isdir(source):
            shutil.copytree(source, name or ".", symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy(source, name)
    for source in mounted:  # these are not copies
        os.symlink(source, os.path.basename(source))
    print("Working in", os.getcwd(), file=__import__("sys").stderr)


_set_up({shared!r}, {mounted!r})"""
_TERMINAL = """\
def _terminal(command, _place=[__import__("os").getcwd()]):
    import subprocess, tempfile

    with tempfile.NamedTemporaryFile("r") as end:  # `cd` lasts between commands
        script = f"trap 'pwd > {end.name}' EXIT\\n{command}"
        ran = subprocess.run(["bash", "-c", script], cwd=_place[0], capture_output=True, input=b"")
        _place[0] = end.read().removesuffix("\\n") or _place[0]
    print((ran.stdout + ran.stderr).decode(errors="replace"), end="")"""
_STEP = """\
def _step(code):
    \"\"\"For a step that awaits, or that failed after doing a part of its work.\"\"\"
    import ast, asyncio, traceback

    try:
        if waiting := eval(compile(code, "<step>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), globals()):
            asyncio.run(waiting)
    except (Exception, SystemExit):
        traceback.print_exc()"""


def export(record: Record, path: Path) -> None:
    """Overwrites nothing."""
    if path.suffix not in (".ipynb", ".py"):
        raise CommandError("name a notebook (.ipynb) or a script (.py)")
    text = (
        json.dumps(_notebook(record), indent=1) if path.suffix == ".ipynb" else "\n\n".join(_script(record))
    )
    with open(path, "x", encoding="utf-8") as file:
        file.write(f"{text}\n")


def _preamble(record: Record) -> list[str]:
    shared = [(share.name, share.source) for share in record.shares]
    parts = [f"# It needs: {printable(' '.join(record.packages))}"] * bool(record.packages)
    parts.append(_SET_UP.format(shared=shared, mounted=record.mounts))
    return parts + [_TERMINAL] * any(cell.kind == "terminal" for cell in record.cells)


def _code(cell: Cell) -> str | None:
    """None for what must not run: it did not in the sandbox, where `!rm` and `%%bash` are no Python."""
    if cell.kind in ("question", "answer") or cell.outcome == "stopped":
        return None
    source = source_of(cell.text)
    if cell.kind == "terminal":
        return f"_terminal({source!r})"
    return source if _compiles(source, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT) else None


def _compiles(source: str, flags: int = 0) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "<step>", "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def _prose(cell: Cell) -> str:
    title = {"question": "Question", "answer": "Answer"}.get(
        cell.kind, "Refused or stopped, and not run here"
    )
    return printable(
        f"{title}: {cell.text}" if cell.kind in ("question", "answer") else f"{title}:\n{cell.text}"
    )


def _notebook(record: Record) -> dict[str, Any]:
    def text(source: str) -> dict[str, Any]:
        # No HTML, and no picture that would be fetched on opening.
        return {"cell_type": "markdown", "source": re.sub(r"[<\[\\$]", r"\\\g<0>", source), "metadata": {}}

    def code(source: str, output: str = "", failed: bool = False) -> dict[str, Any]:
        outputs = [{"output_type": "stream", "name": "stdout", "text": output}] * bool(output)
        metadata = {"tags": ["raises-exception"]} if failed else {}
        return {
            "cell_type": "code",
            "source": source,
            "metadata": metadata,
            "outputs": outputs,
            "execution_count": None,
        }

    cells = [text(_WARNING), code("\n\n\n".join(_preamble(record)))]
    for cell in record.cells:
        if (source := _code(cell)) is not None:
            cells.append(code(source, cell.output, cell.outcome == "failed"))
        elif cell.kind in ("question", "answer"):
            cells.append(text(_prose(cell)))
        else:
            cells.append({"cell_type": "raw", "source": _prose(cell), "metadata": {}})
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    numbered = [{**cell, "id": f"cell-{number}"} for number, cell in enumerate(cells)]
    return {"nbformat": 4, "nbformat_minor": 5, "metadata": {"kernelspec": kernel}, "cells": numbered}


def _script(record: Record) -> Iterator[str]:
    yield from (f"# {_WARNING}", *_preamble(record), _STEP)
    for cell in record.cells:
        if (source := _code(cell)) is None:
            yield "\n".join(f"# {line}" for line in _prose(cell).split("\n"))
        elif cell.kind == "python" and (cell.outcome == "failed" or not _compiles(f"pass\n{source}")):
            yield f"_step({source!r})"
        else:
            yield _with_last_value_printed(source) if cell.kind == "python" else source


def _with_last_value_printed(source: str) -> str:
    with warnings.catch_warnings(action="ignore"):
        last = next(reversed(ast.parse(source).body), None)
    if not isinstance(last, ast.Expr) or last.col_offset or ast.unparse(last).startswith("print("):
        return source
    before = re.split(r"\r\n|\r|\n", source)[: last.lineno - 1]
    return "\n".join(
        [*before, f"if (_value := ({ast.unparse(last)})) is not None:", "    print(repr(_value))"]
    )
