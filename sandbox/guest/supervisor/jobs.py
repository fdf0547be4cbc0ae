"""Commands that go on after their call, and the end of each.

A job's processes all lie below its keeper: the starter that ran the command, which adopts their orphans and
starts nothing more. Whatever ends a call's processes passes the keepers by.
"""

import itertools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from ...wire import messages as wire
from ..linux import processes
from .blame import Blame
from .capture import Capture
from .loop import Link, Loop
from .starter import Keeper

if TYPE_CHECKING:
    from .calls import CallRunner
    from .streams import GuestStreams

_LIMITS: dict[wire.Cause, wire.JobEnding] = {
    "memory": "memory",
    "processes": "processes",
    "disk": "disk",
    "path": "path",
}


class JobPipes(Protocol):
    """What a job keeps of the command that it was."""

    output: list[Capture]
    refusal: str

    def write_input(self, data: bytes) -> int: ...

    def close_input(self) -> None: ...

    def close(self) -> None: ...


class RunningJob:
    """One job, which stays listed after its end."""

    def __init__(self, status: wire.JobStatus, keeper: Keeper, pipes: JobPipes) -> None:
        self.status = status
        self.keeper = keeper
        self.pipes = pipes
        self.is_told = False  # a call has reported it as it now is

    @property
    def has_ended(self) -> bool:
        return self.status.ending is not None


class Jobs:
    """The sandbox's jobs, by their keys."""

    def __init__(self, loop: Loop, calls: "CallRunner", streams: Callable[[], "GuestStreams"]) -> None:
        self._loop = loop
        self._calls = calls
        self._children = calls.children
        self._watchdog = calls.watchdog
        self._streams = streams
        self._jobs: dict[str, RunningJob] = {}
        self._numbers = itertools.count(1)
        self._blame: Blame | None = None
        calls.watchdog.keepers = calls.children.keepers
        calls.job_news = self._take_news

    @property
    def has_room(self) -> bool:
        return len(self._children.keepers) < wire.MAX_RUNNING_JOBS

    def add(self, request: wire.RunShell, keeper: Keeper, pipes: JobPipes) -> RunningJob:
        """Makes a job of what a keeper runs."""
        if len(self._jobs) >= wire.MAX_LISTED_JOBS:
            self.forget(next(job for job in self._jobs.values() if job.has_ended))
        key = request.job if request.job and request.job not in self._jobs else os.urandom(8).hex()
        status = wire.JobStatus(key=key, number=next(self._numbers), command=request.label)
        self._jobs[key] = job = RunningJob(status, keeper, pipes)
        if not self._children.keepers:
            self._blame = Blame(processes.descendants(os.getpid(), {keeper.pid}))
            self._watchdog.blame_a_job = self._blame_a_job
        self._children.keepers.add(keeper.pid)
        keeper.listen(lambda code: self._hear_end(job, code), waits_for_all=request.trust == "all")
        return job

    def forget(self, job: RunningJob) -> None:
        del self._jobs[job.status.key]

    def end_all(self, ending: wire.JobEnding) -> None:
        for job in self._jobs.values():
            self._end(job, ending)

    def answer(self, request: wire.JobRequest) -> wire.JobReply:
        """Answers the host's program. Raises OSError."""
        if request.action in ("list", "watch"):
            statuses = [job.status for job in self._jobs.values()]
            return wire.JobReply(jobs=statuses, file_changes=self._calls.count_file_changes())
        if not (job := self._jobs.get(request.key)):
            return wire.JobReply(jobs=[])
        if job.status.exit_code == 0:  # whoever asks now knows, and there is nothing to warn of
            job.is_told = True
        reply = wire.JobReply(jobs=[job.status])
        match request.action:
            case "read":
                reply.output = [each.take(is_last=job.has_ended) for each in job.pipes.output]
            case "write":
                reply.written = job.pipes.write_input(request.payload)
            case "close_input":
                job.pipes.close_input()
            case "kill":
                self._end(job, "killed")
        return reply

    def use(self, request: wire.UseJob) -> wire.CallEnded:
        """Carries out one of the terminal's commands about jobs."""
        if request.action == "list":
            for each in self._jobs.values():
                each.is_told = False
            hint = "" if self._jobs else "There are no jobs."
            return self._calls.report(wire.Finished(exit_code=0, hint=hint), None, [])
        job = next((each for each in self._jobs.values() if each.status.number == request.number), None)
        if not job:
            hint = f"There is no job {request.number}. `jobs` lists them."
            return self._calls.report(wire.Finished(status="error", exit_code=1, hint=hint), None, [])
        stop = None
        if request.action == "kill":
            self._end(job, "killed")
        elif request.action == "wait":
            stop = self._calls.wait_for(request, lambda: job.has_ended)
        job.is_told = False
        code = 0 if request.action == "kill" else job.status.exit_code
        finished = wire.Finished(status="error" if code else "ok", exit_code=code)
        return self._calls.report(finished, stop, job.pipes.output, is_last=job.has_ended)

    def check(self, key: str, question: wire.CheckCommand, answer: Callable[[wire.Message], None]) -> None:
        """Has the host decide on a job's program, whether or not a call is running."""

        def hear(message: wire.Message) -> None:
            link.close()
            answer(message)

        def refuse() -> None:
            answer(wire.Refused(reason="No answer came."))

        try:
            stream = self._streams().open(wire.JobCheck(key=key, words=question.words), lambda error: None)
        except OSError:
            return refuse()
        replies, sink = os.pipe()
        nothing, closed = os.pipe()
        os.close(closed)
        link = Link(self._loop, replies, os.dup(replies), hear, refuse)
        stream.attach(nothing, sink)

    def _take_news(self) -> list[wire.JobStatus]:
        news = [job for job in self._jobs.values() if not job.is_told]
        for job in news:
            job.is_told = True
        return [job.status for job in news]

    def _hear_end(self, job: RunningJob, code: int | None) -> None:
        """Ends a job whose keeper has told its exit code, or has been killed."""
        if code is None:
            return self._end(job, "killed")
        self._watchdog.breach()  # it may have broken a limit since the last look
        if job.pipes.refusal:
            job.status.detail = job.pipes.refusal
            self._end(job, "refused")
        elif job.has_ended:
            return
        elif code and self._watchdog.kernel_killed_for_memory():
            self._end(job, "memory")
        elif code and self._watchdog.refused_a_fork():
            self._end(job, "processes")
        else:
            self._end(job, "exited", 128 - code if code < 0 else code)

    def _end(self, job: RunningJob, ending: wire.JobEnding, code: int = wire.KILLED) -> None:
        if job.has_ended:
            return
        job.status.ending = ending
        job.status.exit_code = code
        job.is_told = False
        job.keeper.close()
        with self._calls.meter.leaving_out_reaped():
            self._children.end_job(job.keeper.pid)
        for capture in job.pipes.output:
            capture.drain()
        job.pipes.close()
        if not self._children.keepers:
            self._watchdog.blame_a_job = None

    def _blame_a_job(self, cause: wire.Cause | None, found: list[processes.Process], must: bool) -> bool:
        """Ends the job that has broken a limit, and returns whether there was one."""
        assert self._blame
        keepers = self._children.keepers
        asleep = {*self._calls.interpreter.rollback.standbys, *self._children.protected}
        found = [each for each in found if each.pid not in asleep or each.pid in keepers]
        if not cause:
            self._blame.note_limits_hold(found)
            return False
        if not (keeper := self._blame.culprit(cause, found, keepers, must)):
            return False
        for job in self._jobs.values():
            if job.keeper.pid == keeper:
                self._end(job, _LIMITS[cause])
        self._calls.enforce_disk_limit()
        return True
