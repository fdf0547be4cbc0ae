"""Says what code in a sandbox can use."""

from ..box import Sandbox


def libraries(box: Sandbox) -> str:
    named = (f"{name} {version}".strip() for name, version in box.versions().items())
    return ", ".join(["the standard library", *named])


def functions_note(box: Sandbox) -> str:
    """Tells a model of the host functions. It is empty if there are none."""
    if functions := box.describe_functions():
        return f"Python code can call these functions without importing them:\n{functions}"
    return ""
