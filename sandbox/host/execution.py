"""Takes one call from its input to its Result: policy, approval, audit, then the channel."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ..backends.remote.protocol import Began, NeverRan, Noted
from ..errors import SandboxError, ServerError
from ..result import Result
from ..wire import messages as wire
from . import job_commands, observation
from .callers import Caller, LocalCaller
from .channel import Channel, ChannelClosed, Silent
from .connection import Connection
from .decision import Decision, Rules
from .functions import HostFunction, docs_of
from .pending import PendingNotes
from .running import Answerer
from .workspace import WrittenPaths

_SILENCE = 5  # seconds past the guest's own deadline, after which the host stops trusting it to answer
_SERVERS_SILENCE = 600  # a server keeps that deadline itself, and may first have a session to wake
_log = logging.getLogger("sandcell")


@dataclass
class Execution:
    """One run of a snippet or a command. Use it during a turn."""

    connection: Connection
    rules: Rules
    caller: Caller
    timeout: float
    cancels: list[threading.Event]  # setting any of them stops the call
    written: WrittenPaths | None = None  # gains the files of this call, even if it ends in an exception
    stdin: bytes = b""
    cpu_seconds: float | None = None
    case: wire.CaseOptions | None = None
    job: str = ""  # with a key, the command starts as a job
    is_one_off: bool = False  # as in a RunShell
    restarts_the_guest: bool = True  # or else one that has ended raises ChannelClosed
    ended: wire.CallEnded | None = field(default=None, init=False)  # None if it was refused
    notes: list[str] = field(default_factory=list, init=False)  # on what was done before the call
    _deadline: float = field(default=0.0, init=False)  # on the clock of `_now`
    # The seconds of past pauses, and when the present one began. One value, as other threads read it.
    _pauses: tuple[float, float | None] = field(default=(0.0, None), init=False)
    _answerer: Answerer | None = field(default=None, init=False)  # made at the first question
    _offered: dict[str, str] | None = field(default=None, init=False)
    _request_id: int = field(default=0, init=False)
    _shown: dict[wire.Stream, int] = field(default_factory=lambda: {"stdout": 0, "stderr": 0}, init=False)
    _cut: set[wire.Stream] = field(default_factory=set, init=False)
    _channel: Channel = field(init=False)  # the one that the request was sent on

    def offer(self, functions: dict[str, HostFunction]) -> None:
        """Adds host functions for this snippet alone. Each hides any of the sandbox's that has its name."""
        self.rules = replace(self.rules, functions=self.rules.functions | functions)
        self._offered = docs_of(functions)

    def run(self, tool: str, text: str) -> Result:
        guest = self.connection
        limits = self.rules.limits
        knows_jobs = tool == "terminal" and self._knows_jobs
        decision = self.rules.decide(tool, text, self.caller.approve, knows_jobs=knows_jobs)
        with self.rules.audit.record(self.rules.backend, tool, decision.text, decision.verdict) as log:
            if decision.refusal:
                log("denied")
                self._count("denied", 0)
                return observation.refused(decision.refusal, limits)
            guest.renew_covers()  # one may have been lost while a person was asked
            started = time.monotonic()
            if decision.verdict == "edited":
                self.notes.append(observation.edit_note(decision.text))
            try:
                ended = self._run_to_the_end(guest, tool, decision)
            except (SandboxError, ChannelClosed):
                if guest.is_down:
                    log("crashed")
                    self._count("crashed", time.monotonic() - started)
                raise
            if lost := guest.covers.lost():
                ended = _without_output(ended, lost)
            if guest.pending:
                # Nobody may be waiting for a cancelled call's result, so the next one tells it again.
                self._tell(guest.pending if self._cancelled else guest.take_pending(), ended)
            for each in filter(None, (ended.earlier_stop, ended.stop)):
                _log.debug("Code was stopped (%s); its variables are %s.", each.cause, each.state)
            if ended.jobs:
                guest.jobs.hear(guest.channel, ended.jobs)
            if guest.jobs.untold:
                self._add_untold_ends(ended)
            for take_notes in guest.after_call:
                self.notes += take_notes()
            self.ended = ended
            seconds = time.monotonic() - started
            result = observation.result_of(ended, limits, self.timeout, seconds, self.notes)
            log(result.status)
            self._count(result.status, result.duration)
            return result

    def show_the_rest(self) -> None:
        """Shows the caller whatever output of the result was not shown live."""
        if not (self.caller.wants_output and (ended := self.ended)):
            return
        for (name, heard), clip in zip(self._shown.items(), (ended.stdout, ended.stderr), strict=True):
            if rest := observation.unheard(clip, heard, self.rules.limits.output_chars):
                self.caller.show(name, rest)

    def _run_to_the_end(
        self, guest: Connection, tool: str, decision: Decision, may_try_again: bool = True
    ) -> wire.CallEnded:
        """Runs the call, and brings back whatever its end has cost the session that a store still has."""
        channel = guest.channel
        try:
            ended = self._exchange(channel, tool, decision)
            if isinstance(ended, wire.Stranded):
                ended = self._after_a_move(guest, decision)
        except ChannelClosed as error:
            if not self.restarts_the_guest:
                guest.is_down = True
                raise
            stop = wire.Stop(cause="silent" if isinstance(error, Silent) else "gone", state="lost")
            if not guest.restart():
                guest.pending = PendingNotes(notes=guest.pending.notes)  # the stop says that all is gone
            elif may_try_again and self.was_never_sent(channel):
                return self._run_to_the_end(guest, tool, decision, may_try_again=False)
            else:
                _mark_restored(stop, guest)
            return wire.CallEnded(stop=stop)
        for stop in filter(None, (ended.stop, ended.earlier_stop)):
            if stop.state == "lost" and self._refill_variables(guest, stop is ended.stop):
                _mark_restored(stop, guest)
        return ended

    def _refill_variables(self, guest: Connection, has_stopped: bool) -> bool:
        running = guest.running
        guest.running = None  # the call is over, and a guest that dies is restarted
        try:
            return bool(
                guest.persistence and guest.persistence.refill_variables(with_this_call=not has_stopped)
            )
        except SandboxError as error:  # the call's own result must not be lost to this
            _log.warning("The stored variables are not back yet. %s", error)
            return False
        finally:
            guest.running = running

    def _tell(self, pending: PendingNotes, ended: wire.CallEnded) -> None:
        self.notes[:0] = pending.sentences()
        if pending.loss == "all" or (pending.loss == "some" and not ended.earlier_stop):
            ended.earlier_stop = wire.Stop(cause="gone", state="lost", restored=pending.loss == "some")

    def _add_untold_ends(self, ended: wire.CallEnded) -> None:
        """Adds the jobs' ends that the guest can no longer tell of, as it has been replaced."""
        untold = self.connection.jobs.take_untold()
        told = {job.key for job in ended.jobs}
        if not self.rules.is_remote:  # a server does this itself
            failed = (job for job in untold if job.key not in told and job_commands.exit_status(job))
            ended.jobs = [*failed, *ended.jobs]

    def was_never_sent(self, channel: Channel) -> bool:
        return self._request_id in channel.never_sent

    def _count(self, status: str, seconds: float) -> None:
        if on_call := self.rules.audit.on_call:
            on_call(status, seconds)

    def _after_a_move(self, guest: Connection, decision: Decision) -> wire.CallEnded:
        from .history import move_to_new_interpreter

        _log.debug("Moving the variables to a new interpreter, for a library's threads.")
        missing = move_to_new_interpreter(guest, self.rules.limits)
        if not isinstance(ended := self._exchange(guest.channel, "python", decision), wire.CallEnded):
            raise ChannelClosed("a new interpreter was stranded too")
        if missing is None:
            ended.earlier_stop = wire.Stop(cause="crashed", state="lost", ending="could not be replaced")
        elif missing:
            self.notes.append(observation.move_note(missing))
        return ended

    @property
    def _knows_jobs(self) -> bool:
        return not (self.job or self.case or self.is_one_off)

    @property
    def _cancelled(self) -> bool:
        return any(event.is_set() for event in self.cancels)

    def in_time(self) -> bool:
        """Returns False once the call is cancelled or past its deadline."""
        return not self._cancelled and self._now() < self._deadline

    def _now(self) -> float:
        """Returns the time on a clock that stands while a person is asked."""
        seconds, began = self._pauses
        return (began or time.monotonic()) - seconds

    def _exchange(self, channel: Channel, tool: str, decision: Decision) -> wire.CallEnded | wire.Stranded:
        if self._cancelled:
            return wire.CallEnded(stop=wire.Stop(cause="interrupted"))
        timeout = self.timeout
        request = (
            wire.RunPython(code=decision.to_run, timeout=timeout)
            if tool == "python"
            else self._terminal_request(channel, decision)
        )
        if self.stdin:
            request.payload = self.stdin
        if self.cpu_seconds is not None:
            request.cpu_seconds = self.cpu_seconds
        if self.case and not isinstance(request, wire.UseJob):
            request.case = self.case
        if self._offered and isinstance(request, wire.RunPython):
            request.functions = self._offered
        if self.caller.wants_output:
            request.stream = True
        if channel.is_for_one_call and isinstance(request, wire.RunPython):
            request.is_last = True
        self._deadline = self._now() + timeout
        with channel.expecting(request):
            self._channel = channel
            self._request_id = request.id
            try:
                channel.send(request)
                return self._await_end(channel, request.id)
            except (ChannelClosed, ServerError):
                raise
            except BaseException:  # Ctrl-C, or a callback that failed: the snippet must not run on unseen
                self.caller = LocalCaller()  # its callbacks hear no more
                self.cancels = [stop := threading.Event()]
                stop.set()
                with contextlib.suppress(ChannelClosed, SandboxError):  # the next call finds that out
                    self._await_end(channel, request.id)
                raise

    def _terminal_request(self, channel: Channel, decision: Decision) -> wire.RunShell | wire.UseJob:
        knows_jobs = self._knows_jobs
        command = job_commands.command_to_start(decision.text) if knows_jobs else None
        if knows_jobs and (use := job_commands.job_use(decision.text)):
            seconds = min(use.seconds or self.timeout, self.timeout)
            return wire.UseJob(action=use.action, number=use.number, timeout=seconds)
        request = wire.RunShell(
            script=command if command and self.rules.is_remote else decision.to_run,
            timeout=self.timeout,
            checks_later=decision.checks_later,
            trust=decision.trust,
        )
        if self.is_one_off:
            request.is_one_off = True
        if self.job or command:
            request.job = self.job or os.urandom(8).hex()
        if request.job or request.trust == "all":
            request.label = (command or decision.text)[: wire.MAX_JOB_LABEL]
        if request.job and request.checks_later:
            # Whoever approves a model's calls is there only during one.
            checker = self.caller.job_checker(self.rules, may_ask=not command)
            self.connection.jobs.check_with(channel, request.job, checker)
        return request

    def _await_end(self, channel: Channel, request_id: int) -> wire.CallEnded | wire.Stranded:
        reply = None
        try:
            reply = channel.await_reply(request_id, self._silent_after, self._handle, self._should_stop)
        finally:
            if answerer := self._answerer:
                self._answerer = None
                answerer.finish(waits=reply is not None)
        if isinstance(reply, wire.Failed):
            raise ChannelClosed(reply.reason)
        assert isinstance(reply, wire.CallEnded | wire.Stranded)
        written = self.written
        if isinstance(reply, wire.CallEnded) and reply.files and written is not None and not written.is_full:
            written.add(reply.files)
        return reply

    def _silent_after(self) -> float:
        silence = _SERVERS_SILENCE if self.rules.is_remote else _SILENCE
        return time.monotonic() + self._deadline - self._now() + silence

    def _should_stop(self) -> bool:
        """Says whether the call is cancelled. It runs every TICK, so it also attends to host functions."""
        if self._answerer:
            self._answerer.attend()
        if not self._cancelled:
            return False
        self._deadline = min(self._deadline, self._now())
        return True

    def _handle(self, message: wire.Message) -> bool:
        """Acts on a message from the running call. Returns False for the one that ends it."""
        match message:
            case wire.CallEnded() | wire.Stranded() | wire.Failed():
                return False
            case wire.OutputChunk() if self.connection.covers.lost():
                pass
            case wire.OutputChunk(text="", stream=name):
                if name not in self._cut:
                    self._cut.add(name)
                    self.caller.show(name, "")
            case wire.OutputChunk(text=text, stream=name):
                if text := text[: self.rules.limits.output_chars - self._shown[name]]:
                    self._shown[name] += len(text)
                    self.caller.show(name, text)
            case wire.Question() if self.in_time():
                self._answerer = self._answerer or self.caller.answerer(self)
                self._answerer.hear(message)
            case Began() if self.rules.is_remote and not self._cancelled:
                self._deadline = self._now() + self.timeout
            case NeverRan():
                self._channel.never_sent.add(self._request_id)
            case Noted():
                self.notes += message.printable_notes()
        return True

    def reply(self, ticket: int, answer: wire.AnswerBody) -> None:
        """Answers a question of the running code, from any thread. Raises ChannelClosed."""
        payload = vars(answer).pop("payload", b"")
        try:
            self._channel.send(wire.HostAnswer(ticket=ticket, body=answer, payload=payload))
        except ServerError as too_large:
            self._channel.send(wire.HostAnswer(ticket=ticket, body=wire.Raised(error=str(too_large))))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock, here and in the guest, while a person is asked."""
        self._channel.send(wire.PauseClock())
        seconds = self._pauses[0]
        began = time.monotonic()
        self._pauses = seconds, began
        try:
            yield
        finally:
            self._pauses = seconds + time.monotonic() - began, None
            self._channel.send(wire.ResumeClock())


def _without_output(ended: wire.CallEnded, lost: str) -> wire.CallEnded:
    """Returns the report of a call during which a cover was lost, without what the code printed or gave."""
    hint = f"The call ran, but its output is withheld, as the host replaced the hidden {lost} meanwhile."
    return wire.CallEnded(
        finished=wire.Finished(status="error", hint=hint),
        stop=ended.stop,
        earlier_stop=ended.earlier_stop,
        files=ended.files,
        file_count=ended.file_count,
        cleaned=ended.cleaned,
        cleaned_count=ended.cleaned_count,
        jobs=ended.jobs,
    )


def _mark_restored(stop: wire.Stop, guest: Connection) -> None:
    stop.restored = True
    stop.state = "rolled_back" if guest.pending.loss == "none" else "lost"
