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


def project_note(box: Sandbox) -> str:
    """Tells a model of the project in the workspace. It is empty if there is none."""
    if not (found := box.core.project):
        return ""
    lines = ["The workspace is a copy of the user's project."]
    if found.is_python:
        lines.append("What it declares is installed, and it is imported from these files, so edits count.")
    runners = {"pytest -q": found.is_python, "npm test": found.has_node_tests}
    if allowed := [f"`{each}`" for each, fits in runners.items() if fits and box.policy.check(each).allowed]:
        lines.append(f"Run its tests in the terminal with {' or '.join(allowed)}, also after each change.")
    if not box.policy.check("echo > file").allowed:
        lines.append("Edit its files with Python.")
    if box.policy.check("git commit").allowed:
        lines.append("git can add and commit, and knows who you are.")
    return " ".join([*lines, *found.notes[:10]])
