"""A hardened container, spoken to through its attached standard streams."""

import contextlib
import os
import struct
import time
from typing import Any

from ..errors import SandboxError
from ..guest.frames import Message
from ..text import printable
from . import engine
from .jail import BOOT, CPUS, PYTHON_OPTIONS, WORKSPACE, ImageMissing, Jail, NoMounts, Spec

LABEL = "sandcell"
_NOBODY = 65534
_HEADER = struct.Struct(">BxxxI")  # which stream, and how many bytes
_OWN_MEMORY, _OWN_PROCESSES = 96 << 20, 4  # for init, the supervisor and standbys
_swept = False


def launch(spec: Spec) -> tuple[Jail, Message]:
    # Docker's own seccomp profile allows Unix sockets, so with a mount the guest adds ours.
    config = spec.config(cgroup=True, socket_families=spec.private_socket_families if spec.mounts else None)
    return _Container(spec), config


class _Container:
    def __init__(self, spec: Spec) -> None:
        self._api = engine.connect(seconds=30)
        self._id = ""
        self._attachment: Any = None
        self._buffer = bytearray()
        self._words = b""
        try:
            with engine.explained("start a container"):
                self._id = self._create(spec)
                # Before the start: output that arrives along with the attach headers would be lost.
                streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
                self._attachment = self._api.attach_socket(self._id, streams)
                self._socket = getattr(self._attachment, "_sock", self._attachment)
                self._api.start(self._id)
        except BaseException:
            with contextlib.suppress(SandboxError):
                self.close()
            raise

    def send(self, data: bytes, seconds: float) -> None:
        self._socket.settimeout(seconds)
        self._socket.sendall(data)

    def receive(self, seconds: float) -> bytes:
        self._socket.settimeout(seconds)
        if not (data := self._socket.recv(1 << 17)):
            raise EOFError("the container ended")
        self._buffer += data
        output = b""
        while len(self._buffer) >= _HEADER.size:
            stream, size = _HEADER.unpack_from(self._buffer)
            if len(self._buffer) < (end := _HEADER.size + size):
                break
            if stream == 1:
                output += self._buffer[_HEADER.size : end]
            else:
                self._words = (self._words + self._buffer[_HEADER.size : end])[-2000:]
            del self._buffer[:end]
        return output

    def close(self) -> None:
        from docker.errors import APIError, NotFound

        self._api.timeout = 10
        try:
            with engine.explained("reach the Docker engine"), contextlib.suppress(NotFound):
                try:
                    if self._id:
                        self._api.remove_container(self._id, force=True, v=True)
                except APIError as error:
                    if error.status_code != 409:  # it is being removed already
                        raise
                    self._api.wait(self._id, timeout=10, condition="removed")
        finally:
            if self._attachment is not None:
                with contextlib.suppress(AttributeError):
                    self._attachment._response.close()
                self._attachment.close()
                self._socket.close()
            self._api.close()

    def last_words(self) -> str:
        words = printable(self._words.decode(errors="replace").strip().rpartition("\n")[2])
        if "may not read" in words:
            words += ". Let other users read it, or share it with files= (--file)."
        return words + (". The image needs python3, 3.11 or later." if "exec python3" in words else "")

    def _create(self, spec: Spec) -> str:
        from docker.errors import ImageNotFound
        from docker.types import LogConfig

        image, limits = spec.image or engine.DEFAULT_IMAGE, spec.limits
        user, group = _user(spec)
        scratch = f"rw,exec,nosuid,nodev,size={spec.disk_backstop},uid={user},gid={group},mode=700"
        memory = (limits.memory_mb << 20) + spec.disk_backstop + _OWN_MEMORY  # a tmpfs counts as memory
        settings = self._api.create_host_config(
            network_mode="none",
            ipc_mode="private",
            read_only=True,
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            init=True,
            mem_limit=memory,
            memswap_limit=memory,
            cpu_period=100_000,
            cpu_quota=CPUS * 100_000,
            pids_limit=limits.processes + _OWN_PROCESSES,
            tmpfs=dict.fromkeys((WORKSPACE, "/tmp", "/dev/shm"), scratch),
            mounts=self._mounts(spec),
            log_config=LogConfig(type="none"),  # or all output would also go to the host's disk
            auto_remove=True,
            runtime=spec.runtime,
        )
        self._sweep()
        try:  # unlike `run`, this never pulls a stranger's image of the same name
            created = self._api.create_container(
                image,
                entrypoint=["python3", *PYTHON_OPTIONS, "-c", BOOT],
                user=f"{user}:{group}",
                hostname="sandbox",
                working_dir="/",
                environment=spec.environment(),
                stdin_open=True,  # and attached: it closes when the host goes, which ends the guest
                healthcheck={"test": ["NONE"]},
                labels={LABEL: str(os.getpid())},
                host_config=settings,
                use_config_proxy=False,  # proxy addresses often hold passwords
            )
        except ImageNotFound:
            if spec.image:
                raise SandboxError(f"The engine has no image {image}. Pull or build it first.") from None
            raise ImageMissing("The sandbox image is not built yet. Run: sandcell build") from None
        return str(created["Id"])

    def _mounts(self, spec: Spec) -> list[Any]:
        if spec.mounts and self._api.base_url not in ("http+docker://localhost", "http+docker://localnpipe"):
            raise NoMounts("A remote engine cannot mount this machine's folders. Use files= (--file).")
        mounts: list[dict[str, object]] = []
        for mount in spec.mounts:
            target = f"{WORKSPACE}/{mount.name}"
            # Not recursive: older engines leave the mounts below a read-only one writable.
            mounts.append({"Type": "bind", "Source": mount.source, "Target": target})
            mounts[-1]["BindOptions"] = {"NonRecursive": True}
            for hidden in mount.hidden:
                is_folder = os.path.isdir(os.path.join(mount.source, hidden))
                cover = {"Type": "tmpfs"} if is_folder else {"Type": "bind", "Source": "/dev/null"}
                mounts.append({**cover, "Target": f"{target}/{hidden}"})
        return [{**mount, "ReadOnly": True} for mount in mounts]

    def _sweep(self) -> None:
        """Once a process, removes containers whose host was killed between creating and starting them."""
        global _swept
        from docker.errors import APIError

        if not _swept:
            _swept = True
            for container in self._api.containers(all=True, filters={"label": LABEL, "status": "created"}):
                if container["Created"] < time.time() - 600:
                    with contextlib.suppress(APIError):
                        self._api.remove_container(container["Id"], v=True)


def _user(spec: Spec) -> tuple[int, int]:
    """Nobody; but to read a mount, whoever shared it, as long as that is not root."""
    if spec.mounts and hasattr(os, "getuid"):
        owner = os.stat(spec.mounts[0].source)
        user, group = (os.getuid(), os.getgid()) if os.getuid() else (owner.st_uid, owner.st_gid)
        if user:
            return user, group or _NOBODY
    return _NOBODY, _NOBODY
