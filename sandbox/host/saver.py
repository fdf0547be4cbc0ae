"""Moves a session between a guest and a place for blocks. The host never opens the bytes."""

import contextlib
import functools
import importlib.util
import json
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import LimitExceeded, RestoreFailed, SandboxError, SaveFailed, SessionLost
from ..guest.libraries import IN_TEMPLATES
from ..limits import Limits
from ..text import printable
from ..wire import messages as wire
from ..wire.records import checked
from . import saved
from .archive import Archive
from .channel import ChannelClosed
from .connection import Connection, OnQuestion
from .observation import describe_stop
from .saved import Blocks, SavedBytes, SavedEntry, SavedState
from .sharing import disk_cost
from .snapshot import Snapshot, mappable
from .transfer import framefuls, sound

_MAX_PHRASES = 20


class _NotLoaded(RestoreFailed):
    """The interpreter did not get through loading."""


class VariablesLost(SessionLost):
    """The interpreter ended with no standby to take over, so there are no variables to save."""


class _DoesNotFit(_NotLoaded):
    """The interpreter met the memory limit."""


class _Stopped(_NotLoaded):
    """The interpreter crashed, or ran out of time."""


class _FilesChanged(Exception):
    """The guest's files could not be read as they were listed."""


class _Block(NamedTuple):
    name: str
    size: int
    fingerprint: str


class Restored(NamedTuple):
    """How a restored session differs from the one that was saved."""

    missing: dict[str, str]  # why each variable is absent
    left_out: list[str]  # what else is absent, each as a noun phrase


@functools.cache
def pickling_library() -> bytes:
    """Returns cloudpickle's source. Only the guest runs it."""
    spec = importlib.util.find_spec("cloudpickle")
    if not spec or not spec.origin:
        raise SaveFailed("cloudpickle is not installed. Install Sandcell again, with its dependencies.")
    return Path(spec.origin).with_name("cloudpickle.py").read_bytes()


def _keep(blocks: Blocks, data: bytes) -> str:
    if not blocks.has(name := saved.name_of(data)):
        blocks.put(name, data)
    return name


def _fetch(blocks: Blocks, name: str) -> bytes:
    is_ours = isinstance(blocks, Snapshot) and blocks.holds(name)
    return blocks.get(name) if is_ours else saved.fetch(blocks, name)


def _keep_variables(blocks: Blocks, put: wire.PutBlock, data: bytes) -> str:
    return blocks.add(data) if put.is_mappable and isinstance(blocks, Snapshot) else _keep(blocks, data)


def verify(state: SavedState, blocks: Blocks) -> None:
    """Reads every block. Raises StateDamaged, or SandboxError if one cannot be read now."""
    sizes = {name: len(_fetch(blocks, name)) for name in saved.block_names(state)}
    if any(sum(sizes[name] for name in each.blocks) != each.size for each in saved.contents(state)):
        raise saved.damaged("a size does not fit its blocks")


def _reasons(given: Any) -> dict[str, str]:
    reasons: dict[str, str] = checked(given, Mapping[str, str])
    return {name: printable(reason[:300]) for name, reason in reasons.items() if name.isidentifier()}


def _phrases(given: Any) -> list[str]:
    phrases = list(dict.fromkeys(printable(each[:300]) for each in checked(list(given), Sequence[str])))
    more = len(phrases) - _MAX_PHRASES
    return [*phrases[:_MAX_PHRASES], f"{more:,} more"] if more > 1 else phrases


class Saver:
    """Saves and loads one guest, during a turn. It raises SandboxError, or whatever the blocks raise.

    If it `insists`, a load that is stopped gives up variables only after a second try with as much memory as
    the state was saved with. That is for a session whose next save would replace the state.
    """

    def __init__(
        self, guest: Connection, limits: Limits, seconds: float = 300, insists: bool = False
    ) -> None:
        self._guest = guest
        self._limits = limits
        self._insists = insists
        self._seconds = max(limits.timeout, seconds)
        self._read_before: dict[tuple[int, str, str], SavedBytes] = {}  # by root, path and stamp
        self._key = os.urandom(16).hex()
        # The last save's blocks, by the guest's fingerprints. So it can name only what it has sent itself.
        self._sent_before: dict[str, _Block] = {}

    def save(self, blocks: Blocks, withheld: Sequence[str]) -> SavedState:
        state = self.save_variables(blocks)
        try:
            self._save_files(state, blocks)
        except _FilesChanged as error:
            raise SaveFailed(
                f"The files changed while they were being saved ({error}). Save again."
            ) from None
        state.withheld = list(withheld)
        state.memory_mb = self._limits.memory_mb
        saved.check(state)
        return state

    def restore(self, state: SavedState, blocks: Blocks, keep_files: bool, reseeds: bool = False) -> Restored:
        """Puts the state into the guest. A caller whose session has anything to lose calls `verify` first."""
        saved.require_room(state, self._limits)
        if not all(map(blocks.has, saved.block_names(state))):
            raise saved.damaged("a block is missing")
        if not keep_files:
            self._guest.ask_retrying(wire.Reset(files=True), wire.Done)
        try:
            for root, tree in enumerate(saved.trees(state)):
                # Only in the workspace can a file replace another, and so free its room.
                start = f"/{root}/" if root else ""
                sizes = {start + entry.path: entry.content.size if entry.content else 0 for entry in tree}
                self._guest.files.send(_pieces(tree, root, blocks), sizes)
        except OSError as error:
            raise RestoreFailed(
                f"Cannot restore {error.filename or 'the files'}: {error.strerror}."
            ) from None
        self._guest.ask(wire.SetTerminal(state=state.terminal), wire.Done)
        return self.load_variables(state, blocks, reseeds)

    def save_variables(self, blocks: Blocks) -> SavedState:
        known = [block for block in self._sent_before.values() if blocks.has(block.name)]
        kept = dict(enumerate(known))
        names: set[str] = set()
        failures: list[Exception] = []
        room = 4 * self._limits.memory_mb << 20  # an attempt may fail part of the way

        def take(question: wire.Question) -> None:
            nonlocal room
            self._guest.channel.send(wire.HostAnswer(ticket=question.ticket, body=wire.Done()))
            size = len(question.payload)
            if room < 0 or not isinstance(question.body, wire.PutBlock) or not 0 < size <= wire.BLOCK_SIZE:
                raise SaveFailed("The variables are too large to save. Delete some, or raise memory_mb.")
            try:
                name = "" if failures else _keep_variables(blocks, question.body, question.payload)
            except Exception as error:  # raised once the guest has finished, so that it need not be stopped
                failures.append(error)
                name = ""
            room -= disk_cost(0 if name in names else size)
            names.add(name)
            kept[question.body.number] = _Block(name, size, question.body.fingerprint[:64])

        request = wire.SaveVariables(
            payload=pickling_library(),
            timeout=self._seconds,
            key="" if isinstance(blocks, Snapshot | Archive) else self._key,  # no later save goes there
            known=[block.fingerprint for block in known],
        )
        try:
            said, ended = self._run(request, take, "saved")
        finally:
            if failures:
                raise failures[0]
        try:
            streams = [[kept[number] for number in stream] for stream in said["streams"]]
            if request.key:  # a fork or a file in between must not make the store's next save a whole one
                self._sent_before = {
                    block.fingerprint: block for stream in streams for block in stream if block.fingerprint
                }
            programs = [f"the child process {name}" for name in ended.programs]
            return SavedState(
                version=saved.VERSION,
                entries=[],
                names=checked(said["names"], Sequence[str]),
                streams=[
                    SavedBytes(size=sum(each.size for each in stream), blocks=[each.name for each in stream])
                    for stream in streams
                ],
                missing=_reasons(said["missing"]),
                path=[],
                terminal=wire.TerminalState(),
                withheld=[],
                already_missing=checked(said["already_missing"], Sequence[str]),
                left_out=_phrases([*programs, *said["left_out"]]),
                libraries=[name for name in IN_TEMPLATES if name in said["libraries"]],
            )
        except (LookupError, TypeError, ValueError):
            raise SaveFailed(
                "The variables could not be saved: the interpreter's account makes no sense."
            ) from None

    def load_variables(self, state: SavedState, blocks: Blocks, reseeds: bool = False) -> Restored:
        """Loads the variables into an interpreter that has run nothing. A local one maps large buffers."""
        if not self._guest.channel.is_local:
            return self._load_variables(state, blocks, reseeds)
        with mappable(state, blocks) as (state, blocks):
            return self._load_variables(state, blocks, reseeds)

    def _load_variables(self, state: SavedState, blocks: Blocks, reseeds: bool) -> Restored:
        snapshot = blocks if isinstance(blocks, Snapshot) and self._guest.channel.is_local else None
        mapped = snapshot.places_of(state) if snapshot else {}
        sent = [() if number in mapped else stream.blocks for number, stream in enumerate(state.streams)]
        names = [name for stream in sent for name in stream]
        numbers = iter(range(len(names)))
        streams = [[next(numbers) for _ in stream] for stream in sent]

        def give(question: wire.Question) -> None:
            number = question.body.number if isinstance(question.body, wire.GetBlock) else -1
            if not 0 <= number < len(names):
                raise _NotLoaded(
                    "The variables could not be loaded: the interpreter asked for no known block."
                )
            data = _fetch(blocks, names[number])
            self._guest.channel.send(wire.HostAnswer(ticket=question.ticket, body=wire.Done(), payload=data))

        request = wire.LoadVariables(
            payload=pickling_library(),
            names=state.names,
            streams=streams,
            missing=_reasons(dict(state.missing)),
            path=state.path,
            version=state.version,
            timeout=self._seconds,
            mapped=list(mapped.values()),
            reseeds=reseeds,
        )
        may_give_up = not self._insists
        while True:
            if snapshot and mapped:
                with contextlib.suppress(ChannelClosed):  # the request meets the same end, and sees to it
                    self._guest.channel.send_descriptor(snapshot.sealed())
            try:
                return self._load(request, give, state)
            except _NotLoaded as error:  # the files are there all the same
                if not request.streams:
                    raise
                is_worth_a_try = state.version > 1 and request.without_largest < len(state.names)
                if not may_give_up:
                    if self._limits.memory_mb < (had := state.memory_mb or Limits().memory_mb):
                        raise LimitExceeded(
                            f"{error} The session is whole in the store. "
                            f"Try again with memory_mb (--memory-mb) at {had:,}, as when it was saved."
                        ) from None
                    may_give_up = True
                elif isinstance(error, _DoesNotFit) and is_worth_a_try:
                    request.without_largest = 2 * request.without_largest or 1
                elif isinstance(error, _Stopped) and not request.with_trials:
                    request.with_trials = True
                else:
                    request.missing = {**request.missing, **dict.fromkeys(state.names, str(error))}
                    request.names = []
                    request.streams = []
            self._guest.ask(wire.Reset(terminal=False), wire.Done)

    def _load(self, request: wire.LoadVariables, give: OnQuestion, state: SavedState) -> Restored:
        said, _ = self._run(request, give, "loaded")
        try:
            left_out = [*state.left_out, *said["left_out"]]
            if state.streams and not request.streams:
                left_out.append("the imports and the libraries' settings")
            return Restored(_reasons(said["missing"]), _phrases(left_out))
        except (LookupError, TypeError, ValueError):
            raise _NotLoaded(
                "The variables could not be loaded: the interpreter's account makes no sense."
            ) from None

    def _run(
        self, request: wire.CallRequest, on_question: OnQuestion, done: str
    ) -> tuple[Any, wire.HelperEnded]:
        ended = self._guest.ask(request, wire.HelperEnded, on_question)
        reason = "It gave no result."
        is_save = isinstance(request, wire.SaveVariables)
        failure: type[SandboxError] = SaveFailed if is_save else _NotLoaded
        if stop := ended.stop:
            reason = describe_stop(stop, self._limits, request.timeout)
            if is_save:
                failure = VariablesLost if stop.state == "lost" else SaveFailed
            elif stop.cause == "memory":
                failure = _DoesNotFit
            elif stop.cause in ("crashed", "timeout"):
                failure = _Stopped
            elif stop.cause == "interrupted":  # by a server, which is no fault of the variables
                failure = RestoreFailed
        elif ended.finished and ended.finished.error:
            reason = printable(ended.finished.error.head[:300])
        else:
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(ended.payload), ended
        raise failure(f"The variables could not be {done}. {reason}")

    def _save_files(self, state: SavedState, blocks: Blocks) -> None:
        trees: list[list[SavedEntry]] = [[] for _ in saved.trees(state)]
        wanted: list[tuple[wire.Piece, list[str]]] = []
        known: dict[tuple[int, str, str], SavedBytes] = {}
        linked: dict[tuple[int, int], SavedEntry] = {}  # by root and inode
        pipes = []
        room = self._limits.disk_mb << 20
        for root, each in self._listing(state):
            entry = SavedEntry(path=each.path, mode=each.mode, modified_ns=each.modified_ns)
            kind = each.mode & 0o170000
            if (room := room - disk_cost(max(each.size, 0) if kind == stat.S_IFREG else 0)) < 0:
                raise _FilesChanged("they have outgrown disk_mb")
            if kind == stat.S_IFLNK:
                entry.target = each.target
            elif kind == stat.S_IFREG and (first := linked.get((root, each.inode))):
                entry.content = first.content
                entry.same_as = first.path
            elif kind == stat.S_IFREG:
                entry.content = self._read_before.get((root, each.path, each.stamp))
                if not (entry.content and all(map(blocks.has, entry.content.blocks))):
                    entry.content = SavedBytes(size=each.size, blocks=(names := list[str]()))
                    for offset in range(0, each.size, wire.BLOCK_SIZE):
                        size = min(wire.BLOCK_SIZE, each.size - offset)
                        wanted.append(
                            (wire.Piece(path=each.path, root=root, offset=offset, size=size), names)
                        )
                if each.stamp:
                    known[root, each.path, each.stamp] = entry.content
                if each.inode:
                    linked[root, each.inode] = entry
            elif kind != stat.S_IFDIR:
                pipes += [f"the pipe or socket {each.path}"] if not root else []
                continue
            trees[root].append(entry)
        self._read(wanted, blocks)
        self._read_before = known
        state.entries, state.temporary, state.shared_memory = trees
        state.left_out = _phrases([*state.left_out, *pipes])

    def _listing(self, state: SavedState) -> Iterator[tuple[int, wire.TreeEntry]]:
        """Yields each writable folder's entries with its number, and notes the terminal's state."""
        roots = range(len(saved.trees(state)))
        firsts = list(
            self._guest.ask_all([wire.ListTree(after="", root=root) for root in roots], wire.TreeList)
        )
        try:
            for root, page in enumerate(map(sound, firsts)):
                state.terminal = page.terminal
                yield from ((root, each) for each in page.entries)
                while page.more and page.entries:
                    page = self._guest.ask(
                        wire.ListTree(after=page.entries[-1].path, root=root), wire.TreeList
                    )
                    yield from ((root, each) for each in page.entries)
        except OSError as error:
            raise _FilesChanged(error) from None

    def _read(self, wanted: list[tuple[wire.Piece, list[str]]], blocks: Blocks) -> None:
        batches = list(framefuls(wanted, lambda each: each[0].size))
        requests = (wire.ReadPieces(pieces=[piece for piece, _ in batch]) for batch in batches)
        for batch, reply in zip(batches, self._guest.ask_all(requests, wire.FileData), strict=True):
            if isinstance(reply, OSError):
                raise _FilesChanged(reply)
            if len(data := reply.payload) != sum(piece.size for piece, _ in batch):
                raise _FilesChanged("one has become shorter")
            offset = 0
            for piece, names in batch:
                names.append(_keep(blocks, data[offset : (offset := offset + piece.size)]))


def _pieces(entries: Sequence[SavedEntry], root: int, blocks: Blocks) -> Iterator[tuple[wire.Piece, bytes]]:
    # Folders come last: a file put into one would change its time, and it may be read-only.
    folders = [entry for entry in entries if stat.S_ISDIR(entry.mode)]
    for entry in [entry for entry in entries if not stat.S_ISDIR(entry.mode)] + folders[::-1]:
        if entry.same_as is not None:
            yield wire.Piece(path=entry.path, root=root, same_as=entry.same_as), b""
            continue
        content = entry.content or SavedBytes(size=0, blocks=[])
        offset = 0
        for name in content.blocks:
            data = _fetch(blocks, name)
            if offset + len(data) > content.size:
                break
            yield wire.Piece(path=entry.path, root=root, offset=offset, size=len(data)), data
            offset += len(data)
        if offset != content.size:
            raise saved.damaged("a size does not fit its blocks")
        last = wire.Piece(
            path=entry.path, root=root, offset=offset, mode=entry.mode & 0o777, target=entry.target
        )
        last.is_folder = stat.S_ISDIR(entry.mode)
        last.accessed_ns = entry.modified_ns
        last.modified_ns = entry.modified_ns
        yield last, b""
