from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Approval:
    """Something that waits for a person's yes."""

    tool: str  # "python", "terminal", or a host function's name
    input: str
    reason: str


# Answers True, False, or an edited input, which is checked again.
Approver = Callable[[Approval], bool | str]
