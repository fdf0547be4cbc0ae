"""Which backends work on this machine."""

from .box import Sandbox
from .errors import SandboxError


def probe(name: str, image: str | None = None) -> str | None:
    """None if a sandbox really starts and computes on this backend; otherwise why not, with the remedy."""
    try:
        with Sandbox(name, image=image if name == "docker" else None) as box:
            result = box.python("6 * 7")
    except SandboxError as error:
        return str(error)
    return None if result.value == "42" else f"It starts, but does not run code: {result.observation}"
