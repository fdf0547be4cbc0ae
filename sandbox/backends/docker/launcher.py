"""A hardened container, spoken to through its attached standard streams."""

import contextlib
import os
import time

from ...errors import CannotStart, SandboxError
from ...packages import venvs
from ...text import printable
from ...wire.messages import GuestConfig
from ..jail import PACKAGES, VENV, ImageMissing, Jail, Spec
from . import bytecode, container, engine
from .attachment import Attachment

_swept = False
# Asking costs an engine a tenth of a start, so a burst of starts asks once. No engine restarts this quickly.
_ABILITIES_SECONDS = 2
_recent: dict[tuple[str, str | None], tuple[float, container.Abilities]] = {}  # by address and runtime


def launch(spec: Spec) -> tuple[Jail, GuestConfig]:
    jail = _Container(spec)
    try:
        bytecode.boot(jail, jail.address, jail.image_id)
    except BaseException:
        jail.discard()
        raise
    config = spec.config()
    config.cgroup = True
    if spec.wanted:
        config.venv = VENV
        config.added_packages = [f"{VENV}/{venvs.OWN}", PACKAGES]
    # Docker's seccomp filter allows Unix sockets, so with a mount, or a weaker filter, the guest adds ours.
    if spec.mounts or not jail.abilities.seccomp:
        config.socket_families = spec.private_socket_families
    return jail, config


class _Container:
    def __init__(self, spec: Spec) -> None:
        self._engine = engine.connect(seconds=30)
        self._api = self._engine.api
        self._id = self.image_id = ""
        self.address = self._engine.address
        self._closing = contextlib.ExitStack()
        self._closing.callback(self._api.close)
        try:
            with engine.explained("start a container"):
                key = (self.address, spec.runtime)
                now = time.monotonic()
                if not (known := _recent.get(key)) or now > known[0] + _ABILITIES_SECONDS:
                    known = now, container.abilities(self._engine, spec.runtime)
                self.abilities = known[1]
                self._create(spec)
                self._streams = Attachment(self._engine, self._id)
                self._closing.callback(self._streams.close)
                self._api.start(self._id)
                _recent[key] = known
                if (
                    self._engine.is_local
                ):  # there, the SDK keeps an idle connection for each path it has asked
                    self._api.close()  # it connects anew when it is next used
        except BaseException:
            self.discard()
            raise

    def send(self, data: bytes, seconds: float) -> None:
        self._streams.send(data, seconds)

    def receive(self, seconds: float) -> bytes:
        return self._streams.receive(seconds)

    def close(self) -> None:
        from docker.errors import APIError, NotFound

        self._api.timeout = 10
        with self._closing, engine.explained("reach the Docker engine"), contextlib.suppress(NotFound):
            try:
                if name := self._id:
                    self._id = ""
                    self._api.remove_container(name, force=True, v=True)
            except APIError as error:
                if error.status_code != 409:  # it is being removed already
                    raise
                self._api.wait(name, timeout=10, condition="removed")

    def discard(self) -> None:
        """Closes it after another failure, which is the one to tell."""
        with contextlib.suppress(SandboxError):
            self.close()

    def error_output(self) -> str:
        words = printable(self._streams.stderr.decode(errors="replace").strip().rpartition("\n")[2])
        if "exec python3" in words or "exec pid1" in words:  # as Docker's init and Podman's put it
            words += ". The image needs python3, 3.11 or later."
        return words

    def _create(self, spec: Spec) -> None:
        from docker.errors import ImageNotFound

        image = spec.image or engine.DEFAULT_IMAGE
        self._sweep()
        try:  # unlike `run`, this never pulls a stranger's image of the same name
            if wanted := spec.wanted:
                from .layers import image_with

                image = image_with(self._engine, image, wanted, spec)
            request = container.request(self._engine, self.abilities, spec, image)
            # By its name it can be removed even if the engine's answer never comes.
            self._id = f"sandcell-{os.urandom(8).hex()}"
            created = self._api.create_container_from_config(request, self._id)  # type: ignore[no-untyped-call]
        except ImageNotFound:
            if spec.image:
                raise CannotStart(f"The engine has no image {image}. Pull or build it first.") from None
            raise ImageMissing("The sandbox image is not built yet. Run: sandcell build") from None
        self._id = created["Id"]
        inspected = self._api.inspect_container(self._id)
        container.require_limits(self.abilities, request, created, inspected)
        self.image_id = inspected["Image"]

    def _sweep(self) -> None:
        """Removes containers whose host was killed between creating and starting them.

        It runs once in a process.
        """
        global _swept
        from docker.errors import APIError

        if not _swept:
            _swept = True
            filters = {"label": container.LABEL, "status": "created"}
            for each in self._api.containers(all=True, filters=filters):
                if each["Created"] < time.time() - 600:
                    with contextlib.suppress(APIError):
                        self._api.remove_container(each["Id"], v=True)
