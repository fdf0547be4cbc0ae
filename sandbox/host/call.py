"""One call's way from its input to its Result: policy, approval, audit, then the channel."""

import contextlib
import contextvars
import json
import shlex
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..approval import Approval, Approver
from ..guest.frames import Message
from ..limits import MOST_INPUT_CHARS, Limits
from ..policy import Policy
from ..result import Result
from ..text import printable
from . import observation
from .audit import AuditLog
from .channel import TICK, Channel, ChannelClosed
from .functions import HostFunction
from .sharing import MOST_FILES

_SILENCE = 5  # seconds past the guest's own deadline, after which the host stops trusting it to answer


class Silent(ChannelClosed):
    """The guest did not keep its deadline."""


@dataclass(frozen=True)
class Rules:
    """What holds for every call of one sandbox."""

    backend: str
    limits: Limits
    policy: Policy
    audit: AuditLog
    functions: dict[str, HostFunction]
    approve_all: bool
    has_terminal: bool


class _Decision(NamedTuple):
    verdict: str  # "allowed", "approved", "edited", "refused" or "declined"
    text: str
    to_run: str = ""
    refusal: str = ""


@dataclass
class Call:
    rules: Rules
    timeout: float
    on_output: Callable[[str], object] | None
    approve: Approver | None
    cancels: list[threading.Event]
    written: dict[str, None]  # gains the files of this call, even if it ends in an exception
    _deadline: float = field(default=0.0, init=False)
    _function_calls: int = field(default=0, init=False)
    _streamed: int = field(default=0, init=False)

    def run(self, channel: Channel, tool: str, text: str, restart: Callable[[], None]) -> Result:
        limits = self.rules.limits
        decision = self._decide(tool, text, self.approve)
        with self.rules.audit.record(self.rules.backend, tool, decision.text, decision.verdict) as log:
            started = time.monotonic()
            if decision.refusal:
                result = observation.refused(decision.refusal, limits)
            else:
                try:
                    reply = self._exchange(channel, tool, decision.to_run)
                    edit = f"The user edited the input; this ran: {decision.text[:1000]!r}"
                    preface = edit if decision.verdict == "edited" else ""
                    result = observation.from_reply(
                        reply, limits, self.timeout, time.monotonic() - started, preface
                    )
                except ChannelClosed as error:
                    cause = "silent" if isinstance(error, Silent) else "gone"
                    result = observation.stopped(cause, limits, self.timeout, time.monotonic() - started)
                    log(result.status)
                    restart()
            log(result.status)
        return result

    @property
    def _cancelled(self) -> bool:
        return any(event.is_set() for event in self.cancels)

    def _decide(
        self, tool: str, text: str, approve: Approver | None, argv: list[str] | None = None
    ) -> _Decision:
        to_run, refusal, question = self._check(tool, text, argv)
        if refusal:
            return _Decision("refused", text[:MOST_INPUT_CHARS], refusal=refusal)
        if not question and not self.rules.approve_all:
            return _Decision("allowed", text, to_run)
        answer = approve(Approval(tool, text, question or "Every call needs approval.")) if approve else False
        if answer is True or answer == text:
            return _Decision("approved", text, to_run)
        if not isinstance(answer, str) or not answer.strip():
            who = (
                "The user declined it."
                if approve
                else "It needs a person's approval, and nobody can be asked."
            )
            return _Decision("declined", text, refusal=f"{question} {who}".strip())
        to_run, refusal, _ = self._check(tool, answer, None)  # the person wrote it, so it needs no second yes
        return _Decision("refused" if refusal else "edited", answer, to_run, refusal)

    def _check(self, tool: str, text: str, argv: list[str] | None) -> tuple[str, str, str]:
        """What to run, why it is refused, and why a person must be asked."""
        if len(text) > MOST_INPUT_CHARS:
            return "", f"The input is longer than {MOST_INPUT_CHARS:,} characters. Put data in a file.", ""
        if tool != "terminal":
            listed = tool.endswith("()") and tool[:-2] in self.rules.policy.ask
            return text, "", f"The policy asks before {tool} is called." if listed else ""
        if not self.rules.has_terminal:
            return (
                "",
                "With no kernel lock, the restricted backend has no terminal. Use Python, or Docker.",
                "",
            )
        verdict = self.rules.policy.check(text) if argv is None else self.rules.policy.check_argv(argv)
        if verdict.allowed or verdict.needs_approval:
            return verdict.script, "", "" if verdict.allowed else verdict.reason
        return "", verdict.reason, ""

    def _exchange(self, channel: Channel, tool: str, text: str) -> Message:
        if self._cancelled:
            return {"cause": "interrupted", "state": "kept"}
        request: Message = (
            {"op": "python", "code": text} if tool == "python" else {"op": "shell", "script": text}
        )
        self._deadline = time.monotonic() + self.timeout
        try:
            channel.request({**request, "timeout": self.timeout, "stream": self.on_output is not None})
            return self._await_reply(channel)
        except ChannelClosed:
            raise
        except BaseException:  # Ctrl-C, or a callback that failed: the snippet must not run on unseen
            self.on_output, self.cancels = None, [stop := threading.Event()]
            stop.set()
            with contextlib.suppress(ChannelClosed):  # the next call finds that out
                self._await_reply(channel)
            raise

    def _await_reply(self, channel: Channel) -> Message:
        told = False
        while time.monotonic() < self._deadline + _SILENCE:
            if self._cancelled and not told:
                channel.send({"op": "interrupt", "id": channel.last_id})
                told, self._deadline = True, min(self._deadline, time.monotonic())
            message = channel.receive()
            if message and message["op"] == "reply":
                if len(self.written) < MOST_FILES:
                    self.written.update(dict.fromkeys(observation.files_of(message)))
                return message
            match message:
                case {"op": "output", "text": str(text)} if self.on_output:
                    if text := text[: 2 * self.rules.limits.output_chars - self._streamed]:
                        self._streamed += len(text)
                        self.on_output(printable(text))
                case {"op": "question", "ticket": int(ticket), "body": dict(body)} if not told:
                    if (answer := self._answer(channel, body)) is not None:
                        channel.send({"op": "answer", "ticket": ticket, "body": answer})
        raise Silent

    def _answer(self, channel: Channel, question: Message) -> Message | None:
        """None if the call's time ran out first."""

        def approve_off_the_clock(approval: Approval) -> bool | str:
            assert self.approve
            channel.send({"op": "pause"})
            asked = time.monotonic()
            try:
                return self.approve(approval)
            finally:
                self._deadline += time.monotonic() - asked
                channel.send({"op": "resume"})

        if time.monotonic() > self._deadline:
            return None
        approve = approve_off_the_clock if self.approve else None
        match question:
            case {"op": "command", "words": str(command)}:
                tool, decision = "terminal", self._decide("terminal", command, approve)
            case {"op": "command", "words": list(argv)} if all(isinstance(word, str) for word in argv):
                tool, decision = "terminal", self._decide("terminal", shlex.join(argv), approve, argv)
            case {"op": "function", "name": str(tool), "args": list(args), "kwargs": dict(kwargs)} if (
                tool in self.rules.functions
            ):
                text = json.dumps({"args": args, "kwargs": kwargs}, ensure_ascii=False)
                self._function_calls += 1
                if self._function_calls > (budget := self.rules.limits.function_calls):
                    decision = _Decision("refused", text, refusal=f"A snippet may make {budget} host calls.")
                else:
                    decision = self._decide(f"{tool}()", text, approve)
                tool = f"{tool}()"
            case _:
                return {"refusal": "The host does not offer that."}
        with self.rules.audit.record(self.rules.backend, tool, decision.text, decision.verdict) as log:
            if decision.refusal:
                log("denied")
                return {"refusal": decision.refusal}
            if tool == "terminal":
                log("delegated")  # the snippet runs it, and only the snippet sees how it ends
                return {"script": decision.to_run}
            answer = self._call_function(self.rules.functions[tool[:-2]], decision.to_run)
            log("timeout" if answer is None else "ok" if "value" in answer else "error")
            return answer

    def _call_function(self, function: HostFunction, arguments: str) -> Message | None:
        answers: list[Message] = []

        def work() -> None:
            try:
                answers.append({"value": function.call(**json.loads(arguments))})
            except BaseException as error:
                answers.append({"error": f"{function.name}() failed: {type(error).__name__}: {error}"[:2000]})

        # On a thread of its own, so that a function that hangs cannot hold the call past its timeout.
        thread = threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True)
        thread.start()
        while thread.is_alive() and not self._cancelled and time.monotonic() < self._deadline:
            thread.join(TICK)
        return answers[0] if answers else None
