"""Sends `survey` into a sandbox. The host parses no stranger's file, and trusts nothing that comes back."""

import contextlib
import functools
from importlib import resources
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from sandbox import Sandbox
from sandbox.descriptions.names import MAX_NAMES, top_first
from sandbox.text import printable

_PREVIEW_CHARS = 1800  # no further file is examined once this much is said
_LINE_CHARS = 2500
_FILE_CHARS = 10_000


class SurveyedFile(NamedTuple):
    path: str
    size: int
    stamp: str = ""  # changes when the file does
    lines: list[str] | None = None  # None if it was not examined


class SurveyedFolder(NamedTuple):
    total: int
    files: list[SurveyedFile]  # the first of them


class TableCells(NamedTuple):
    cells: dict[str, list[str]]  # as they are written, by the name that pandas gives the column
    numeric: list[str]  # the columns that load as numbers


def folder(box: Sandbox, has_pandas: bool, earlier: SurveyedFolder | None = None) -> SurveyedFolder:
    """Surveys the workspace. Files that have not changed since `earlier` are not read again."""
    known = {f.path: [f.stamp, f.lines] for f in (earlier.files if earlier else ()) if f.lines is not None}
    with contextlib.suppress(OSError, ValidationError):
        total, files = _ask(
            box, SurveyedFolder, "folder", "survey", MAX_NAMES, _PREVIEW_CHARS, has_pandas, known
        )
        return SurveyedFolder(
            total, [file._replace(lines=_bounded(file.lines)) for file in files[:MAX_NAMES]]
        )
    sizes = box.list_files()  # a file stopped the survey, or the sandbox has no room for it
    return SurveyedFolder(
        len(sizes), [SurveyedFile(path, sizes[path]) for path in top_first(sizes)[:MAX_NAMES]]
    )


def table(box: Sandbox, path: str) -> TableCells:
    """Returns a small CSV file as its `Load it with` line reads it, without its dates.

    Empty if it cannot be read.
    """
    try:
        return TableCells(*_ask(box, TableCells, "delimited", "cells_of", path))
    except (OSError, ValidationError):
        return TableCells({}, [])


def _bounded(lines: list[str] | None) -> list[str] | None:
    if lines is None:
        return None
    kept = list[str]()
    room = _FILE_CHARS
    for line in lines:
        if (room := room - min(len(line), _LINE_CHARS) - 10) < 0:
            return [*kept, "The rest was left out."]
        # Half a call would be worse than none.
        is_cut = len(line) > _LINE_CHARS
        shown = "Too wide to describe here." if is_cut and line.startswith("Load") else line[:_LINE_CHARS]
        kept.append(printable(shown).replace("\n", "\\n"))
    return kept


def _ask(box: Sandbox, shape: type, module: str, function: str, *arguments: object) -> Any:
    return _checker(shape).validate_python(box.call_isolated(_run, _sources(), module, function, arguments))


@functools.cache
def _checker(shape: type) -> TypeAdapter[Any]:
    return TypeAdapter(shape)


@functools.cache
def _sources() -> dict[str, str]:
    files = resources.files(f"{__package__}.survey").iterdir()
    return {file.name[:-3]: file.read_text("utf-8") for file in files if file.name.endswith(".py")}


def _run(sources: dict[str, str], module: str, function: str, arguments: list[object]) -> object:
    """Imports the survey from its sources and calls a function of it. It runs in the sandbox."""
    import importlib
    import sys
    from importlib.machinery import ModuleSpec

    class SourceImporter:
        def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
            is_ours = name.partition(".")[0] == "sandcell_survey"
            return ModuleSpec(name, self, is_package="." not in name) if is_ours else None  # type: ignore[arg-type]

        def create_module(self, spec: ModuleSpec) -> None:
            return None

        def exec_module(self, module: Any) -> None:
            exec(sources[module.__name__.partition(".")[2] or "__init__"], vars(module))

    sys.meta_path.insert(0, SourceImporter())
    return getattr(importlib.import_module(f"sandcell_survey.{module}"), function)(*arguments)
