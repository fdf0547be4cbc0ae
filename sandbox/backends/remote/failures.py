"""Carries the class of an error from a server to its client.

Its name is the payload of Unserved or Rejected.
"""

from ...errors import (
    SandboxBusy,
    SandboxError,
    ServerError,
    ServerUnavailable,
    StateDamaged,
    class_named,
    public_name,
)
from ...wire import messages as wire


def unserved(request_id: int, error: SandboxError) -> wire.Unserved:
    """Builds the reply to a request that failed before it began."""
    if isinstance(error, StateDamaged | SandboxBusy):  # a client would take these for news of its own store
        error = ServerUnavailable(str(error))
    return wire.Unserved(id=request_id, reason=str(error), payload=payload_for(error))


def payload_for(error: Exception) -> bytes:
    return public_name(error).encode()


def class_in(message: wire.Message) -> type[SandboxError]:
    """Returns the class of error that a server's message names."""
    return class_named(message.payload.decode(errors="replace"), ServerError)
