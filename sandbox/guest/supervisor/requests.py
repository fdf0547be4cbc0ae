"""The supervisor's main loop, and what answers each of the host's requests."""

import errno
import functools
import os
from typing import TYPE_CHECKING

from ...wire import messages as wire
from .. import libraries
from ..linux import processes
from .background import Background
from .calls import CallRunner
from .cases import CaseRunner
from .channel import HostChannel
from .disk import DiskTracker
from .files import Files
from .interpreter import UntrustedCode
from .loop import Loop
from .terminal import Terminal
from .uploads import Uploads

if TYPE_CHECKING:
    from .checkpoints import Checkpoints
    from .jobs import Jobs
    from .streams import GuestStreams

# The host sends these by itself, to see that we live or to save us, so they leave paused work paused.
_AUTOMATIC = (wire.Ping, wire.ListTree, wire.ReadPieces)
# Whoever was sending a file has gone, if one of these comes before its end.
_AFTER_A_TRANSFER = (wire.RunPython, wire.RunShell, wire.Reset, wire.Rewind)


class Supervisor:
    """Answers the host's requests, one at a time. Creating it or serving raises StartError."""

    def __init__(self, config: wire.GuestConfig, programs: UntrustedCode, shares_host_root: bool) -> None:
        self._config = config
        if config.network:
            from . import network

            network.prepare(config, config.network)
        self._loop = Loop()
        self._host = HostChannel(self._loop, self._answer_at_once)
        mounts = [f"{config.workspace}/{mount.name}" for mount in config.mounts]
        self._files = Files(config.workspace, config.writable, mounts)
        self._disk = DiskTracker(config.writable, [*mounts, *config.foreign], config.workspace)
        self._uploads = Uploads(self._files, self._disk, config)
        self._calls = CallRunner(
            self._loop, self._host, config, self._files, self._disk, programs, shares_host_root
        )
        self._terminal = Terminal(self._loop, config, self._calls, lambda: self._jobs)
        self._cases = CaseRunner(self._loop, config, self._calls, self._files, self._disk, programs)
        self._background = Background(self._loop, config, self._calls, lambda: self._end_jobs("unused"))
        if config.network and (broker := self._calls.children.broker):
            connections = network.Network(self._loop, self._streams)
            broker.on_network_call = connections.answer
            self._calls.interpreter.on_replaced = connections.end_all

    def serve(self) -> None:
        self._calls.prove()
        self._host.send(wire.Ready(version=wire.VERSION))
        background = self._background
        requests = self._host.requests
        background.postpone()
        while True:
            background.watch_until(requests)
            if isinstance(request := requests.popleft(), wire.SaveVariables):
                background.let_run()
            elif not isinstance(request, _AUTOMATIC):
                background.resume()
            if isinstance(request, _AFTER_A_TRANSFER):
                self._uploads.drop_draft()
            if self._config.network and isinstance(request, wire.CallRequest):
                from . import network

                network.restore_certificates(self._config, self._config.network)
            self._answer(request)
            self._calls.commit()  # only now, with the reply on its way
            if isinstance(request, wire.CallRequest):
                background.postpone()

    def end_children(self) -> None:
        self._calls.children.protected.clear()
        self._calls.children.keepers.clear()
        self._calls.children.kill()

    def _answer_at_once(self, request: wire.Message) -> None:
        if not isinstance(request, wire.StreamMessage):
            is_watching = isinstance(request, wire.JobRequest) and request.action == "watch"
            if not (is_watching or isinstance(request, wire.MeasureUsage)):
                self._background.note_use()
            return self._answer(request)
        if isinstance(request, wire.OpenStream):
            self._background.note_use()
        self._streams.hear(request)

    def _answer(self, request: wire.Message) -> None:
        try:
            reply = self._reply_to(request)
        except OSError as error:
            reply = _failed(error, request.path if isinstance(request, wire.ReadFile) else None)
        reply.id = request.id
        self._host.send(reply)

    def _reply_to(self, request: wire.Message) -> wire.Message:
        match request:
            case (
                wire.RunPython(case=wire.CaseOptions() as options)
                | wire.RunShell(case=wire.CaseOptions() as options)
            ):
                return self._cases.run(request, options)
            case wire.RunPython():
                return self._calls.python(request)
            case wire.RunShell():
                return self._terminal.run(request)
            case wire.RunHelper() | wire.SaveVariables() | wire.LoadVariables():
                return self._calls.helper(request)
            case wire.JobRequest():
                return self._jobs.answer(request)
            case wire.UseJob():
                return self._jobs.use(request)
            case wire.Reset():
                self._reset(request)
                return wire.Done()
            case wire.MeasureUsage():
                return _usage()
            case wire.Ping():
                return wire.Done()
            case wire.WriteFiles():
                return self._write(request)
            case wire.ReadFile():
                data, size = self._files.read(request.path, request.offset, request.size)
                return wire.FileData(payload=data, whole_size=size)
            case wire.ListFiles():
                return wire.FileList(sizes=self._files.listing())
            case wire.TakeUnreported():
                self._calls.check_while_idle()  # an excess can only be undone while it counts as new
                self._disk.refresh()
                paths, more = self._disk.take_unreported()
                return wire.Unreported(paths=paths, more=more)
            case wire.ListLibraries():
                return wire.Libraries(versions=libraries.versions())
        return self._reply_about_saving(request)

    def _reply_about_saving(self, request: wire.Message) -> wire.Message:
        from . import listing

        match request:
            case wire.MakeCheckpoint():
                return self._checkpoints.make(request)
            case wire.Rewind():
                self._checkpoints.rewind(request.number, lambda: self._end_jobs("rewind"))
                return wire.Done()
            case wire.ReleaseCheckpoint():
                self._checkpoints.release(request.number)
                return wire.Done()
            case wire.ListTree():
                entries, more = listing.list_tree(self._disk, self._config, request)
                return wire.TreeList(entries=entries, more=more, terminal=self._terminal.state)
            case wire.ReadPieces():
                listing.place_pieces(request.pieces, self._config)
                return listing.read_pieces(self._files, request)
            case wire.SetTerminal():
                self._terminal.state = request.state
                return wire.Done()
        return wire.Failed(errno=errno.ENOSYS, reason=f"{type(request).__name__} is not a request")

    @functools.cached_property
    def _streams(self) -> "GuestStreams":
        from .streams import GuestStreams

        return GuestStreams(self._loop, self._config, self._host.send_behind, self._background.wake)

    @functools.cached_property
    def _jobs(self) -> "Jobs":
        from .jobs import Jobs

        return Jobs(self._loop, self._calls, lambda: self._streams)

    def _end_jobs(self, ending: wire.JobEnding) -> None:
        if self._calls.children.keepers:
            self._jobs.end_all(ending)

    @functools.cached_property
    def _checkpoints(self) -> "Checkpoints":
        from .checkpoints import Checkpoints
        from .copies import FileCopies

        return Checkpoints(
            self._calls, self._terminal, FileCopies(self._disk, self._files, self._config.disk)
        )

    def _reset(self, request: wire.Reset) -> None:
        if request.files or request.jobs:
            self._end_jobs("restore" if request.files else "reset")
        self._calls.reset(forget=request.terminal)
        if request.terminal:
            self._terminal.state = wire.TerminalState()
        if request.files:
            from . import listing

            listing.clear(self._config)

    def _write(self, request: wire.WriteFiles) -> wire.Message:
        if not request.pieces:
            self._uploads.drop_draft()
            return wire.Done()
        whole = self._uploads.whole_path
        if any(piece.root for piece in request.pieces):
            from . import listing

            listing.place_pieces(request.pieces, self._config)
        self._disk.refresh()
        freed = sum(self._disk.cost(whole(path)) for path in request.replaces)
        if self._disk.used - freed + request.needs > self._config.disk:
            raise OSError(errno.ENOSPC, "No room")
        data = memoryview(request.payload)
        written = []
        try:
            for piece in request.pieces:
                self._uploads.write(piece, data[: piece.size])
                written.append(piece.path)
                data = data[piece.size :]
        except OSError as error:
            return _failed(error, piece.path)
        finally:
            self._disk.accept(map(whole, written))  # the user's own files are no call's work
        return wire.Done()


def _usage() -> wire.UsageMeasured:
    found = processes.descendants(os.getpid())
    # Parents first: a child that is reaped meanwhile is then missed, and not counted twice.
    seconds = processes.reaped_seconds(os.getpid())
    seconds += sum(processes.reaped_seconds(each.pid) + processes.cpu_seconds(each.pid) for each in found)
    return wire.UsageMeasured(cpu_seconds=seconds, memory_bytes=processes.memory(found, ()))


def _failed(error: OSError, path: str | None) -> wire.Failed:
    return wire.Failed(errno=error.errno or errno.EIO, reason=error.strerror or "", path=path)
