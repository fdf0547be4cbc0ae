"""Whether one input may run: the policy's verdict, and a person's if need be."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..approval import Approval, Approver
from ..limits import MOST_INPUT_CHARS, Limits
from ..policy import Policy
from .audit import AuditLog
from .functions import HostFunction


class Decision(NamedTuple):
    verdict: Literal["allowed", "approved", "edited", "refused", "declined"]
    text: str
    to_run: str = ""
    refusal: str = ""


@dataclass(frozen=True)
class Rules:
    """What holds for every call of one sandbox."""

    backend: str
    limits: Limits
    policy: Policy
    audit: AuditLog
    functions: dict[str, HostFunction]
    approve_all: bool

    def decide(
        self, tool: str, text: str, approve: Approver | None, argv: Sequence[str] | None = None
    ) -> Decision:
        """`tool` is "python", "terminal", or "name()" for a host function."""
        to_run, refusal, question = self._check(tool, text, argv)
        if refusal:
            return Decision("refused", text[:MOST_INPUT_CHARS], refusal=refusal)
        if not question and not self.approve_all:
            return Decision("allowed", text, to_run)
        answer = approve(Approval(tool, text, question or "Every call needs approval.")) if approve else False
        if answer is True or answer == text:
            return Decision("approved", text, to_run)
        if not isinstance(answer, str) or not answer.strip():
            nobody = "It needs a person's approval, and nobody can be asked."
            who = "The user declined it." if approve else nobody
            return Decision("declined", text, refusal=f"{question} {who}".strip())
        to_run, refusal, _ = self._check(tool, answer, None)  # the person wrote it, so it needs no second yes
        return Decision("refused" if refusal else "edited", answer, to_run, refusal)

    def _check(self, tool: str, text: str, argv: Sequence[str] | None) -> tuple[str, str, str]:
        """What to run, why it is refused, and why a person must be asked."""
        if len(text) > MOST_INPUT_CHARS:
            return "", f"The input is longer than {MOST_INPUT_CHARS:,} characters. Put data in a file.", ""
        if tool != "terminal":
            listed = tool.endswith("()") and tool[:-2] in self.policy.ask
            return text, "", f"The policy asks before {tool} is called." if listed else ""
        verdict = self.policy.check(text) if argv is None else self.policy.check_argv(argv)
        if verdict.allowed or verdict.needs_approval:
            return verdict.script, "", "" if verdict.allowed else verdict.reason
        return "", verdict.reason, ""
