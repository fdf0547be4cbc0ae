"""Runs one case of a judged program, and leaves the sandbox as the case found it, or says that it is not."""

import contextlib
import os
import stat
from collections.abc import Callable

from ...wire.messages import (
    CASE_OUTCOMES,
    MAX_CASE_OUTPUT,
    PROGRAM_FILE,
    CallEnded,
    CaseEnded,
    CaseOptions,
    CaseOutcome,
    Cause,
    Finished,
    GuestConfig,
    Piece,
    RunPython,
    RunShell,
    Stop,
    TerminalState,
)
from ..linux import kernel
from . import case_starter, listing
from .calls import CallRunner, Check
from .capture import Capture, WholeCapture
from .case_clock import CaseClock
from .disk import DiskTracker
from .files import Files, write_at
from .interpreter import UntrustedCode
from .loop import Loop
from .starter import Starter


class CaseRunner:
    """Runs cases, each in a new process. It is meant for a sandbox that runs nothing else."""

    def __init__(
        self,
        loop: Loop,
        config: GuestConfig,
        calls: CallRunner,
        files: Files,
        disk: DiskTracker,
        programs: UntrustedCode,
    ) -> None:
        self._loop = loop
        self._config = config
        self._calls = calls
        self._files = files
        self._disk = disk
        self._programs = programs
        self._path = f"{config.workspace}/{PROGRAM_FILE}"
        self._starter: Starter | None = None
        self._source = b""  # of the program that the starter has
        self._is_written = False

    def run(self, request: RunPython | RunShell, options: CaseOptions) -> CaseEnded:
        calls = self._calls
        starter = self._prepare(request.code, options) if isinstance(request, RunPython) else None
        restore = self._note_folders(options)
        stdout = WholeCapture(self._loop, MAX_CASE_OUTPUT)
        output = [stdout, Capture(self._loop, self._config.output_chars, lambda text: False)]
        clock = CaseClock(self._loop, calls.meter, calls.watchdog, options.seconds, self._config.memory)

        def check() -> "Cause | None":
            clock.tick(calls.is_paused)
            if stdout.has_overflowed:
                return "output"
            return "timeout" if clock.must_stop() else None

        if isinstance(request, RunShell):
            report = self._run_bash(request, output, check)
        else:
            assert starter
            report = self._run_python(starter, request, options, output, check)
        ended = CaseEnded(**vars(report))
        # The limits are judged again on the final figures, so that the moment of a reading decides nothing.
        if calls.meter.peak_bytes > self._config.memory:
            ended.stop = Stop(cause="memory")
        elif not ended.stop and (stdout.has_overflowed or clock.is_over):
            ended.stop = Stop(cause="output" if stdout.has_overflowed else "timeout")
        ended.payload = stdout.data(self._config.output_chars if ended.stop else MAX_CASE_OUTPUT)
        if starter:
            ended.outcome = _outcome_of(starter)
        if not restore():
            ended.is_spent = True
        return ended

    def _prepare(self, code: str, options: CaseOptions) -> Starter:
        """Writes the program's file, and returns its starter."""
        source = code.encode(errors="surrogatepass")
        if not self._starter:
            self._starter = self._calls.add_starter(self._serve, self._calls.interpreter.questions_fd)
        if source != self._source or not self._is_written:
            self._files.write(Piece(path=PROGRAM_FILE, size=len(source)), memoryview(source))
            self._disk.accept([self._path])
            self._is_written = True
        # A case's own file may stand in for a module that the starter has imported ahead.
        if source != self._source or options.keeps_files:
            self._starter.retire()
            self._source = source
        return self._starter

    def _serve(self) -> None:
        case_starter.serve(self._config, lambda: self._programs.script(self._source))

    def _run_python(
        self, starter: Starter, request: RunPython, options: CaseOptions, output: list[Capture], check: Check
    ) -> CallEnded:
        with contextlib.ExitStack() as closing:
            for capture in output:
                closing.callback(capture.close)
            # A file, as programs ask for its size. The payload goes, or a new starter would keep a copy.
            stdin = _file_with(vars(request).pop("payload", b""), closing)
            encoded = _file_with(case_starter.encode_case(options.test), closing)
            streams = [stdin, *(capture.write_fd for capture in output)]
            code, stop = self._calls.in_new_process(
                request, lambda: starter.start(encoded, streams, 0), starter.exit_code, check
            )
            finished = Finished(status="error" if code else "ok", exit_code=code)
            return self._calls.report(finished, stop, output)

    def _run_bash(self, request: RunShell, output: list[Capture], check: Check) -> CallEnded:
        from .command import Command

        command = Command(self._loop, self._config, self._calls, request, output)
        try:
            return command.run(TerminalState(), check)[0]
        finally:
            command.close()

    def _note_folders(self, options: CaseOptions) -> Callable[[], bool]:
        """Returns a function that puts the writable folders back as they are now, and says if it could."""
        disk = self._disk
        disk.refresh()
        refreshes = disk.busy_refreshes
        is_bare = all(path == self._path or path in disk.roots for path in disk.entries)
        statuses = [os.stat(root) for root in disk.roots]

        def restore() -> bool:
            disk.refresh()
            if disk.busy_refreshes == refreshes:
                return True
            self._is_written = False
            if options.keeps_files or not is_bare:  # only the host has what the files were
                return False
            listing.clear(self._config)
            for root, status in zip(disk.roots, statuses, strict=True):
                os.chmod(root, stat.S_IMODE(status.st_mode))
                os.utime(root, ns=(status.st_atime_ns, status.st_mtime_ns))
            return True

        return restore


def _file_with(data: bytes, closing: contextlib.ExitStack) -> int:
    """Returns a descriptor of a file with no name that holds `data`. Raises OSError."""
    fd = kernel.memfd_create("input")
    closing.callback(os.close, fd)
    write_at(fd, memoryview(data), 0)
    return fd


def _outcome_of(starter: Starter) -> CaseOutcome:
    return CASE_OUTCOMES[starter.note] if starter.note < len(CASE_OUTCOMES) else "unknown"
