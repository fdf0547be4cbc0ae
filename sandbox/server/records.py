"""What the store keeps with a session's state, as the record of its conversation.

It is one JSON object with the fields of `SessionRecord`. A change to them needs a new VERSION, unless
it adds one that has a default.
"""

import json
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from ..errors import NewerFormat, StateDamaged
from ..limits import Limits
from ..state import unsaved
from ..state.conversation import StoredConversation
from ..state.store import Store
from .names import NAMED

VERSION = 2
SMALL = 64 << 10  # bytes; only replies that a client has yet to read make a record much larger
_VERSION_KEY = "server_session"
_NAMED_IN_STORE = "mcp-named"  # the stored format dates from when only MCP had names


class ClientSettings(BaseModel):
    """The settings that a client chose for its sandbox."""

    limits: Limits
    functions: dict[str, str] = {}  # each one's docstring
    time_zone: str | None = None
    hosts: list[str] = []  # of the server's list. A record that lacks this has no network
    python_environment: dict[str, Any] | None = None  # the fields of a project's `Environment`


class SessionRecord(BaseModel):
    """What a new server needs to take over a session. The fields' names are part of the stored format."""

    server_session: int = VERSION
    owner: str
    kind: str
    id: str
    last_used: float
    never_used: bool
    shape: ClientSettings | None
    front: dict[str, Any]
    written: list[str]
    outdated: bool = False  # it was written while the session was awake, so `front` may be behind
    created: float | None = None
    cpu_seconds: float = 0  # as last measured
    # Only in format 1. What a waking has lost is now in the store's own account of the session.
    missing: dict[str, str] = Field(default={}, exclude=True)
    lost: bool = Field(default=False, exclude=True)


def conversation_of(store: Store, owner: str, kind: str, id: str) -> StoredConversation:
    """Returns the part of the store that holds a session."""
    conversation = store.conversation(f"server\0{owner}\0{_stored_kind(kind)}\0{id}")
    conversation.charge_to(owner)
    return conversation


def write(conversation: StoredConversation, record: SessionRecord) -> None:
    """Replaces the record in the store. Raises SandboxError."""
    document = record.model_dump() | {"kind": _stored_kind(record.kind)}
    conversation.write_record(json.dumps(document).encode(), max_unreserved=SMALL)


def read(conversation: StoredConversation) -> SessionRecord | None:
    """Returns the record, or None for a conversation that is not a server's. Raises SandboxError."""
    try:
        document = json.loads(conversation.read_record() or b"")
    except ValueError:
        return None
    if not isinstance(document, dict) or _VERSION_KEY not in document:
        return None
    if document[_VERSION_KEY] not in (1, VERSION):
        raise NewerFormat(
            f"The store {conversation.store.place} holds sessions of a newer Sandcell. Upgrade."
        )
    if document.get("kind") == _NAMED_IN_STORE:
        document["kind"] = NAMED
    try:
        return SessionRecord.model_validate(document)
    except ValidationError:
        where = f"conversations/{conversation.folder.name} of the store {conversation.store.place}"
        raise StateDamaged(f"The session in {where} is damaged. Delete that folder.") from None


def migrate(conversation: StoredConversation, record: SessionRecord) -> None:
    """Moves what a record of format 1 says of losses to where format 2 keeps it. Raises SandboxError."""
    if record.server_session == VERSION:
        return
    is_lost = record.lost or not (record.never_used or conversation.head_if_readable())
    account = unsaved.Unsaved(loss="all" if is_lost else "none", missing=record.missing)
    if record.outdated:
        account.count = -1
    unsaved.write(conversation.folder, account)
    record.server_session = VERSION
    write(conversation, record)


def _stored_kind(kind: str) -> str:
    return _NAMED_IN_STORE if kind == NAMED else kind
