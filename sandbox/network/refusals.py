"""The error for a connection or a request that is not let through."""

import errno


class NetworkDenied(OSError):
    """A refusal by the rules. Its text ends a sentence of the observation, and holds no secret."""

    def __init__(self, reason: str, number: int = errno.EACCES) -> None:
        super().__init__(number, reason)


def in_words(error: OSError) -> str:
    """Gives the cause of a failure, without its number."""
    return str(getattr(error, "verify_message", None) or error.strerror or error).rstrip(".")
