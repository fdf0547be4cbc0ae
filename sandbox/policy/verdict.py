"""What a policy says of one command."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """`allowed`: run it. `needs_approval`: run it only after a person's yes. Neither: refused.

    Run `script` with bash, never the original: it holds the checked words and the guards.
    """

    allowed: bool
    needs_approval: bool = False
    reason: str = ""
    script: str = ""
