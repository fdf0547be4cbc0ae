"""What a policy says of one command."""

from dataclasses import dataclass
from typing import Literal

JOBS = "`job start COMMAND` leaves a command running; `jobs` lists those."


@dataclass(frozen=True)
class Verdict:
    """The policy's answer.

    `allowed`: run it. `needs_approval`: run it only after a person's yes. Neither: refused.

    Run `script` with bash, never the original: it holds the checked words and the guards.
    """

    allowed: bool
    needs_approval: bool = False
    reason: str = ""
    script: str = ""
    checks_later: bool = False  # some words are only known as it runs; it then asks, and may be refused
    approval_waits: bool = False  # for those words, so that the person sees them
    # "rules": each program is held to one. "programs": some may do all that they can. "all": so may bash.
    trust: Literal["rules", "programs", "all"] = "rules"
