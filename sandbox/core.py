"""The core of a sandbox: the object that `Sandbox`, the pool, a stored session and the server all wrap.

`Sandbox.core` is the one way to reach it. It is for Sandcell's own code, and may change in any release.

A new option is checked in `plan.py` and takes effect in `Core.__init__`. A new part lives in a module of its
own, talks to the guest through `connection`, and puts its clean-up in `on_close`.
"""

import contextlib
import contextvars
import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from . import placement
from .errors import JobNotStarted, SessionLost, UsageError
from .host import job_commands, mutations, one_off, sharing
from .host.callers import LocalCaller
from .host.connection import Connection, Restarted
from .host.decision import Rules
from .host.execution import Execution
from .host.functions import HostFunction
from .host.pending import PendingNotes
from .host.sharing import Share
from .host.tree import FileTree
from .host.workspace import WorkspaceFiles
from .job import Job
from .limits import checked_timeout
from .network_access import NetworkAccess
from .options import SandboxOptions
from .packages import requirements
from .plan import Plan
from .result import Completed, Result
from .text import printable
from .wire import messages as wire

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

    from .host.contents import Contents
    from .host.saved import Blocks, SavedState
    from .port import Port


# Given a call's tool, its text and what cancels it, waits until it may run, or raises.
Admission = Callable[[str, str, Sequence[threading.Event]], contextlib.AbstractContextManager[None]]


class Core:
    """A running guest, with the rules for its calls. It starts empty: `files.copy_in` shares the files."""

    def __init__(self, plan: Plan, name_at_server: str | None = None, create: bool = True) -> None:
        self.connection, self.server = placement.connect(plan, name_at_server, create)
        self.backend = self.connection.backend
        self.limits = self.server.limits if self.server else plan.spec.limits
        self.options: SandboxOptions = plan.options | {"backend": self.backend}  # what a fork starts with
        self.rules = Rules(
            backend=self.backend,
            limits=self.limits,
            policy=self.server.policy if self.server else plan.policy,
            audit=plan.audit,
            functions=plan.functions,
            approve_all=plan.options["approve_all"],
            is_remote=self.server is not None,
        )
        mounted = [mount.name for mount in plan.spec.mounts]
        self.files = WorkspaceFiles(self.connection, self.limits, mounted, plan.selection)
        self.tree = FileTree(self.connection, self.limits, self.files)
        self.project = plan.project
        self._plan = plan
        # Held weakly, so that a sandbox which is dropped ends at once.
        self.connection.on_lost_cover = weakref.WeakMethod(self._move_under_new_covers)
        self._installing = threading.Lock()  # held through a fetch, during which calls can go on
        self.network = NetworkAccess(self.connection, self.server, plan.gateway)
        self.on_close: list[Callable[[], object]] = []  # each runs once the guest has ended, the last first
        if plan.gateway:
            self.on_close.append(plan.gateway.await_ends)
        self._ports: list[Port] = []
        self.admit: Admission = lambda tool, text, cancels: contextlib.nullcontext()  # a server sets its own
        self._about_to_run: threading.Event | None = None  # stops a call that is waiting for a save
        self._worker: ThreadPoolExecutor | None = None

    # Calls

    def call(
        self,
        tool: str,
        text: str,
        caller: LocalCaller,
        *,
        timeout: float | None = None,
        cancel: threading.Event | None = None,
        stdin: bytes = b"",
        cpu_seconds: float | None = None,
        functions: dict[str, HostFunction] | None = None,
    ) -> Result:
        """Runs a snippet if `tool` is "python", or a command if it is "terminal"."""
        seconds = self.limits.timeout if timeout is None else checked_timeout(timeout)
        if cpu_seconds is not None:
            checked_timeout(cpu_seconds, "cpu_seconds")
        return self._execute(tool, text, caller, seconds, cancel, stdin, cpu_seconds, functions=functions)[0]

    def run_one_off(
        self,
        text: str,
        caller: LocalCaller,
        timeout: float | None,
        cancel: threading.Event | None,
        stdin: bytes,
    ) -> Completed:
        seconds = self.limits.timeout if timeout is None else checked_timeout(timeout)
        ran = self._execute("terminal", text, caller, seconds, cancel, stdin, is_one_off=True)
        return one_off.completed(*ran)

    def run_case(
        self,
        tool: str,
        text: str,
        case: wire.CaseOptions,
        timeout: float,
        cancel: threading.Event,
        stdin: bytes,
    ) -> tuple[Result, wire.CallEnded | None]:
        """Runs one case of a judged program. Also returns the guest's report, unless it was refused."""
        return self._execute(tool, text, LocalCaller(), timeout, cancel, stdin, case=case)

    def _execute(
        self,
        tool: str,
        text: str,
        caller: LocalCaller,
        seconds: float,
        cancel: threading.Event | None,
        stdin: bytes,
        cpu_seconds: float | None = None,
        case: wire.CaseOptions | None = None,
        is_one_off: bool = False,
        functions: dict[str, HostFunction] | None = None,
    ) -> tuple[Result, wire.CallEnded | None]:
        if not isinstance(text, str):
            raise TypeError(f"The input must be text, not {type(text).__name__}.")
        if tool == "python" and len(stdin) > self.limits.disk_mb << 20:
            raise ValueError(f"stdin is kept as a file, so it must fit in disk_mb ({self.limits.disk_mb}).")
        if self.server:
            seconds = min(seconds, self.server.max_seconds)
        caller.approve = caller.approve or self.options["approve"]
        stop = threading.Event()
        cancels = [stop, cancel] if cancel else [stop]
        execution = Execution(
            self.connection,
            self.rules,
            caller,
            seconds,
            cancels,
            self.files.written,
            stdin,
            cpu_seconds,
            case,
        )
        if functions:
            execution.offer(functions)
        execution.is_one_off = is_one_off
        self._about_to_run = self._about_to_run or stop
        try:
            with self.connection.change(mutations.call(tool, text)), self.connection.stoppable_by(stop):
                with self.admit(tool, text, cancels):
                    result = execution.run(tool, text)
                execution.show_the_rest()
                return result, execution.ended
        finally:
            if self._about_to_run is stop:
                self._about_to_run = None

    def start_job(self, command: str, caller: LocalCaller) -> Job:
        if not isinstance(command, str):
            raise TypeError(f"The command must be text, not {type(command).__name__}.")
        connection = self.connection
        caller.approve = caller.approve or self.options["approve"]
        stop = threading.Event()
        execution = Execution(connection, self.rules, caller, self.limits.timeout, [stop], self.files.written)
        execution.job = os.urandom(8).hex()
        with connection.change(mutations.call("terminal", command)), connection.stoppable_by(stop):
            with self.admit("terminal", command, [stop]):
                result = execution.run("terminal", command)
            news = execution.ended.jobs if execution.ended else ()
            started = [each for each in news if each.key == execution.job]
            # No result is given, so the next one tells what happened before this.
            own = [job_commands.describe(each, self.limits) for each in started]
            notes = [note for note in result.notes if note not in own]
            connection.pending.add(PendingNotes("some" if result.state == "lost" else "none", notes))
            if not started:
                raise JobNotStarted(printable(result.error or "The job did not start."))
            return Job(connection, self.limits, connection.jobs.hear(connection.channel, started)[0])

    async def call_on_worker(
        self, method: Callable[..., Result], text: str, options: dict[str, Any]
    ) -> Result:
        """Awaits a method that takes `cancel`, on a thread. Calls run in the order made."""
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        self.connection.require_open()
        self.connection.require_no_host_function()  # the one worker may be running its call
        self._worker = self._worker or ThreadPoolExecutor(1, "sandcell")  # one thread keeps the order
        cancel = options["cancel"] = options.get("cancel") or threading.Event()
        context = contextvars.copy_context()
        try:
            return await asyncio.wrap_future(
                self._worker.submit(lambda: context.run(method, text, **options))
            )
        except asyncio.CancelledError:
            cancel.set()
            raise

    def forward(self, number: int) -> "Port":
        from .port import Port

        port = Port(self.connection, number)
        self._ports = [*(each for each in self._ports if not each.closed), port]
        return port

    def interrupt(self) -> None:
        self.connection.require_own()
        if running := self.connection.running or self._about_to_run:
            running.set()

    def reset(self) -> None:
        self.connection.require_no_host_function()
        # It needs no covers, and is the way out if the variables keep the session from moving.
        with self.connection.keeping_the_guest(), self.connection.change(mutations.RESET):
            self.connection.ask_retrying(wire.Reset(jobs=True), wire.Done)
            self.connection.pending.missing.clear()

    def install(self, packages: list[str]) -> dict[str, str]:
        """Adds packages to the running guest. Returns why any variable was lost."""
        from .host import installing

        wanted = requirements.checked(packages)
        self.connection.require_open()
        self.connection.require_no_host_function()
        if not wanted:
            return {}
        line = self.rules.audit.record(self.backend, "install", " ".join(wanted), "allowed")
        with self._installing, line as log:
            log("error")
            plan = self._plan_of_a_donor(requirements.merged(self._plan.spec.packages, wanted))
            spec = plan.spec
            donor, server = placement.connect(plan)

            def start_donor(more: list[str]) -> Connection:
                stricter = dataclasses.replace(spec, packages=[*spec.packages, *more])
                return placement.connect(dataclasses.replace(plan, spec=stricter))[0]

            lost = {}
            with contextlib.closing(donor), self.connection.change(mutations.install(wanted)):
                if self.project:
                    self.project.warn_of_packages(donor, self.limits)
                if not installing.copy_packages(self.connection, donor, self.limits, wanted, start_donor):
                    if self.server and self.server.name:
                        raise UsageError(
                            "These cannot be added to a named session while it is open. "
                            "Close it, and open it again with packages=."
                        )
                    lost = installing.move_session(self.connection, donor, self.limits, self.save)
                    self.server = server
                elif not self.server:  # a server starts its session again as it first did
                    self.connection.start_next_with(spec.packages)
                self._plan = plan
                self.options["packages"] = list(spec.packages)
                live = self.connection.live_packages
                live.installed = requirements.merged(live.installed, wanted)
            log("ok")
        return lost

    # Moving to another guest

    def _plan_of_a_donor(self, packages: Sequence[str]) -> Plan:
        """Plans an empty guest like this one, with covers for what the mounts hold now."""
        mounts = sharing.plan_mounts(sharing.as_paths(self.options["mounts"]), list(self.options["exclude"]))
        spec = dataclasses.replace(self._plan.spec, packages=packages, mounts=mounts)
        return dataclasses.replace(self._plan, backend=self.backend, spec=spec, share=Share())

    def _move_under_new_covers(self, lost: str) -> None:
        """Goes on in a new guest, during a turn. After a failure, only the jobs have ended."""
        from .host import installing
        from .host.saver import VariablesLost

        guest = self.connection
        workspace = guest.workspace
        with contextlib.suppress(Restarted):  # the caller checks again, as that may have been the donor
            self._end_jobs()
            self.files.collect_written()
            donor = placement.connect(self._plan_of_a_donor(self._plan.spec.packages))[0]
            with contextlib.closing(donor):
                try:
                    installing.move_session(guest, donor, self.limits, self._contents.save)
                except VariablesLost:
                    guest.drop_variables()
                    installing.move_session(guest, donor, self.limits, self._contents.save)
            guest.revision += 1
            note = (
                f"The host replaced {lost}, so the session moved to a new sandbox, where that is hidden. "
                "It kept its variables and files. Any marks, threads and processes have ended."
            )
            if guest.workspace != workspace:
                note += f" The working directory is now {guest.workspace}"
            guest.pending.add(PendingNotes(notes=[note]))

    def _end_jobs(self) -> None:
        guest = self.connection
        listed = guest.ask(wire.JobRequest(action="list"), wire.JobReply).jobs[: wire.MAX_LISTED_JOBS]
        if running := [job for job in listed if not job.ending]:
            commands = ", ".join(job_commands.short(job.command) for job in running)
            note = f"These jobs were ended, as they could read a hidden file: {commands}."
            guest.pending.add(PendingNotes(notes=[note]))
            for job in running:
                guest.ask(wire.JobRequest(action="kill", key=job.key), wire.JobReply)

    # Saved states

    def save(self, blocks: "Blocks") -> "SavedState":
        with self.connection.turn():
            self._require_no_pending_loss()
            state = self._contents.save(blocks)
            self._require_no_pending_loss()  # a server tells of one only now
            return state

    def restore(self, state: "SavedState", blocks: "Blocks") -> None:
        """Replaces every variable and file with those of a saved state."""
        self._contents.check(state, blocks)
        with self.connection.turn():
            if persistence := self.connection.persistence:
                persistence.flush()
            with self.connection.change(mutations.RESTORE):
                try:
                    self._contents.restore(state, blocks)
                except BaseException:
                    self.connection.is_down = bool(persistence)  # the half of a state must not be stored
                    raise

    def load(self, state: "SavedState", blocks: "Blocks", reseeds: bool = False) -> None:
        """Puts a saved state into a new sandbox, beside the files that were shared with it."""
        with self.connection.change(mutations.LOAD):
            self._contents.restore(state, blocks, keep_files=True, reseeds=reseeds)

    def flush(self) -> None:
        with self.connection.turn():
            if not self.connection.persistence:
                raise UsageError("This sandbox has no store. Make it with name= and store=, or use save.")
            if self.connection.jobs.is_watching:
                self.connection.note_job_writes()
            self.connection.persistence.flush()

    def close(self, save: bool = True) -> None:
        if self.connection.is_inherited:
            return
        if persistence := self.connection.persistence:
            persistence.close(save)
        self.connection.close()
        for port in self._ports:
            port.close()
        if self._worker:
            self._worker.shutdown(wait=False)
        while self.on_close:
            self.on_close.pop()()

    @functools.cached_property
    def _contents(self) -> "Contents":
        from .host.contents import Contents

        return Contents(self.connection, self.limits)

    def _require_no_pending_loss(self) -> None:
        """Keeps an empty or older session from replacing a good one unnoticed."""
        if (pending := self.connection.pending).loss == "some":
            raise SessionLost(" ".join(pending.in_words()))
        if pending.loss == "all":
            raise SessionLost("The sandbox ended, with its variables and files, since the last call.")
