"""Runs one snippet, command or helper within the deadline and the limits, and repairs what it leaves."""

import errno
import os
import signal
import time
from collections.abc import Callable, Collection

from ...wire.messages import (
    CallEnded,
    CallRequest,
    Cause,
    Cleaned,
    Finished,
    GuestConfig,
    Handle,
    HelperEnded,
    JobStatus,
    LoadVariables,
    Message,
    RunHelper,
    RunPython,
    SaveVariables,
    Stop,
    Stranded,
)
from ..linux import processes
from ..linux.cgroups import CgroupCounters
from .capture import Capture
from .channel import HostChannel
from .children import Children, StartError
from .disk import DiskTracker
from .files import Files
from .interpreter import InterpreterProcess, MarkProcess, UntrustedCode
from .loop import Link, Loop
from .starter import Starter, serve_commands
from .usage import UsageMeter
from .watchdog import Watchdog

_GRACE = 0.3  # seconds for an interrupted snippet to unwind before it is killed
_BUSY_CHECK = 0.01
IDLE_CHECK = 0.25
_MAX_NAMED = 100
_LIBRARY_WORKERS = ("joblib.externals.loky", "multiprocessing.resource_tracker")  # they start again on need

Check = Callable[[], Cause | None]  # asked after each reading of a call's processes; a cause stops the call


class CallRunner:
    """Runs each call, stops it at its deadline or at a limit, and rolls back if the interpreter is lost."""

    def __init__(
        self,
        loop: Loop,
        host: HostChannel,
        config: GuestConfig,
        files: Files,
        disk: DiskTracker,
        programs: UntrustedCode,
        shares_host_root: bool,
    ) -> None:
        self._loop = loop
        self._host = host
        self._config = config
        self._files = files
        self._disk = disk
        self._programs = programs
        # To be told with the next call:
        self._earlier_stop: Stop | None = None
        self._cleaned: list[Cleaned] = []
        self.was_paused = False
        self.job_news: Callable[[], list[JobStatus]] | None = None
        self.counters = CgroupCounters(config.cgroup)
        self.watchdog = Watchdog(config, disk, self.counters, host.snapshots, self._sleepers)
        self.children = Children(loop, config, self.watchdog.may_fork, shares_host_root)
        self.meter = UsageMeter(self.children)
        self._starters: list[Starter] = []
        self.starter = self.add_starter(serve_commands)
        self.ask_host = host.forward
        self._output = self.captures()
        self.interpreter = InterpreterProcess(
            loop, self.children, programs, self._output, host.ask, host.snapshots
        )
        if not config.defers_interpreter:
            self.interpreter.start()

    def add_starter(self, serve: Callable[[], None], *more_fds: int) -> Starter:
        self._starters.append(Starter(self._loop, self.children, self.meter, serve, *more_fds))
        return self._starters[-1]

    def _sleepers(self) -> tuple[int, ...]:
        """Returns the pids of the standbys and the starters, which are ours, and which the limits spare."""
        pids = self.interpreter.rollback.standbys
        for starter in self._starters:
            pids += starter.pids
        return pids

    @property
    def is_paused(self) -> bool:
        """Whether the running call's clock stands, as a person is being asked."""
        return self._host.deadline == float("inf")

    def prove(self) -> None:
        """Raises StartError unless all that a call needs has been seen to work."""
        if not self.interpreter.works():
            said = self._output[1].take().head.strip()[-300:] or "it cannot fork, or /proc hides its children"
            raise StartError(f"its interpreter does not work on this kernel ({said}). Use another backend.")

    def python(self, request: RunPython) -> CallEnded | Stranded:
        """Runs a snippet."""
        self._recover_between_calls(None)
        if self.interpreter.is_stranded:
            return Stranded()
        finished, stop = self._in_interpreter(request)
        self.meter.read_high_water(self.interpreter.pid)
        if not stop and self._is_over_cpu_seconds(request):  # it ended between two readings
            stop = Stop(cause="cpu_seconds")
        return self.report(finished, stop, self._output)

    def helper(self, request: CallRequest) -> HelperEnded:
        """Runs a helper, a checkpoint, a save or a load.

        The output, the changed files and any loss are left for the next call to report.
        """
        if isinstance(request, RunHelper) and not request.in_session:
            finished, stop = self._isolated(request)
        else:
            self._recover_between_calls(None)
            unreported = self._earlier_stop  # an empty session must not be saved in the place of a lost one
            if isinstance(request, SaveVariables) and unreported and unreported.state == "lost":
                return HelperEnded(finished=None, stop=unreported)
            finished, stop = self._in_interpreter(request)
        self._host.end()
        # The host starts over after a load that was stopped, and says itself what did not come.
        if stop and stop.state != "kept" and not isinstance(request, LoadVariables):
            self._report_later(stop)
        payload = vars(finished).pop("payload", b"") if finished else b""
        ended = HelperEnded(finished=finished, stop=stop, payload=payload)
        if isinstance(request, SaveVariables):
            ended.programs = self.programs_running()
        return ended

    def programs_running(self) -> list[str]:
        """Returns the name of each process that snippets have started, but for libraries' idle workers."""
        interpreter = self.interpreter
        interpreter.await_standby()
        ours = {interpreter.pid, *self._sleepers(), *self.children.protected}
        found = [
            each for each in processes.descendants(os.getpid(), self.children.keepers) if each.pid not in ours
        ]
        # A standby that has just been retired is still there until it next gets a processor.
        running = (
            each for each in found if each.alive and each.resident_pages and not processes.is_killed(each.pid)
        )
        commands = [processes.command_of(each.pid) for each in running]
        return [
            os.path.basename(words[0])[:60]
            for words in commands[:_MAX_NAMED]
            if words[0] and not any(sign in word for word in words for sign in _LIBRARY_WORKERS)
        ]

    def reset(self, forget: bool) -> None:
        """Starts a new interpreter. With `forget`, drops what was still to be reported of the old one."""
        self.interpreter.close_files()
        self.interpreter.restart()
        self.enforce_disk_limit()
        if forget:
            self._forget_unreported()

    def rewind(self, mark: MarkProcess, put_files_back: Callable[[], None]) -> None:
        """Puts the interpreter and the files back as they were at a checkpoint. Raises OSError."""
        if not self.interpreter.adopt_from(mark):
            raise OSError(errno.EAGAIN, "The mark could not fork; there may be no room for more processes")
        woke = False
        try:
            woke = self.interpreter.roll_back(put_files_back)
        finally:
            self._forget_unreported()
            if not woke:
                self.interpreter.restart()
                self._report_later(Stop(cause="crashed", state="lost"))
        if not woke:
            raise OSError(
                errno.EIO, "The mark did not wake, so the files are back and the variables are lost"
            )

    def _forget_unreported(self) -> None:
        self._earlier_stop = None
        self.was_paused = False
        for capture in self._output:
            capture.take()

    def commit(self) -> None:
        """Accepts the last call's standby as the one to fall back on."""
        self.interpreter.commit()

    def check_while_idle(self) -> None:
        self._recover_between_calls(self.watchdog.breach())

    @property
    def is_full(self) -> bool:
        return self.watchdog.full

    def idle_breach(self, anything_ran: bool) -> Cause | None:
        breach = self.watchdog.breach() if anything_ran or self.is_full else None
        return breach or (None if self.interpreter.exit_code is None else "crashed")

    def recover(self, cause: Cause, keep_variables: bool = True) -> None:
        """Rolls back or restarts the interpreter after a breach between calls. The next call reports it."""
        if keep_variables:
            self._report_later(self._roll_back(Stop(cause=cause)))
        else:
            self.children.protected.clear()
            self.interpreter.restart()
            self._report_later(Stop(cause=cause, state="lost"))

    def _in_interpreter(self, request: CallRequest) -> tuple[Finished | None, Stop | None]:
        """Runs a request in the interpreter. Returns how it ended, and why it was stopped."""
        interpreter = self.interpreter
        earlier = self.watchdog.pids
        interpreter.start()
        self._begin_metering_the_session()
        interpreter.run(request)
        cause = self._wait(request, interpreter.has_ended)
        if cause in ("timeout", "cpu_seconds", "interrupted", "processes") and not interpreter.has_ended():
            processes.kill([interpreter.pid], signal.SIGINT)
            self._loop.until(interpreter.has_ended, _GRACE)
        finished = interpreter.finished
        if cause or not finished:
            self.meter.read(self.watchdog.count(), self._sleepers())
        others = earlier - self.children.protected - {interpreter.pid}
        refused_a_fork = self.watchdog.refused_a_fork()
        if not finished:
            return None, self._roll_back(Stop(cause=cause) if cause else self._crash(), others)
        cause = cause or ("processes" if refused_a_fork else None)
        # Threads of an interrupted snippet are its work going on.
        if cause and (cause in ("memory", "disk", "path") or finished.new_threads):
            return finished, self._roll_back(Stop(cause=cause), others)
        if cause or self._breach_after_call():
            has_standby = interpreter.await_standby()  # until it is known, it may be what looks like trouble
            if cause := cause or self._breach_after_call():
                if not has_standby:  # its late word would be taken for that of the one made in its place
                    return finished, self._roll_back(Stop(cause=cause), others)
                interpreter.kill_call(earlier)
                self.enforce_disk_limit()
                stop = Stop(cause=cause)
                return finished, self._roll_back(stop, others) if self._breach_after_call() else stop
        return finished, None

    def _begin_metering_the_session(self) -> None:
        """Meters every process but ours. An interpreter that was alone and idle need not be found anew."""
        watchdog = self.watchdog
        pid = self.interpreter.pid
        if watchdog.pids - self.children.protected != {pid} or watchdog.threads[pid] > 1:
            watchdog.count()
        self.meter.begin(watchdog.found, self.children.protected | self.children.keepers, self._sleepers())
        self.meter.note_high_water(pid)

    def _is_over_cpu_seconds(self, request: CallRequest) -> bool:
        return request.cpu_seconds is not None and self.meter.seconds > request.cpu_seconds

    def in_new_process(
        self,
        request: CallRequest,
        start: Callable[[], object],
        exit_code: Callable[[], int | None],
        check: Check | None = None,
    ) -> tuple[int | None, Stop | None]:
        """Runs what `start` starts, and ends all that it leaves. Returns its exit code and any stop."""
        self._recover_between_calls(None)
        interpreter = self.interpreter
        interpreter.await_standby()
        earlier = self.watchdog.pids | {interpreter.pid, *interpreter.rollback.standbys}
        strangers = earlier | self.children.keepers | self.children.protected - set(self._sleepers())
        self.meter.begin([], strangers, ())
        try:
            start()
        except BlockingIOError:  # a container that is full
            return None, Stop(cause="processes")
        cause = self._wait(request, lambda: exit_code() is not None, check)
        self.meter.read(self.watchdog.count(), self._sleepers())
        if cause or not (earlier | self.children.protected).issuperset(self.watchdog.threads):
            self.children.kill(earlier, earlier)
        code = exit_code()
        cause = cause or self.watchdog.breach(call_ended=True, nameless_files=False)
        if self.watchdog.refused_a_fork():
            cause = cause or "processes"
        if code and not cause and self.watchdog.kernel_killed_for_memory():
            cause = "memory"
        if not cause and self._is_over_cpu_seconds(request):
            cause = "cpu_seconds"
        if not cause:
            return code, None
        self.enforce_disk_limit()
        self._recover_between_calls(self.watchdog.breach())
        return code, Stop(cause=cause)

    def begin_job(self, start: Callable[[], object]) -> Stop | None:
        """Runs what `start` starts, and leaves it running."""
        self._recover_between_calls(None)
        self.meter.begin([], (), ())
        try:
            start()
        except BlockingIOError:  # a container that is full
            return Stop(cause="processes")
        return None

    def wait_for(self, request: CallRequest, is_done: Callable[[], bool]) -> Stop | None:
        """Waits within the limits and the request's time. Only an interrupt counts as a stop."""
        self._begin_metering_the_session()
        cause = self._wait(request, is_done)
        if cause == "interrupted":
            return Stop(cause=cause)
        self._recover_between_calls(None if cause == "timeout" else cause)
        return None

    def count_file_changes(self) -> int:
        self._disk.refresh()
        return self._disk.changes

    def _isolated(self, request: RunHelper) -> tuple[Finished | None, Stop | None]:
        """Runs a helper in a new process, which no snippet has touched."""
        said: list[Message] = []
        silence = os.open(os.devnull, os.O_WRONLY)
        ours, theirs = os.pipe()
        link = Link(self._loop, ours, os.dup(silence), said.append, lambda: None)
        pids: list[int] = []

        def start() -> None:
            fds = [silence, silence, theirs]
            pids.append(self.children.spawn(lambda: self._programs.helper(request), fds))

        try:
            _, stop = self.in_new_process(request, start, lambda: self.children.exit_code(pids[0]))
            link.drain()
        finally:
            for pid in pids:
                self.children.forget(pid)
            link.close()
            os.close(theirs)
            os.close(silence)
        return said[0] if said and isinstance(said[0], Finished) else None, stop

    def _wait(
        self, request: CallRequest, ended: Callable[[], bool], check: Check | None = None
    ) -> Cause | None:
        """Waits until the call ends. If it must be stopped first, returns why."""
        self._host.begin(request)
        next_check = time.monotonic() + _BUSY_CHECK
        while not ended():
            now = time.monotonic()
            if self._host.gave_up:
                return "interrupted"
            if now >= self._host.deadline:
                return "timeout"
            if now >= next_check:
                if not processes.SUMS_SHARES:  # a standby that is not yet known would be counted in full
                    self.interpreter.await_standby()
                # Saving and loading hold a second form of the variables for a time.
                copies = 2 if isinstance(request, SaveVariables | LoadVariables) else 1
                if (breach := self.watchdog.breach(copies=copies)) and not self.interpreter.end_saver():
                    return breach
                next_check = now + min(max(_BUSY_CHECK, 5 * (time.monotonic() - now)), IDLE_CHECK)
                self.meter.read(self.watchdog.found, self._sleepers())
                if self._is_over_cpu_seconds(request):
                    return "cpu_seconds"
                if check and ((cause := check()) or ended()):
                    return cause
            self._loop.run_once(min(next_check, self._host.deadline) - time.monotonic())
        return None

    def _breach_after_call(self) -> Cause | None:
        holds_files = bool((finished := self.interpreter.finished) and finished.holds_files)
        breach = self.watchdog.breach(call_ended=True, nameless_files=holds_files)
        self.meter.read(self.watchdog.found, self._sleepers())
        interpreter = self.interpreter
        interpreter.peak_threads = max(
            interpreter.peak_threads, self.watchdog.threads.get(interpreter.pid, 1)
        )
        return breach or ("processes" if self.watchdog.full else None)

    def _crash(self) -> Stop:
        code = self.interpreter.exit_code
        cause: Cause = "memory" if self.watchdog.kernel_killed_for_memory() else "crashed"
        return Stop(cause=cause, exit_code=code, ending=processes.describe_exit(code or 0))

    def report(
        self, finished: Finished | None, stop: Stop | None, output: list[Capture], is_last: bool = True
    ) -> CallEnded:
        """Builds the reply to a call, with all that was left to report since the last one."""
        clips = (capture.take(is_last) for capture in output)
        stdout = next(clips, None)
        stderr = next(clips, None)
        self._host.end()
        report = CallEnded(
            stdout=stdout,
            cpu_microseconds=round(self.meter.seconds * 1e6),
            peak_kilobytes=self.meter.peak_bytes >> 10,
        )
        # Fields that say nothing are left unset, so that a small call neither sends nor checks them.
        if finished:
            vars(finished).pop("payload", None)
            report.finished = finished
        if stderr and stderr.head:
            report.stderr = stderr
        if stop or self._earlier_stop:
            report.stop = stop
            report.earlier_stop = self._earlier_stop
            self._earlier_stop = None
        if self.was_paused:
            report.was_paused = True
            self.was_paused = False
        if self.job_news and (news := self.job_news()):
            report.jobs = news
        files, count = self._disk.take_changes()
        if count:
            report.files = files
            report.file_count = count
        if self._cleaned:
            report.cleaned = self._cleaned[:_MAX_NAMED]
            report.cleaned_count = len(self._cleaned)
            self._cleaned = []
        return report

    def _recover_between_calls(self, breach: Cause | None) -> None:
        if breach or self.interpreter.exit_code is not None:
            self.recover(breach or "crashed")

    def _report_later(self, stop: Stop) -> None:
        if not self._earlier_stop or self._earlier_stop.state != "lost":
            self._earlier_stop = stop

    def _roll_back(self, stop: Stop, others: Collection[int] = ()) -> Stop:
        """Wakes the standby, or else starts a new interpreter, and notes in `stop` what that cost.

        `others` were there before the call. A standby is among them if it was not yet named, or slow to end.
        """
        others = [pid for pid in others if processes.living_parent(pid) and not processes.is_killed(pid)]
        survived = self.interpreter.roll_back()
        self.enforce_disk_limit()
        self.watchdog.end_jobs_over_the_limits()
        if self.children.protected and self.watchdog.breach():  # the marks go before the variables do
            self.children.protected.clear()
            self.children.kill({self.interpreter.pid, *self.interpreter.rollback.standbys})
        if survived and not self.watchdog.breach():
            stop.state = "rolled_back"
            stop.handles = [
                Handle(path=self._disk.relative(each.path)[:300], fate=each.fate)
                for each in self.interpreter.handles[:_MAX_NAMED]
            ]
            stop.left_out = [each[:100] for each in self.interpreter.left_out[:_MAX_NAMED]]
            had_processes = any(pid != self.interpreter.pid for pid in others)
            stop.fragile = self.interpreter.was_fragile or had_processes
        else:
            stop.state = "lost"
            self.interpreter.restart()
        return stop

    def enforce_disk_limit(self) -> None:
        self._disk.refresh()
        if self._disk.used > self._config.disk:
            from .overrun import undo_overrun

            self._cleaned += undo_overrun(self._disk, self._files, self._config.disk)

    def captures(self) -> list[Capture]:
        """Makes a pair of pipes for standard output and standard error."""
        limit = self._config.output_chars
        stream = self._host.stream
        return [
            Capture(self._loop, limit, lambda text: stream("stdout", text)),
            Capture(self._loop, limit, lambda text: stream("stderr", text)),
        ]
