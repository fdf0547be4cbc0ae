"""Why the server turns a request down. Nothing of the request has run."""

from ..errors import SandboxError


class Refusal(SandboxError):
    status = 400  # HTTP's
    reason = "bad_request"  # for programs, and for the metrics


class Unauthorized(Refusal):
    status, reason = 401, "token"


class Forbidden(Refusal):
    status, reason = 403, "forbidden"


class NoSuchSession(Refusal):
    """The same for one that never was, one that has ended, and another token's."""

    status, reason = 404, "no_such_session"

    def __init__(self) -> None:
        super().__init__("There is no such session.")


class TooSlow(Refusal):
    status, reason = 408, "too_slow"


class TooLarge(Refusal):
    status, reason = 413, "too_large"


class TooMany(Refusal):
    status, reason = 429, "too_many"


class NoOpenFiles(Refusal):
    status, reason = 503, "open_files"


class Stopping(Refusal):
    status, reason = 503, "stopping"

    def __init__(self) -> None:
        super().__init__("The server is stopping. Try again when it is back.")
