"""Says what code in a sandbox can use."""

from ..box import Sandbox


def libraries(box: Sandbox) -> str:
    named = (f"{name} {version}".strip() for name, version in box.versions().items())
    return ", ".join(["the standard library", *named])
