"""A guest that runs nobody's code. It forks each new sandbox into a boundary of its own.

It is sent only sockets. A sandbox reads its configuration after the fork, so none inherits another's.

A subtemplate is a fork that imports more libraries and is then a template itself. It keeps the first one's
seed for hashes, so a text has the same hash in the sandboxes of both.
"""

import _signal as signal  # type: ignore[import-not-found]
import _socket
import contextlib
import gc
import os
import select
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from ..wire import blocking
from ..wire.frames import FrameReader, encode
from ..wire.messages import (
    SUBTEMPLATE,
    CannotPreload,
    Forked,
    Message,
    StartFailed,
    TemplateConfig,
    TemplateReady,
)
from .linux import descriptors, devices, kernel, landlock, mounts, namespaces, seccomp, syscalls
from .linux.trees import remove_tree
from .supervisor.children import filter_for

if TYPE_CHECKING:
    from .preloading import Preloaded


class Template:
    """Waits for sockets from the host, and forks a new sandbox for each."""

    def __init__(self, config: TemplateConfig) -> None:
        self._config = config
        self._control = _socket.socket(fileno=os.dup(0))
        self._nowhere = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1):  # a library may print as it loads
            os.dup2(self._nowhere, fd)
        self._proofs = os.pipe()
        self.host_folder: str | None = None
        if config.own_folder and not self._enter_own_root():
            self.host_folder = f"{config.own_folder}-{os.urandom(4).hex()}"
            os.mkdir(self.host_folder, 0o700)
        self._user = os.getuid(), os.getgid()
        self._kinds = namespaces.OWN_FILES if config.own_folder else namespaces.ALL_BUT_NETWORK
        self._is_subtemplate = False
        self._preloaded = [self._preload()] if config.preload else []

    def serve(self) -> None:
        """Forks sandboxes. It returns only in a new one, whose standard streams then lead to its host."""
        filter_for(self._config, True, hide_paths=bool(self.host_folder))
        syscalls.names()
        self._get_ready()
        while request := self._next_request():
            word, channel = request
            try:
                if word == SUBTEMPLATE:
                    if not os.fork():
                        self._become_subtemplate(channel)
                        continue
                elif not namespaces.fork_into(0 if self.host_folder else self._kinds):
                    return self._become_sandbox(channel)
            except OSError as error:
                _refuse(channel, error)
            channel.close()
        self._end()

    def reseed(self) -> None:
        """Gives the preloaded modules new random state. Each new interpreter calls it first."""
        for preloaded in self._preloaded:
            preloaded.reseed()

    def prove_once(self, proof: Callable[[], bool]) -> bool:
        """Runs `proof` in a new supervisor, unless a pipe tells that it has held in an earlier one."""
        proven, tell = self._proofs
        if not (holds := bool(select.select([proven], [], [], 0)[0])) and (holds := proof()):
            os.write(tell, b".")
        os.close(proven)
        os.close(tell)
        return holds

    def _get_ready(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps them
        gc.freeze()  # the collector would otherwise unshare these pages in every fork
        self._say(TemplateReady(pid=os.getpid(), host_folder=self.host_folder))

    def _next_request(self) -> tuple[bytes, _socket.socket] | None:
        with contextlib.suppress(ConnectionError):
            word, fd = descriptors.receive(self._control)
            return None if fd is None else (word, _socket.socket(fileno=fd))
        return None

    def _become_subtemplate(self, channel: _socket.socket) -> None:
        self._is_subtemplate = True
        self._control.close()
        self._control = channel
        os.dup2(self._nowhere, 2)  # the host tells by that pipe when the first template has ended
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        try:
            handle = kernel.syscall("pidfd_open", os.getpid(), 0)
            descriptors.send(channel, handle, encode(Forked(pid=os.getpid())))
            os.close(handle)
            config = blocking.receive(channel.fileno(), FrameReader())
            assert isinstance(config, TemplateConfig)
            self._config.preload = config.preload
            self._preloaded.append(self._preload())
        except BaseException:
            os._exit(1)
        self._get_ready()

    def _become_sandbox(self, channel: _socket.socket) -> None:
        try:
            pid = self._enter_boundary()
            handle = kernel.syscall("pidfd_open", os.getpid(), 0)
            descriptors.send(channel, handle, encode(Forked(pid=pid)))
        except OSError as error:
            _refuse(channel, error)
            os._exit(1)
        for target, fd in enumerate((channel.fileno(), channel.fileno(), self._nowhere)):
            os.dup2(fd, target)
        for fd in (channel.detach(), self._control.detach(), self._nowhere, handle):
            os.close(fd)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def _enter_boundary(self) -> int:
        """Enters this sandbox's own mounts and network, and drops privileges. Returns its pid on the host."""
        os.setsid()
        pid = os.getpid()
        if not self.host_folder:
            namespaces.map_user(*self._user)
            mounts.renew_folders(self._config)
        if not self._config.own_folder:
            pid = int(os.readlink("/proc/self"))
            mounts.renew_proc()
        if self._config.socket_families:  # which `restricted` has only with a network
            namespaces.enter_own_network()
        kernel.drop_privileges()
        return pid

    def _enter_own_root(self) -> bool:
        try:
            mounts.enter_own_root(self._config)
        except OSError as error:
            if self._config.mounts:
                reason = (
                    f"the restricted backend needs user namespaces for a mount ({error.strerror}). "
                    "Share the folder with files= (--file), or use bubblewrap or docker."
                )
                self._say(StartFailed(reason=reason, for_a_mount=True))
                self._end()
            if self._config.socket_families:
                reason = (
                    f"the restricted backend needs user namespaces for a network ({error.strerror}). "
                    "Use bubblewrap or docker."
                )
                self._say(StartFailed(reason=reason))
                self._end()
            return False
        return True

    def _preload(self) -> "Preloaded":
        from .preloading import Preloaded, Unforkable

        config = self._config
        kernel.prctl(kernel.PR_SET_NO_NEW_PRIVS, 1)
        # A library gets no more of the host here than it would in a sandbox.
        if config.own_folder and config.socket_families:
            namespaces.enter_own_network()
        elif config.own_folder:
            seccomp.install(seccomp.without_sockets(), brokered=False)
        if self.host_folder:
            os.environ["HOME"] = os.environ["TMPDIR"] = self.host_folder
            rules = [(path, landlock.READ) for path in config.readable or ()]
            rules += [(path, landlock.DEVICE) for path in devices.NODES]
            rules += [(self.host_folder, landlock.WRITE), ("/proc", landlock.READ | landlock.DEVICE)]
            landlock.restrict([*rules, (os.path.dirname(self.host_folder), landlock.REMOVE_DIR)])
        try:
            return Preloaded(config)
        except Unforkable as error:
            self._say(CannotPreload(name=error.name))
            self._end()

    def _say(self, message: Message) -> None:
        with contextlib.suppress(ConnectionError):
            self._control.sendall(encode(message))

    def _end(self) -> NoReturn:
        if self.host_folder:  # its host may have been killed, and then nobody else would
            with contextlib.suppress(ChildProcessError):
                while True:
                    os.wait()
            if not self._is_subtemplate:
                remove_tree(self.host_folder)
        os._exit(0)


def _refuse(channel: _socket.socket, error: OSError) -> None:
    with contextlib.suppress(OSError):
        channel.sendall(encode(StartFailed(reason=f"the kernel gave it no boundary ({error.strerror})")))
