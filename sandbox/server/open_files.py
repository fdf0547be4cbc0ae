"""Shares out the open files that the process may have, so that a refusal comes before they run out."""

import dataclasses
import resource

from ..errors import CannotStart
from .factory import WARM_SANDBOXES
from .quotas import Quotas

_MAX_WANTED = 1 << 16
# A local sandbox has its channel and its process. A container has its streams, and more while it starts.
_FOR_A_LOCAL_SANDBOX = 2
_FOR_A_CONTAINER = 4
_FOR_ITS_SAVE = 1  # the block that it is writing
_FOR_ITS_AUDIT = 2  # during a call
_FOR_THE_PROCESS = 32


def raise_limit() -> int:
    """Takes as many open files as the hard limit allows, and gives their number."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(hard, _MAX_WANTED))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def fit_quotas(quotas: Quotas, limit: int, backend: str, is_audited: bool, dialled: int = 0) -> Quotas:
    """Returns quotas on sessions and connections that fit in `limit` together. Each session has a connection.

    `dialled` is how many connections the sandboxes may have to listed hosts.

    Raises:
        SandboxError: not even one session fits.
    """
    for_a_sandbox = _FOR_A_CONTAINER if backend == "docker" else _FOR_A_LOCAL_SANDBOX
    for_a_session = for_a_sandbox + _FOR_ITS_SAVE + (_FOR_ITS_AUDIT if is_audited else 0)
    for_starts_and_saves = limit // 12
    more_connections = limit // 10
    left = limit - _FOR_THE_PROCESS - for_starts_and_saves - WARM_SANDBOXES * for_a_sandbox
    left -= dialled * (1 + (_FOR_ITS_AUDIT if is_audited else 0))
    sessions = min(quotas.sessions, (left - more_connections) // (for_a_session + 1))
    if sessions < 1:
        raise CannotStart(f"A limit of {limit} open files leaves no room for a session. Raise ulimit -n.")
    return dataclasses.replace(
        quotas,
        sessions=sessions,
        connections=left - sessions * for_a_session,
        open_files=limit,
        is_short_of_files=sessions < quotas.sessions,
    )
