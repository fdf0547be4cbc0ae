"""Moves a session between a guest and a place for blocks. The host never opens the bytes."""

import contextlib
import functools
import importlib.util
import json
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import SandboxError
from ..limits import Limits
from ..text import printable
from ..wire import messages as wire
from ..wire.records import checked
from . import saved
from .connection import Connection
from .observation import describe_stop
from .saved import Blocks, SavedBytes, SavedEntry, SavedState
from .sharing import disk_cost
from .transfer import framefuls, sound


class _NotDone(SandboxError):
    """The interpreter did not get through saving or loading."""


class VariablesLost(_NotDone):
    """The interpreter ended with no standby to take over, so there are no variables to save."""


class Restored(NamedTuple):
    """How a restored session differs from the one that was saved."""

    missing: dict[str, str]  # why each variable is absent
    left_out: list[str]  # what else is absent, each as a noun phrase


@functools.cache
def _library() -> bytes:
    """cloudpickle's source. Only the guest runs it."""
    spec = importlib.util.find_spec("cloudpickle")
    if not spec or not spec.origin:
        raise SandboxError("cloudpickle is not installed. Install Sandcell again, with its dependencies.")
    return Path(spec.origin).with_name("cloudpickle.py").read_bytes()


def _keep(blocks: Blocks, data: bytes) -> str:
    if not blocks.has(name := saved.name_of(data)):
        blocks.put(name, data)
    return name


def _fetch(blocks: Blocks, name: str) -> bytes:
    try:
        if saved.name_of(data := blocks.get(name)) == name:
            return data
    except (KeyError, FileNotFoundError):
        pass
    except OSError as error:
        raise SandboxError(f"The saved session cannot be read now ({error}). Try again.") from None
    raise saved.damaged("a block is missing, or is not what was saved")


def verify(state: SavedState, blocks: Blocks) -> None:
    """Reads every block. Raises StateDamaged, or SandboxError if one cannot be read now."""
    sizes = {name: len(_fetch(blocks, name)) for name in saved.block_names(state)}
    if any(sum(sizes[name] for name in each.blocks) != each.size for each in saved.contents(state)):
        raise saved.damaged("a size does not fit its blocks")


def _reasons(given: Any) -> dict[str, str]:
    reasons: dict[str, str] = checked(given, Mapping[str, str])
    return {name: printable(reason[:300]) for name, reason in reasons.items() if name.isidentifier()}


class Saver:
    """Use it during a turn. Its methods raise SandboxError."""

    def __init__(self, guest: Connection, limits: Limits, seconds: float = 300) -> None:
        self._guest, self._limits = guest, limits
        self._seconds = max(limits.timeout, seconds)
        self._read_before: dict[tuple[str, str], SavedBytes] = {}  # by path and stamp

    def save(self, blocks: Blocks, withheld: Sequence[str]) -> SavedState:
        state = self.save_variables(blocks)
        try:
            state.entries, state.terminal = self._save_files(blocks)
        except OSError as error:
            raise SandboxError(
                f"The files changed while they were being saved ({error}). Save again."
            ) from None
        state.withheld = list(withheld)
        saved.check(state)
        return state

    def restore(self, state: SavedState, blocks: Blocks, keep_files: bool) -> Restored:
        """Puts the state into the guest. A caller whose session has anything to lose calls `verify` first."""
        saved.require_room(state, self._limits)
        if not all(map(blocks.has, saved.block_names(state))):
            raise saved.damaged("a block is missing")
        if not keep_files:
            self._guest.persist(lambda: self._guest.ask(wire.Reset(files=True), wire.Done))
        sizes = {entry.path: entry.content.size if entry.content else 0 for entry in state.entries}
        try:
            self._guest.files.send(_pieces(state.entries, blocks), sizes)
        except OSError as error:
            raise SandboxError(f"Cannot restore {error.filename or 'the files'}: {error.strerror}.") from None
        self._guest.ask(wire.SetTerminal(state=state.terminal), wire.Done)
        return self.load_variables(state, blocks)

    def save_variables(self, blocks: Blocks) -> SavedState:
        kept: list[tuple[str, int]] = []
        room = 2 * self._limits.memory_mb << 20  # a first attempt may fail part of the way

        def take(question: wire.Question) -> None:
            nonlocal room
            self._guest.channel.send(wire.Answer(ticket=question.ticket, body=wire.Done()))
            room -= disk_cost(len(question.payload))
            if room < 0 or not 0 < len(question.payload) <= wire.BLOCK_SIZE:
                raise _NotDone("The variables are too large to save. Delete some, or raise memory_mb.")
            kept.append((_keep(blocks, question.payload), len(question.payload)))

        said = self._run(wire.SaveVariables(payload=_library(), timeout=self._seconds), take, "saved")
        try:
            streams = [[kept[number] for number in stream] for stream in said["streams"]]
            return SavedState(
                version=saved.VERSION,
                entries=[],
                names=checked(said["names"], Sequence[str]),
                streams=[
                    SavedBytes(size=sum(n for _, n in s), blocks=[name for name, _ in s]) for s in streams
                ],
                missing=_reasons(said["missing"]),
                path=checked(said["path"], Sequence[str]),
                terminal=wire.TerminalState(),
                withheld=[],
                already_missing=checked(said["already_missing"], Sequence[str]),
            )
        except (LookupError, TypeError, ValueError):
            raise _NotDone(
                "The variables could not be saved: the interpreter's account makes no sense."
            ) from None

    def load_variables(self, state: SavedState, blocks: Blocks) -> Restored:
        """Loads the variables into an interpreter that has run nothing."""
        names = [name for stream in state.streams for name in stream.blocks]
        numbers = iter(range(len(names)))
        streams = [[next(numbers) for _ in stream.blocks] for stream in state.streams]

        def give(question: wire.Question) -> None:
            number = question.body.number if isinstance(question.body, wire.GetBlock) else -1
            if not 0 <= number < len(names):
                raise _NotDone("The variables could not be loaded: the interpreter asked for no known block.")
            data = _fetch(blocks, names[number])
            self._guest.channel.send(wire.Answer(ticket=question.ticket, body=wire.Done(), payload=data))

        missing = _reasons(dict(state.missing))
        left_out = [printable(each[:300]) for each in state.left_out[:20]]
        request = wire.LoadVariables(
            payload=_library(),
            names=state.names,
            streams=streams,
            missing=missing,
            path=state.path,
            timeout=self._seconds,
        )
        try:
            return Restored(_reasons(self._run(request, give, "loaded")), left_out)
        except (_NotDone, ValueError) as error:  # the files are there all the same
            request.missing = missing = missing | dict.fromkeys(state.names, str(error))
        request.names, request.streams = [], []
        self._guest.ask(wire.Reset(terminal=False), wire.Done)
        self._run(request, give, "loaded")
        return Restored(missing, left_out)

    def _run(self, request: wire.Call, on_question: Any, done: str) -> Any:
        ended = self._guest.ask(request, wire.HelperEnded, on_question)
        reason = "It gave no result."
        if ended.stop:
            reason = describe_stop(ended.stop, self._limits, request.timeout)
        elif ended.finished and ended.finished.error:
            reason = printable(ended.finished.error.head[:300])
        else:
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(ended.payload)
        failure = VariablesLost if ended.stop and ended.stop.state == "lost" else _NotDone
        raise failure(f"The variables could not be {done}. {reason}")

    def _save_files(self, blocks: Blocks) -> tuple[list[SavedEntry], wire.TerminalState]:
        entries: list[SavedEntry] = []
        wanted: list[tuple[wire.Piece, list[str]]] = []
        known: dict[tuple[str, str], SavedBytes] = {}
        room, page = self._limits.disk_mb << 20, None
        while not page or (page.more and page.entries):
            page = self._guest.ask(wire.ListTree(after=page.entries[-1].path if page else ""), wire.TreeList)
            for each in page.entries:
                entry = SavedEntry(path=each.path, mode=each.mode, modified_ns=each.modified_ns)
                kind = each.mode & 0o170000
                if (room := room - disk_cost(max(each.size, 0) * (kind == stat.S_IFREG))) < 0:
                    raise OSError("they have outgrown disk_mb")
                if kind == stat.S_IFLNK:
                    entry.target = each.target
                elif kind == stat.S_IFREG:
                    entry.content = self._read_before.get((each.path, each.stamp))
                    if not (entry.content and all(map(blocks.has, entry.content.blocks))):
                        entry.content = SavedBytes(size=each.size, blocks=(names := list[str]()))
                        for offset in range(0, each.size, wire.BLOCK_SIZE):
                            size = min(wire.BLOCK_SIZE, each.size - offset)
                            wanted.append((wire.Piece(path=each.path, offset=offset, size=size), names))
                    if each.stamp:
                        known[each.path, each.stamp] = entry.content
                elif kind != stat.S_IFDIR:  # a pipe or a socket holds nothing
                    continue
                entries.append(entry)
        self._read(wanted, blocks)
        self._read_before = known
        return entries, page.terminal

    def _read(self, wanted: list[tuple[wire.Piece, list[str]]], blocks: Blocks) -> None:
        batches = list(framefuls(wanted, lambda each: each[0].size))
        requests = (wire.ReadPieces(pieces=[piece for piece, _ in batch]) for batch in batches)
        for batch, reply in zip(batches, self._guest.ask_all(requests, wire.FileData), strict=True):
            if len(data := sound(reply).payload) != sum(piece.size for piece, _ in batch):
                raise OSError("one has become shorter")
            offset = 0
            for piece, names in batch:
                names.append(_keep(blocks, data[offset : (offset := offset + piece.size)]))


def _pieces(entries: Sequence[SavedEntry], blocks: Blocks) -> Iterator[tuple[wire.Piece, bytes]]:
    # Folders come last: a file put into one would change its time, and it may be read-only.
    folders = [entry for entry in entries if stat.S_ISDIR(entry.mode)]
    for entry in [entry for entry in entries if not stat.S_ISDIR(entry.mode)] + folders[::-1]:
        content, offset = entry.content or SavedBytes(size=0, blocks=[]), 0
        for name in content.blocks:
            data = _fetch(blocks, name)
            if offset + len(data) > content.size:
                break
            yield wire.Piece(path=entry.path, offset=offset, size=len(data)), data
            offset += len(data)
        if offset != content.size:
            raise saved.damaged("a size does not fit its blocks")
        last = wire.Piece(path=entry.path, offset=offset, mode=entry.mode & 0o777, target=entry.target)
        last.is_folder, last.accessed_ns = stat.S_ISDIR(entry.mode), entry.modified_ns
        last.modified_ns = entry.modified_ns
        yield last, b""
