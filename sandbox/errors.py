class SandboxError(Exception):
    """The sandbox could not do its job; the message gives the remedy. A snippet's own failure is a Result."""


class NotServed(SandboxError):
    """A server turned the request down, or cannot be reached. The session is as it was."""
