"""`/export`: a chat's steps as a notebook or a script that runs them again, in a sandbox like the chat's.

A step is only ever text in what is written. Nothing but a sandbox can refuse all that the chat's did.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sandbox import SandboxOptions
from sandbox.text import printable

from ..sessions.tools import source_of
from .changes import write_new
from .record import Boundary, ChatCell, ChatRecord
from .report import CommandError

_HEADER = (
    "The steps of a Sandcell chat. They run in a sandbox under the chat's rules, so this needs Sandcell.",
    "They get copies of the shared files, cannot change a mount, and reach only the hosts listed below.",
    "The files that they write are saved in a new temporary folder.",
)
_IMPORTS = "from sandbox import Limits, Policy\nfrom sandbox.agent.cli.replay import Replay"
_MAGICS = {"python": "%%sandbox", "terminal": "%%sandbox_terminal"}


def export(record: ChatRecord, path: Path, boundary: Boundary, options: SandboxOptions | None = None) -> None:
    """Writes the chat to a new file. `boundary` is the present one, for steps that did not note their own.

    `options` are the sandbox's, for its hosts and the names of its secrets.
    """
    if path.suffix not in (".ipynb", ".py"):
        raise CommandError("name a notebook (.ipynb), a script (.py) or a patch (.patch)")
    parts = list(_parts(record, boundary, options or {}))
    text = json.dumps(_notebook(parts), indent=1) if path.suffix == ".ipynb" else "\n\n".join(_script(parts))
    write_new(path, f"{text}\n".encode())


def _parts(record: ChatRecord, present: Boundary, options: SandboxOptions) -> Iterator[ChatCell | str]:
    """Yields the chat's cells, and between them the lines that set the sandbox up as it was."""
    steps = [cell for cell in record.cells if _runs(cell)]
    boundary = (steps[0].boundary if steps else None) or present
    limits = ", ".join(f"{name}={value!r}" for name, value in record.limits.items() if name.isidentifier())
    fixed = [f"mounts={record.mounts!r}", f"packages={record.packages!r}", f"limits=Limits({limits})"]
    fixed += [f"project={record.project!r}"] if record.project else []
    fixed += [f"exclude={record.exclude!r}"] if record.exclude else []
    imports = _IMPORTS
    if hosts := options.get("network"):
        fixed.append(f"network={list(hosts)!r}")
    if secrets := options.get("secrets"):
        imports = "import os\n\n" + _IMPORTS.replace("Policy", "Policy, Secret")
        items = (f"{name!r}: Secret(os.environ[{name!r}], {each.hosts!r})" for name, each in secrets.items())
        fixed.append(f"secrets={{{', '.join(items)}}}")
    arguments = "".join(f"    {each},\n" for each in [*_arguments(boundary), *fixed])
    yield f"{imports}\n\nchat = Replay(\n{arguments})"
    additions = _additions(record)
    for index, cell in enumerate(record.cells):
        yield from (f"chat.add({sources!r})" for sources in additions.get(index, []))
        if _runs(cell) and (cell.boundary or present) != boundary:
            boundary = cell.boundary or present
            yield f"chat.move({', '.join(_arguments(boundary))})"
        yield cell


def _arguments(boundary: Boundary) -> list[str]:
    policy = ", ".join(f"{name}={getattr(boundary, name)!r}" for name in ("allow", "also", "ask", "writes"))
    names = ["url"] if boundary.url else ["backend", "image", "runtime"]
    place = [f"{name}={getattr(boundary, name)!r}" for name in names]
    return [*place, f"policy=Policy({policy})", f"approve_all={boundary.approve_all!r}"]


def _additions(record: ChatRecord) -> dict[int, list[dict[str, str]]]:
    """Maps a cell's index to what is copied in before it. Paths that links may join go together."""
    additions: dict[int, list[dict[str, str]]] = {}
    for number, share in enumerate(record.shares):
        index = max((point.cells for point in record.points if point.shares <= number), default=0)
        groups = additions.setdefault(index, [])
        if not groups or not share.name or groups[-1].keys() & {share.name, ""}:  # names may clash
            groups.append({})
        groups[-1][share.name] = share.source
    return additions


def _runs(cell: ChatCell) -> bool:
    return cell.kind in _MAGICS and cell.outcome != "stopped"


def _call(step: ChatCell) -> str:
    approved = f", approved={step.approved!r}" if step.approved else ""
    return f"chat.{step.kind}({_literal(source_of(step.text))}{approved})"


def _literal(source: str) -> str:
    """Writes the text as a Python string, over several lines where that is exact."""
    if "\n" in source and _is_plain(source) and not source.endswith(("\\", '"', "'")):
        for quotes in '"""', "'''":
            if quotes not in source:
                return f"r{quotes}{source}{quotes}"
    return repr(source)


def _is_plain(source: str) -> bool:
    return printable(source) == source


def _prose(cell: ChatCell) -> str:
    if cell.kind in _MAGICS:
        return printable(f"Refused or stopped, and not run here:\n{cell.text}")
    return printable(f"{cell.kind.capitalize()}: {cell.text}")


def _script(parts: list[ChatCell | str]) -> Iterator[str]:
    yield "\n".join(f"# {line}" for line in _HEADER)
    for part in parts:
        if isinstance(part, str):
            yield part
        elif _runs(part):
            yield _call(part)
        else:
            yield "\n".join(f"# {line}" for line in _prose(part).split("\n"))
    yield "chat.close()"


def _notebook(parts: list[ChatCell | str]) -> dict[str, Any]:
    set_up, *rest = parts
    cells = [_text_cell(" ".join(_HEADER)), _code_cell(f"{set_up}\nchat.register_magics(get_ipython())")]
    for part in rest:
        if isinstance(part, str):
            cells.append(_code_cell(part))
        elif _runs(part):
            source = source_of(part.text)
            fits_a_magic = source.strip() and _is_plain(source) and not part.approved
            code = f"{_MAGICS[part.kind]}\n{source}" if fits_a_magic else _call(part)
            cells.append(_code_cell(code, part.output))
        elif part.kind in _MAGICS:
            cells.append({"cell_type": "raw", "source": _prose(part), "metadata": {}})
        else:
            cells.append(_text_cell(_prose(part)))
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    numbered = [{**cell, "id": f"cell-{number}"} for number, cell in enumerate(cells)]
    return {"nbformat": 4, "nbformat_minor": 5, "metadata": {"kernelspec": kernel}, "cells": numbered}


def _text_cell(source: str) -> dict[str, Any]:
    # No HTML, and no picture that would be fetched on opening.
    return {"cell_type": "markdown", "source": re.sub(r"[<\[\\$]", r"\\\g<0>", source), "metadata": {}}


def _code_cell(source: str, output: str = "") -> dict[str, Any]:
    outputs = [{"output_type": "stream", "name": "stdout", "text": output}] if output else []
    return {
        "cell_type": "code",
        "source": source,
        "metadata": {},
        "outputs": outputs,
        "execution_count": None,
    }
