"""Which backends work on this machine, and how they hold the limits."""

from .backends import launch, remote
from .box import Sandbox
from .errors import SandboxError


def probe(name: str, image: str | None = None) -> str | None:
    """Starts a sandbox on this backend and computes. Returns None, or else why it failed, with the remedy."""
    launcher = None if name == remote.NAME else launch  # with one, SANDCELL_URL is not looked at
    try:
        with Sandbox(name, image=image if name == "docker" else None, launcher=launcher) as box:
            result = box.python("6 * 7")
    except (SandboxError, ValueError) as error:
        return str(error)
    return None if result.value == "42" else f"It starts, but does not run code: {result.observation}"


def mechanism(name: str) -> str:
    """What holds the limits on a backend that works."""
    if name == "docker":
        return "the container's cgroup, and the watchdog"
    if name == remote.NAME:
        return "the server at SANDCELL_URL"
    from .backends.local import cgroups

    try:
        return f"a cgroup v2 in {cgroups.parent()}, and the watchdog"
    except cgroups.NoCgroup as reason:
        return f"the watchdog alone, as {reason}"


def advice(name: str, image: str | None = None) -> str | None:
    """What is worth doing for a backend that works, if anything."""
    if name != "docker":
        return None
    from .backends.docker.image import is_outdated

    if not is_outdated(image):
        return None
    return "its image is older than the Dockerfile, and may lack libraries. Run: sandcell build" + (
        f" --image {image}" if image else ""
    )
