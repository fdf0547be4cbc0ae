"""What is kept of a chat beside its sandbox's states, and `sandcell sessions`."""

import json
import uuid
from argparse import Namespace
from dataclasses import dataclass, field, is_dataclass
from datetime import datetime
from typing import Any, Literal

from pydantic import TypeAdapter

from sandbox import Store
from sandbox.state.conversation import StoredConversation
from sandbox.text import printable

from ..folders import state_folder
from .report import CommandError, note, print_json

_FORMAT = 1


@dataclass
class Boundary:
    """The backend and the rules of a step: arguments of `Sandbox`, and then those of its `Policy`."""

    backend: str
    image: str | None
    runtime: str | None
    url: str | None
    approve_all: bool
    allow: tuple[str, ...] | None
    also: tuple[str, ...]
    ask: tuple[str, ...]
    writes: bool


@dataclass
class ChatCell:
    """A question, an answer or a step, as `/export` writes it."""

    kind: Literal["question", "answer", "python", "terminal"]
    text: str
    output: str = ""
    outcome: Literal["ok", "failed", "stopped"] = "ok"  # stopped: refused or ended, so not to be run again
    boundary: Boundary | None = None  # a step's, unless an earlier release kept it
    approved: list[str] = field(default_factory=list)  # the commands within a step that got a yes


@dataclass
class SharedPath:
    """A file or folder that was copied in."""

    name: str  # in the workspace; empty for a folder whose contents are at the top
    source: str
    is_folder: bool
    digests: dict[str, str]  # of each file as the host last had it, by its path in the workspace
    # These two are by path as well, and empty if an earlier release kept the chat.
    executable: dict[str, int] = field(default_factory=dict)  # each file's executable bits
    links: dict[str, str] = field(default_factory=dict)  # each link's target


@dataclass
class UndoPoint:
    """The place that `/undo` goes back to: a state, and the length of each of the record's lists."""

    label: str  # of what came next
    state: str
    messages: int
    cells: int
    shares: int


@dataclass
class ChatRecord:
    """All that is stored of a chat beside its sandbox's states. The field names are the stored format."""

    name: str
    version: int = _FORMAT
    updated: str = ""
    sandbox_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    state: str = ""
    messages: list[dict[str, Any]] = field(default_factory=list)
    cells: list[ChatCell] = field(default_factory=list)
    shares: list[SharedPath] = field(default_factory=list)
    points: list[UndoPoint] = field(default_factory=list)
    mounts: list[str] = field(default_factory=list)
    packages: list[str] = field(default_factory=list)
    project: str | None = None  # its real path
    exclude: list[str] = field(default_factory=list)
    limits: dict[str, int | float] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        self.updated = datetime.now().astimezone().isoformat()
        return json.dumps(
            self, default=lambda value: vars(value) if is_dataclass(value) else str(value)
        ).encode()

    @classmethod
    def of(cls, stored: StoredConversation) -> "ChatRecord | None":
        if (data := stored.read_record()) is None:
            return None
        try:
            if (document := json.loads(data))["version"] == _FORMAT:
                return TypeAdapter(cls).validate_python(document)
        except (ValueError, LookupError, TypeError):
            pass
        raise CommandError(f"the chat in {stored.folder} is damaged, or from a newer Sandcell")


def chat_store(max_mb: float = 4096) -> Store:
    return Store(state_folder() / "chats", max_mb)


def newest_first(store: Store) -> list[ChatRecord]:
    records = []
    for stored in store.conversations():
        try:
            records.append(ChatRecord.of(stored))
        except CommandError as error:  # one must not hide the others
            note(str(error))
    return sorted(
        filter(None, records), key=lambda record: datetime.fromisoformat(record.updated), reverse=True
    )


def no_such_chat(name: str) -> CommandError:
    return CommandError(f"there is no chat named {name}; `sandcell sessions` lists them")


def sessions(arguments: Namespace) -> int:
    store = chat_store()
    if (arguments.action == "delete") != bool(arguments.names):
        raise CommandError("use `sandcell sessions`, or `sandcell sessions delete NAME...`")
    if unknown := [name for name in arguments.names if not store.conversation(name).folder.exists()]:
        raise no_such_chat(unknown[0])
    for name in arguments.names:
        store.delete(name)
        note(f"deleted {name}")
    if arguments.action == "list":
        _list(newest_first(store), arguments.json)
    return 0


def _list(records: list[ChatRecord], as_json: bool) -> None:
    rows: list[dict[str, Any]] = []
    for record in records:
        asked = [cell.text for cell in record.cells if cell.kind == "question"]
        rows.append(
            {
                "name": record.name,
                "updated": record.updated,
                "questions": len(asked),
                "first": "".join(asked[:1]),
            }
        )
    if as_json:
        return print_json({"sessions": rows})
    width = max((len(row["name"]) for row in rows), default=0)
    for row in rows:
        when = datetime.fromisoformat(row["updated"])
        first = " ".join(row["first"].split())[:40]
        print(
            printable(f"{row['name']:<{width}}  {when:%Y-%m-%d %H:%M}  {row['questions']:>3} asked  {first}")
        )
    if not rows:
        note("no chat has been kept yet")
