"""Whether one input may run: the policy's verdict, and a person's if need be."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..approval import Approval, Approver
from ..limits import MAX_COMMAND_CHARS, MAX_INPUT_CHARS, Limits
from ..policy import Policy, Verdict
from . import job_commands
from .audit import AuditLog
from .functions import HostFunction


class Decision(NamedTuple):
    verdict: Literal["allowed", "approved", "edited", "refused", "declined"]
    text: str
    to_run: str = ""
    refusal: str = ""
    checks_later: bool = False  # this and the next are the Verdict's
    trust: Literal["rules", "programs", "all"] = "rules"


@dataclass(frozen=True)
class Rules:
    """What holds for every call of one sandbox."""

    backend: str
    limits: Limits
    policy: Policy
    audit: AuditLog
    functions: dict[str, HostFunction]
    approve_all: bool
    is_remote: bool = False  # a server takes the input as it was written, and judges it again

    def decide(
        self,
        tool: str,
        text: str,
        approve: Approver | None,
        argv: Sequence[str] | None = None,
        expanded: bool = False,
        knows_jobs: bool = False,
    ) -> Decision:
        """Judges an input, and asks a person if the policy says so.

        `tool` is "python", "terminal", or "name()" for a host function.

        `expanded`: these are the final words of one program, in a command that was decided on as a whole.
        `knows_jobs`: this is a call of the terminal, so it may be one of the commands about jobs.
        """
        checked = self._check(tool, text, argv, knows_jobs)

        def run(how: Literal["allowed", "approved", "edited"], text: str, checked: Verdict) -> Decision:
            to_run = text if self.is_remote else checked.script
            return Decision(how, text, to_run, "", checked.checks_later, checked.trust)

        if not (checked.allowed or checked.needs_approval):
            return Decision("refused", text[:MAX_INPUT_CHARS], refusal=checked.reason)
        question = "" if checked.approval_waits else checked.reason
        if not question and (expanded or not self.approve_all):
            return run("allowed", text, checked)
        answer = approve(Approval(tool, text, question or "Every call needs approval.")) if approve else False
        if answer is True or answer == text:
            return run("approved", text, checked)
        if not isinstance(answer, str) or not answer.strip():
            nobody = "It needs a person's approval, and nobody can be asked."
            who = "The user declined it." if approve else nobody
            return Decision("declined", text, refusal=f"{question} {who}".strip())
        checked = self._check(tool, answer, None, knows_jobs)
        if checked.allowed or checked.needs_approval:  # the person wrote it, so it needs no second yes
            return run("edited", answer, checked)
        return Decision("refused", answer, refusal=checked.reason)

    def _check(self, tool: str, text: str, argv: Sequence[str] | None, knows_jobs: bool) -> Verdict:
        if len(text) > (most := MAX_COMMAND_CHARS if tool == "terminal" else MAX_INPUT_CHARS):
            return Verdict(False, reason=f"The input is longer than {most:,} characters. Put data in a file.")
        if knows_jobs and job_commands.job_use(text):
            return Verdict(True)
        if knows_jobs and (command := job_commands.command_to_start(text)):
            return self.policy.check(command)
        if tool == "terminal":
            return self.policy.check(text) if argv is None else self.policy.check_argv(argv)
        if tool.endswith("()") and self.policy.asks_about_function(tool[:-2]):
            return Verdict(False, True, f"The policy asks before {tool} is called.", text)
        return Verdict(True, script=text)
