"""Keeps the warm processes from which local sandboxes are forked, for as long as they are of use."""

import contextlib
import copy
import errno
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from ... import forks
from ...errors import CannotStart
from ...guest.libraries import IN_TEMPLATES
from ...guest.linux import descriptors, processes
from ...guest.linux.trees import remove_tree
from ...text import printable
from ...wire.frames import FrameError, FrameReader, encode
from ...wire.messages import (
    SUBTEMPLATE,
    CannotPreload,
    FilesystemConfig,
    Forked,
    GuestConfig,
    StartFailed,
    TemplateConfig,
    TemplateReady,
)
from ..booting import await_message, boot
from ..jail import PRELOAD_SECONDS, START_SECONDS, NoMounts, Spec
from .processes import ForkedJail, LocalJail, StartedJail

_LINGER_SECONDS = 2.0  # after its last sandbox, for a program that opens one after another
_ANSWER_SECONDS = 20
_MAX_SUBTEMPLATES = 4
_Jail = TypeVar("_Jail", bound=LocalJail)
_log = logging.getLogger("sandcell")


class NoBoundary(CannotStart):
    """The template works, but the kernel gives its forks no namespaces."""


def _configure(start: Callable[[], _Jail], config: TemplateConfig) -> tuple[_Jail, TemplateReady]:
    """Starts a template, and again without each module that it cannot hold. Raises SandboxError."""
    while True:
        jail = start()
        try:
            jail.send(encode(config), START_SECONDS)
            answer = await_message(jail, PRELOAD_SECONDS if config.preload else START_SECONDS)
        except (OSError, EOFError, FrameError) as error:
            answer = (
                CannotPreload(name=config.preload[-1]) if config.preload else StartFailed(reason=str(error))
            )
        except BaseException:
            jail.close()
            raise
        if isinstance(answer, TemplateReady):
            return jail, answer
        jail.close()
        if isinstance(answer, StartFailed):
            kind = NoMounts if answer.for_a_mount else CannotStart
            raise kind(f"The sandbox did not start: {jail.error_output() or printable(answer.reason)}")
        assert isinstance(answer, CannotPreload)
        _log.info("A template cannot hold %s, so each sandbox imports it.", answer.name)
        config.preload = [name for name in config.preload if name != answer.name]


class _TemplateProcess:
    """One life of a template, with its subtemplates. Raises SandboxError."""

    def __init__(self, start: Callable[[], StartedJail], config: TemplateConfig) -> None:
        def start_and_boot() -> StartedJail:
            boot(jail := start())
            return jail

        jail, answer = _configure(start_and_boot, config)
        self._config = config
        # By their libraries, with the most recently used at the end.
        self._subtemplates: dict[tuple[str, ...], ForkedJail] = {}
        self._subtemplates_lock = threading.Lock()
        self.jail = jail
        self.host_folder = answer.host_folder
        self._pid = answer.pid
        self._forks: set[ForkedJail] = set()

    def end(self) -> None:
        while self._subtemplates:
            _end_subtemplate(self._subtemplates.popitem()[1])
        if not self.jail.has_ended():  # closing a jail that does not answer would end its sandboxes too
            processes.kill([self._pid])
        self.jail.close()
        self._tidy()

    def _tidy(self) -> None:
        """Removes the template's folder, once both it and its sandboxes have ended."""
        if self.host_folder and self.jail.channel.fileno() < 0 and not self._forks:
            with contextlib.suppress(FileNotFoundError):
                remove_tree(self.host_folder)

    def fork(self, libraries: Sequence[str]) -> ForkedJail:
        """Forks a new guest. Raises NoBoundary, or else OSError if there was no answer."""
        if wanted := tuple(name for name in libraries if name not in self._config.preload):
            try:
                with self._subtemplates_lock:
                    return self._fork_from_subtemplate(wanted)
            except (OSError, CannotStart) as error:
                _log.debug("A subtemplate did not answer (%s), so the sandbox imports for itself.", error)
        return self._fork_of(self.jail)

    def _fork_from_subtemplate(self, libraries: tuple[str, ...]) -> ForkedJail:
        if (subtemplate := self._subtemplates.pop(libraries, None)) and subtemplate.has_ended():
            subtemplate.close()
            subtemplate = None
        if not subtemplate:
            config = copy.copy(self._config)
            config.preload = libraries
            subtemplate, _ = _configure(lambda: self._fork_of(self.jail, SUBTEMPLATE), config)
        try:
            jail = self._fork_of(subtemplate)
        except BaseException:
            _end_subtemplate(subtemplate)
            raise
        self._subtemplates[libraries] = subtemplate
        if len(self._subtemplates) > _MAX_SUBTEMPLATES:
            _end_subtemplate(self._subtemplates.pop(next(iter(self._subtemplates))))
        return jail

    def _fork_of(self, template: LocalJail, word: bytes = b"\0") -> ForkedJail:
        with contextlib.ExitStack() as on_failure:
            with forks.postponed():
                ours, theirs = socket.socketpair()
                forks.keep_from_children(ours)
                forks.keep_from_children(theirs)
            on_failure.enter_context(ours).settimeout(_ANSWER_SECONDS)
            with theirs:
                descriptors.send(template.channel, theirs.fileno(), word)
            data, handle = descriptors.receive(ours, 4096, socket.MSG_CMSG_CLOEXEC)
            (reader := FrameReader()).feed(data)
            match reader.pop():
                case Forked(pid=pid) if handle is not None:
                    on_failure.pop_all()
                    self._forks.add(jail := ForkedJail(ours, pid, handle))
                    jail.after_close += [self._tidy, lambda: self._forks.discard(jail)]
                    return jail
                case Forked():
                    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                case StartFailed(reason=reason):
                    raise NoBoundary(f"The sandbox did not start: {printable(reason)}.")
            raise ConnectionError("its template ended")


def _end_subtemplate(subtemplate: ForkedJail) -> None:
    if not subtemplate.has_ended():  # it would wait for its sandboxes, which can outlive it
        processes.kill([subtemplate.pid])
    subtemplate.close()


class _TemplateEntry:
    """One kind of template: its process, which is started again if it fails, and the count of its users."""

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.users = 0
        self.ends_at = 0.0
        self.process: _TemplateProcess | None = None
        self._starting = threading.Lock()

    def fork(
        self, start: Callable[[], _TemplateProcess], libraries: Sequence[str]
    ) -> tuple[ForkedJail, str | None]:
        failed = None
        while True:
            with self._starting:
                if self.process in (None, failed):
                    self.end()
                    self.process = start()
                process = self.process
            assert process
            try:
                return process.fork(libraries), process.host_folder
            except OSError as error:
                if failed or error.errno in (errno.EMFILE, errno.ENFILE):
                    raise
                _log.debug("A template did not answer (%s), and is replaced.", error)
                failed = process

    def end(self) -> None:
        if process := self.process:
            self.process = None
            process.end()


_templates: dict[Hashable, _TemplateEntry] = {}
_changed = threading.Condition()  # the collector may close a sandbox on a thread that holds it
_is_tending = False


def fork(
    command: list[str], environment: dict[str, str], config: GuestConfig, spec: Spec
) -> tuple[ForkedJail, str | None]:
    """A new guest from the template that `command` starts, and the template's folder if that is on the host.

    Raises:
        SandboxError: also NoBoundary and NoMounts.
    """
    # Fetched packages may replace any library, and their code must run only under the whole lock.
    preload = [] if spec.wanted else list(spec.preload)
    # A saved session chooses only among our own names.
    libraries = [] if spec.wanted else [name for name in IN_TEMPLATES if name in spec.libraries]
    layout = {name: getattr(config, name) for name in FilesystemConfig._fields if name in vars(config)}
    owner = os.geteuid(), os.getegid(), *os.getgroups()
    key = *command, *environment.items(), repr(layout), *preload, owner, _state_of_mounts(spec)

    def start() -> _TemplateProcess:
        return _TemplateProcess(
            lambda: StartedJail(command, environment), TemplateConfig(**layout, preload=preload)
        )

    with _changed:
        template = _templates.get(key) or _templates.setdefault(key, _TemplateEntry(key))
        template.users += 1
    try:
        jail, host_folder = template.fork(start, libraries)
    except BaseException as error:
        _release(template, linger=False)
        if isinstance(error, OSError):
            raise CannotStart(f"The sandbox did not start: {error}.") from None
        raise
    jail.after_close.insert(0, lambda: _release(template, linger=True))
    return jail, host_folder


def end_unused() -> None:
    _end_unused(math.inf)


def _state_of_mounts(spec: Spec) -> Hashable:
    """Returns what changes when a mount's source does.

    A template would go on showing a file that has been replaced, or miss a disk that has been mounted.
    """
    if not spec.mounts:
        return None
    try:
        sources = [os.stat(mount.source) for mount in spec.mounts]
    except OSError as error:
        raise CannotStart(f"Cannot mount {printable(str(error.filename))}: {error.strerror}.") from None
    return processes.read("/proc/self/mountinfo"), *((each.st_dev, each.st_ino) for each in sources)


def _release(template: _TemplateEntry, linger: bool) -> None:
    global _is_tending
    with _changed:
        template.users -= 1
        template.ends_at = time.monotonic() + _LINGER_SECONDS * linger
        if linger and not template.users and not _is_tending:
            with contextlib.suppress(RuntimeError):  # Python is ending, and so will the template
                threading.Thread(target=_tend, name="sandcell-templates", daemon=True).start()
                _is_tending = True
    if not linger:
        _end_unused(time.monotonic())


def _end_unused(due_by: float) -> None:
    with _changed:
        due = [each for each in list(_templates.values()) if not each.users and each.ends_at <= due_by]
        for template in due:
            del _templates[template.key]
        _changed.notify_all()
    for template in due:
        template.end()


def _tend() -> None:
    global _is_tending
    while True:
        with _changed:
            if not (ends := [each.ends_at for each in list(_templates.values()) if not each.users]):
                _is_tending = False
                return
            _changed.wait(min(ends) - time.monotonic())
        _end_unused(time.monotonic())


def _forget_the_parents() -> None:
    global _changed, _is_tending
    _templates.clear()
    _changed = threading.Condition()
    _is_tending = False


os.register_at_fork(after_in_child=_forget_the_parents)
