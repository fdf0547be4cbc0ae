"""The structured content of the tools' results. Each tool's output schema is made from its model here.

Some clients show a model only this, and none of the text blocks. So `notes` has all that those blocks add.
"""

from collections.abc import Iterable
from typing import Any, Literal

from mcp import types
from pydantic import BaseModel, Field

from ...result import Result

_MAX_PATH_CHARS = 10_000  # for all of one call's files together


class CallReport(BaseModel):
    status: Literal["ok", "error", "denied", "timeout", "out_of_memory", "crashed"]
    state: Literal["kept", "rolled_back", "lost"] = Field(description="What became of the variables.")
    stdout: str
    stderr: str
    value: str | None = Field(description="The repr of a last bare expression.")
    error: str | None = Field(description="A traceback, a refusal, or why the call was stopped.")
    exit_code: int | None
    files: list[str] = Field(description="Those made or changed.")
    duration: float = Field(description="In seconds.")
    notes: list[str]


class WrittenFile(BaseModel):
    path: str
    size: int
    notes: list[str]


class ListedFile(BaseModel):
    path: str
    size: int


class FileListing(BaseModel):
    files: list[ListedFile]
    left_out: int = Field(description="How many more files there are.")
    notes: list[str]


def report_of(result: Result, more_notes: Iterable[str]) -> dict[str, Any]:
    """Returns the fields of a CallReport."""
    notes = [*result.notes, *more_notes]
    files: list[str] = []
    room = _MAX_PATH_CHARS
    for path in result.files:
        if (room := room - len(path)) < 0:
            notes.append(f"`files` leaves out {len(result.files) - len(files):,} more.")
            break
        files.append(encodable(path))
    return {
        "status": result.status.value,
        "state": result.state.value,
        "stdout": encodable(result.stdout),
        "stderr": encodable(result.stderr),
        "value": result.value and encodable(result.value),
        "error": result.error and encodable(result.error),
        "exit_code": result.exit_code,
        "files": files,
        "duration": round(result.duration, 4),
        "notes": list(map(encodable, notes)),
    }


def notes_in(blocks: Iterable[types.ContentBlock]) -> list[str]:
    return [block.text for block in blocks if isinstance(block, types.TextContent)]


def encodable(text: str) -> str:
    """Escapes lone surrogates, which the SDK cannot send."""
    return text.encode(errors="backslashreplace").decode()
