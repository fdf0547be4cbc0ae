"""Gives each failure its status and its code. docs/http.md lists the codes, which must not change."""

import logging

from ...errors import (
    CannotStart,
    CheckpointFailed,
    JobNotStarted,
    LimitExceeded,
    RestoreFailed,
    SandboxClosed,
    SandboxError,
    SaveFailed,
    SessionLost,
    StoreFull,
)
from ..refusals import NoSuchSession, RequestRefused
from .models import Error, Reply

_FAILURES: tuple[tuple[type[SandboxError], int, str], ...] = (
    (CheckpointFailed, 409, "checkpoint_failed"),
    (JobNotStarted, 409, "job_not_started"),
    (LimitExceeded, 409, "limit_exceeded"),
    (SessionLost, 409, "session_lost"),
    (StoreFull, 507, "store_full"),
    (SaveFailed, 503, "save_failed"),
    (CannotStart, 503, "cannot_start"),
    (RestoreFailed, 503, "cannot_start"),
    (SandboxError, 500, "sandbox"),
)
_log = logging.getLogger("uvicorn.error")  # on which repeats are held back


class NoSuchRoute(RequestRefused):
    status = 404
    reason = "no_such_route"

    def __init__(self) -> None:
        super().__init__("There is no such route. See /openapi.json.")


class NoSuchFile(RequestRefused):
    status = 404
    reason = "no_such_file"


class NoSuchCheckpoint(RequestRefused):
    status = 404
    reason = "no_such_checkpoint"


class NoSuchJob(RequestRefused):
    status = 404
    reason = "no_such_job"


class WrongMethod(RequestRefused):
    status = 405
    reason = "wrong_method"


class BadFile(RequestRefused):
    status = 409
    reason = "bad_file"


class NameTaken(RequestRefused):
    status = 409
    reason = "name_taken"


class InputClosed(RequestRefused):
    status = 409
    reason = "input_closed"


class AlreadyRan(RequestRefused):
    status = 409
    reason = "already_ran"


class NoRoom(RequestRefused):
    status = 413
    reason = "no_room"


class KeyReused(RequestRefused):
    status = 422
    reason = "key_reused"

    def __init__(self) -> None:
        super().__init__("This Idempotency-Key came with another request before. Give each its own.")


def reply_to(error: Exception) -> Reply:
    if isinstance(error, SandboxClosed):  # it was deleted meanwhile
        error = NoSuchSession()
    if isinstance(error, RequestRefused):
        return Reply.of(Error(reason=error.reason, message=str(error)), error.status)
    for kind, status, reason in _FAILURES:
        if isinstance(error, kind):
            return Reply.of(Error(reason=reason, message=str(error)), status)
    _log.warning("A request failed: %r", error)
    cause = error.strerror if isinstance(error, OSError) else None  # the server's paths are not for clients
    return Reply.of(Error(reason="sandbox", message=f"The server failed: {cause or 'see its log'}."), 500)
