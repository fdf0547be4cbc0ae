class SandboxError(Exception):
    """The sandbox could not do its job; the message gives the remedy. A snippet's own failure is a Result."""
