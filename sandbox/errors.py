"""The errors that a sandbox raises. Each says whether the session survived, and whether a retry can help."""


class SandboxError(Exception):
    """The base of them all, which is never raised itself. A snippet's own failure is a Result."""


class CannotStart(SandboxError):
    """No sandbox could be started. No session was changed, and a retry helps after the message's remedy."""


class PackageError(CannotStart):
    """The packages cannot be fetched. No session was changed, and a retry helps if the index was down."""


class SessionNotFound(CannotStart):
    """No stored session has the name, and none was to be made. None was changed; a retry will not help."""


class BadShare(SandboxError):
    """A path cannot be copied in or mounted. A live session goes on, and a retry needs another path."""


class SandboxClosed(SandboxError):
    """The sandbox or its pool is closed. Only a stored session survives that, and a retry will not help."""


class SandboxBusy(SandboxError):
    """Another process, object or run has the stored session. It is unchanged, and a retry can work."""


class PoolExhausted(SandboxError):
    """No sandbox of the pool was free in time. No session was changed, and a retry can work."""


class SessionLost(SandboxError):
    """The sandbox died, and the session lost variables or files. A retry does not bring them back.

    Unless it is `closed`, the sandbox can still be used, and its next result says what is gone.
    """


class LimitExceeded(SandboxError):
    """A saved state or a set of files is over a limit. The session is unchanged, and a retry needs room."""


class CheckpointFailed(SandboxError):
    """A mark cannot be made, or is gone. The session goes on, and a retry can help only if room was short."""


class SaveFailed(SandboxError):
    """A save did not finish. The session is still live, any older save is whole, and a retry can work."""


class StoreFull(SaveFailed):
    """The store or its disk is full. The session is still live, and a retry works once there is room."""


class RestoreFailed(SandboxError):
    """A saved session cannot be brought back now. It is unchanged where it is kept, and a retry can work.

    The live sandbox that it was going into may have been emptied.
    """


class StateDamaged(SandboxError):
    """A saved state cannot be read, and a retry will not help. A live session is as it was.

    `older_state` names an earlier state of the same session that is whole, if the store has one.
    """

    older_state: str | None = None


class NewerFormat(SandboxError):
    """A newer Sandcell saved the session. It is unchanged, and a retry works after an upgrade."""


class StoreUnusable(SandboxError):
    """The folder cannot be used as a store. No session was changed, and a retry needs another folder."""


class AuditFailed(SandboxError):
    """The audit log cannot be written, so the call is held back. The session goes on; a retry can work."""


class UsageError(SandboxError):
    """The method cannot be used here or in this way. The session is unchanged, and a retry will not help."""


class JobNotStarted(SandboxError):
    """A job was refused, or had no room. The session goes on, and a retry can help only if room was short."""


class ServerError(SandboxError):
    """A server turned the request down. A retry will not help.

    The session is unchanged, unless the message says that a call was under way.
    """


class ServerUnavailable(ServerError):
    """A server is out of reach, full or stopping. It keeps the session, and a retry can work.

    A call that was under way may have run.
    """


_BY_NAME = {
    kind.__name__: kind
    for kind in list(globals().values())
    if isinstance(kind, type) and issubclass(kind, SandboxError) and kind is not SandboxError
}


def public_name(error: BaseException) -> str:
    """Returns the name of the closest class above that `error` belongs to, or "" if there is none."""
    return next((kind.__name__ for kind in type(error).__mro__ if kind in _BY_NAME.values()), "")


def class_named(name: str, default: type[SandboxError]) -> type[SandboxError]:
    """Returns the class for a `public_name` from another thread or machine, or `default` if it is unknown."""
    return _BY_NAME.get(name, default)
