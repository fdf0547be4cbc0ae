"""Has the guest run one of the product's own functions. What comes back is JSON, and deserves no trust."""

import errno
import inspect
import json
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from ..limits import Limits
from ..text import printable
from ..wire.messages import HelperEnded, RunHelper
from . import mutations
from .connection import Connection
from .observation import describe_stop

_LEAST_SECONDS = 60


class HelperStopped(OSError):
    """A limit or an interrupt ended the helper, so it has not cleaned up after itself."""


def run_helper(
    guest: Connection,
    limits: Limits,
    function: Callable[..., object],
    arguments: Sequence[object],
    in_session: bool,
    change: mutations.Mutation = mutations.HELPER,
) -> Any:
    """Runs a function in the guest, and returns its result.

    Raises OSError with the cause, or SandboxError.
    """
    request = RunHelper(
        source=textwrap.dedent(inspect.getsource(function)),
        name=function.__name__,
        arguments=json.dumps(arguments),
        in_session=in_session,
        timeout=max(limits.timeout, _LEAST_SECONDS),
    )
    with guest.change(change):
        ended = guest.ask_retrying(request, HelperEnded)
    if ended.stop:
        reason = describe_stop(ended.stop, limits, request.timeout)
        # The supervisor may see a full disk before the kernel does, and a caller must get one error for both.
        raise HelperStopped(errno.ENOSPC, reason) if ended.stop.cause == "disk" else HelperStopped(reason)
    if (finished := ended.finished) and finished.error:
        reason = printable(finished.error.head[:500])
        raise OSError(reason) if finished.errno is None else OSError(finished.errno, reason)
    try:
        return json.loads(ended.payload)
    except (ValueError, RecursionError):
        raise OSError("The sandbox gave no result.") from None


def name_variables() -> dict[str, str]:
    """Runs in the session."""
    import sys

    names = list(vars(sys.modules["__main__"]).items())
    return {name: type(value).__name__ for name, value in names if name.isidentifier() and name[:2] != "__"}
