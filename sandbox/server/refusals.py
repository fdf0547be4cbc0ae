"""The errors with which the server turns a request down."""

from ..errors import ServerError, ServerUnavailable


class RequestRefused(ServerError):
    """The server turned a request down, and no part of it has run."""

    status = 400  # HTTP's
    reason = "bad_request"  # for programs, and for the metrics


class Unauthorized(RequestRefused):
    status = 401
    reason = "token"


class TokenRevoked(Unauthorized):
    def __init__(self) -> None:
        super().__init__("The token has been revoked.")


class AccessForbidden(RequestRefused):
    status = 403
    reason = "forbidden"


class NoSuchSession(RequestRefused):
    """The session never existed, has ended, or is another token's. The client is not told which."""

    status = 404
    reason = "no_such_session"

    def __init__(self) -> None:
        super().__init__("There is no such session.")


class TooSlow(RequestRefused, ServerUnavailable):
    status = 408
    reason = "too_slow"


class RequestTooLarge(RequestRefused):
    status = 413
    reason = "too_large"


class TooMany(RequestRefused, ServerUnavailable):
    status = 429
    reason = "too_many"


class NoOpenFiles(RequestRefused, ServerUnavailable):
    status = 503
    reason = "open_files"


class ServerStopping(RequestRefused, ServerUnavailable):
    status = 503
    reason = "stopping"

    def __init__(self) -> None:
        super().__init__("The server is stopping. Try again when it is back.")
