class SandboxError(Exception):
    """The sandbox could not do its job; the message gives the remedy. A snippet's own failure is a Result."""


class NotServed(SandboxError):
    """A server turned the request down, or cannot be reached. The session is as it was."""


class SandboxBusy(SandboxError):
    """Another process or object has the stored session open. Nothing has changed, and a retry can work."""


class StateDamaged(SandboxError):
    """A saved state cannot be read, and a retry will not help. A live session is as it was.

    `older_state` names an earlier state of the same session that is whole, if the store has one.
    """

    older_state: str | None = None


class StoreFull(SandboxError):
    """The store or its disk is full. The session is still live, and a retry works once there is room."""


class PackageError(SandboxError):
    """The packages cannot be fetched, and another backend would do no better."""
