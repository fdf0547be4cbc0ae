"""Runs Python and shell commands inside a boundary. Knows nothing of models."""

from typing import TYPE_CHECKING

from .approval import Approval
from .box import Sandbox
from .errors import (
    AuditFailed,
    BadShare,
    CannotStart,
    CheckpointFailed,
    JobNotStarted,
    LimitExceeded,
    NewerFormat,
    PackageError,
    PoolExhausted,
    RestoreFailed,
    SandboxBusy,
    SandboxClosed,
    SandboxError,
    SaveFailed,
    ServerError,
    ServerUnavailable,
    SessionLost,
    SessionNotFound,
    StateDamaged,
    StoreFull,
    StoreUnusable,
    UsageError,
)
from .host.functions import StopSnippet
from .job import Job
from .judging.cases import Case
from .judging.verdicts import CaseStatus, CaseVerdict, ProgramVerdict
from .limits import Limits
from .mark import Mark
from .options import SandboxOptions
from .policy import Policy, PolicyError
from .pool import Pool
from .result import Completed, FileStat, Result, State, Status

if TYPE_CHECKING:
    from .network.secrets import Secret
    from .port import Port
    from .state.store import Store

__all__ = [
    "Approval",
    "AuditFailed",
    "BadShare",
    "CannotStart",
    "Case",
    "CaseStatus",
    "CaseVerdict",
    "CheckpointFailed",
    "Completed",
    "FileStat",
    "Job",
    "JobNotStarted",
    "LimitExceeded",
    "Limits",
    "Mark",
    "NewerFormat",
    "PackageError",
    "Policy",
    "PolicyError",
    "Pool",
    "PoolExhausted",
    "Port",
    "ProgramVerdict",
    "RestoreFailed",
    "Result",
    "Sandbox",
    "SandboxBusy",
    "SandboxClosed",
    "SandboxError",
    "SandboxOptions",
    "SaveFailed",
    "Secret",
    "ServerError",
    "ServerUnavailable",
    "SessionLost",
    "SessionNotFound",
    "State",
    "StateDamaged",
    "Status",
    "StopSnippet",
    "Store",
    "StoreFull",
    "StoreUnusable",
    "UsageError",
]


def __getattr__(name: str) -> object:
    """Imports the store, secrets and ports only when they are used, as they are slow to load."""
    if name == "Port":
        from .port import Port

        return Port
    if name == "Secret":
        from .network.secrets import Secret

        return Secret
    if name != "Store":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .state.store import Store

    return Store
