"""Why a connection or a request was not let through."""

import errno


class NetworkDenied(OSError):
    """The rules forbid it. The text is a sentence's end, for the observation, and holds no secret."""

    def __init__(self, reason: str, number: int = errno.EACCES) -> None:
        super().__init__(number, reason)


def in_words(error: OSError) -> str:
    """Gives the cause of a failure, without its number."""
    return str(getattr(error, "verify_message", None) or error.strerror or error).rstrip(".")
