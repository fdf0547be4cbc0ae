"""What the store keeps with a sleeping session's state, as the record of its conversation.

It is one JSON object with the fields of `SessionRecord`. A change to them needs a new VERSION.
"""

import json
from typing import Any

from pydantic import BaseModel, ValidationError

from sandbox import Limits, SandboxError

from ..sessions.store import StoredConversation

VERSION = 1
SMALL = 64 << 10  # bytes; only replies that a client has yet to read make a record much larger
_VERSION_KEY = "server_session"


class Shape(BaseModel):
    """What a client chose of its sandbox."""

    limits: Limits
    functions: dict[str, str] = {}  # each one's docstring


class SessionRecord(BaseModel):
    server_session: int = VERSION
    owner: str
    kind: str
    id: str
    last_used: float
    never_used: bool
    shape: Shape | None
    front: dict[str, Any]
    written: list[str]
    missing: dict[str, str]  # variables that an earlier waking lost, of which nobody has been told
    lost: bool  # likewise, everything
    outdated: bool = False  # the session has woken since, so the state is not its latest


def write(conversation: StoredConversation, record: SessionRecord) -> None:
    """Raises OSError, or SandboxError if the store is full."""
    conversation.write_record(json.dumps(record.model_dump()).encode(), most_unreserved=SMALL)


def read(conversation: StoredConversation) -> SessionRecord | None:
    """None for a conversation that is not a server's. Raises SandboxError."""
    try:
        document = json.loads(conversation.read_record() or b"")
    except ValueError:
        return None
    if not isinstance(document, dict) or _VERSION_KEY not in document:
        return None
    if document[_VERSION_KEY] != VERSION:
        raise SandboxError(f"{conversation.store.folder} holds sessions of a newer Sandcell. Upgrade.")
    try:
        return SessionRecord.model_validate(document)
    except ValidationError:
        raise SandboxError(f"The session in {conversation.folder} is damaged. Delete that folder.") from None
