"""The backends, each of which only launches and kills a guest, and the choice between them."""

import importlib
import logging
from collections.abc import Callable

from ..errors import SandboxError
from ..guest.frames import Message
from .jail import ImageMissing, Jail, Spec

NAMES = ("docker", "bubblewrap", "restricted")


def launch(name: str, spec: Spec) -> tuple[Jail, Message]:
    """The Launcher for this machine. Raises SandboxError."""
    if name == "restricted" and not spec.by_name and (reason := _missing_lock()):
        raise SandboxError(reason)
    launched: tuple[Jail, Message] = importlib.import_module(f"{__name__}.{name}").launch(spec)
    return launched


def choose(name: str, spec: Spec, start: Callable[[str], None]) -> str:
    """Starts the named backend, or for "auto" the first that does start, and returns its name."""
    if name not in ("auto", *NAMES):
        raise ValueError(f"There is no backend {name!r}. Choose from: auto, {', '.join(NAMES)}.")
    if spec.image or spec.runtime:  # passing over these would give a weaker boundary than was asked for
        if name not in ("auto", "docker"):
            raise ValueError(f"image and runtime are options of the docker backend, not of {name}.")
        name = "docker"
    if name != "auto":
        start(name)
        return name
    failures: dict[str, SandboxError] = {}
    for candidate in NAMES:
        try:
            start(candidate)
        except SandboxError as error:
            failures[candidate] = error
        else:
            logging.getLogger("sandcell").info("Using the %s backend.", candidate)
            return candidate
    if isinstance(failures["docker"], ImageMissing):
        from .image import build_image

        logging.getLogger("sandcell").warning("Building the sandbox image; this takes a few minutes, once.")
        build_image()
        start("docker")
        return "docker"
    raise SandboxError("No backend works here. " + " ".join(f"{n}: {error}" for n, error in failures.items()))


def probe(name: str, image: str | None = None) -> str | None:
    """None if a sandbox really starts and computes on this backend; otherwise why not, with the remedy."""
    from ..box import Sandbox

    if name == "restricted" and (reason := _missing_lock()):
        return reason
    try:
        with Sandbox(name, image=image if name == "docker" else None) as box:
            result = box.python("6 * 7")
    except SandboxError as error:
        return str(error)
    return None if result.value == "42" else f"It starts, but does not run code: {result.observation}"


def _missing_lock() -> str | None:
    from .restricted import missing_lock

    return missing_lock()
