"""The backends, each of which only launches and kills a guest, and the choice between them."""

import importlib
import logging
import sys
from collections.abc import Callable
from typing import TypeVar

from ..errors import CannotStart, PackageError, SandboxError
from ..packages.requirements import checked
from ..wire.messages import GuestConfig
from .jail import ImageMissing, Jail, Spec

# The module that has each backend's `launch`, in the order that "auto" tries them.
_MODULES = {"docker": "docker.launcher", "bubblewrap": "local.bubblewrap", "restricted": "local.restricted"}
NAMES = tuple(_MODULES)
Started = TypeVar("Started")
_log = logging.getLogger("sandcell")


def launch(name: str, spec: Spec) -> tuple[Jail, GuestConfig]:
    """Launches a jail on this machine. Raises CannotStart."""
    module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
    launched: tuple[Jail, GuestConfig] = module.launch(spec)
    return launched


def python_of(name: str, spec: Spec) -> list[str]:
    """What tells the Python that this backend would run from any other, for the keys of caches."""
    if name != "docker":
        return [sys.executable, sys.version]
    from .docker.image import id_of

    return [spec.image or "", id_of(spec.image)]


def end_unused_templates() -> None:
    """Ends the templates that no sandbox uses, without the usual delay."""
    if templates := sys.modules.get(f"{__name__}.local.templates"):
        templates.end_unused()


def choose(name: str, spec: Spec, start: Callable[[str], Started]) -> Started:
    """Starts the named backend, or for "auto" the first that does start."""
    if name not in ("auto", *NAMES):
        raise ValueError(f"There is no backend {name!r}. Choose from: auto, {', '.join(NAMES)}.")
    checked(spec.packages)
    if spec.image or spec.runtime:  # passing over these would give a weaker boundary than was asked for
        if name not in ("auto", "docker"):
            raise ValueError(f"image and runtime are options of the docker backend, not of {name}.")
        name = "docker"
    if name != "auto":
        return start(name)
    reasons = []
    lacks_only_the_image = False
    for candidate in NAMES:
        try:
            started = start(candidate)
        except PackageError:
            raise
        except SandboxError as error:
            _log.debug("Passing over the %s backend: %s", candidate, error)
            reasons.append(f"{candidate}: {error}")
            lacks_only_the_image |= isinstance(error, ImageMissing)
        else:
            _log.info("Using the %s backend.", candidate)
            return started
    if lacks_only_the_image:
        from .docker.image import build_image

        _log.warning("Building the sandbox image; this takes a few minutes, once.")
        build_image()
        return start("docker")
    raise CannotStart(
        f"No backend works here. {' '.join(reasons)} "
        "Or run at another machine's `sandcell serve`: set SANDCELL_URL and SANDCELL_TOKEN."
    )
