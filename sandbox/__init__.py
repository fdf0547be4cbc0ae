"""Runs Python and shell commands inside a boundary. Knows nothing of models."""

from .approval import Approval
from .box import Sandbox
from .errors import SandboxBusy, SandboxError, StateDamaged, StoreFull
from .limits import Limits
from .mark import Mark
from .options import SandboxOptions
from .policy import Policy, PolicyError
from .pool import Pool
from .result import Result, State, Status

__all__ = [
    "Approval",
    "Limits",
    "Mark",
    "Policy",
    "PolicyError",
    "Pool",
    "Result",
    "Sandbox",
    "SandboxBusy",
    "SandboxError",
    "SandboxOptions",
    "State",
    "StateDamaged",
    "Status",
    "StoreFull",
]
