"""Lets the model ask for a library with `pip install NAME`, and adds it if the person says yes."""

import re
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

from langchain.agents.middleware import AgentMiddleware
from langchain.agents.middleware.types import ToolCallRequest
from langchain_core.messages import ToolMessage
from langgraph.types import Command

from sandbox import Approval, Result, Sandbox, SandboxError, Status
from sandbox.host.observation import MARK
from sandbox.packages.requirements import checked
from sandbox.text import printable

from ..sessions.control import TurnControl
from ..sessions.tools import source_of
from .report import has_terminal, note

INSTALL = "pip install"  # the `tool` of such an Approval, which no host function can be named
HOW_TO_ASK = (
    "If you need a library that is not here, run `pip install NAME` in the terminal, with no options. "
    "The user is then asked, and variables are kept."
)
_ARGUMENTS = {"python": "code", "terminal": "command"}
_INSTALLER = r"[!%]?(?:(?:uv |python3? -m )?pip3? install|uv add)"
# The names, any trimming of pip's output, and then whatever else the step does.
_REQUEST = re.compile(
    rf"{_INSTALLER}[ \t]+(?P<words>[^\n;&|]+?)(?: 2>&1)?(?: *\| *tail [-\w ]+?)?"
    r" *(?:(?:&&|;|\n)(?P<rest>.*))?",
    re.DOTALL,
)
_NO_EFFECT = {
    "-q",
    "-qq",
    "--quiet",
    "-U",
    "--upgrade",
    "--user",
    "--no-cache-dir",
    "--break-system-packages",
}
_MAX_NAMES = 10


class Request(NamedTuple):
    packages: list[str]
    rest: str  # to run once they are there


def read_request(source: str) -> Request | None:
    """Returns what a step asks for, unless it is anything but plain names with versions."""
    if not (found := _REQUEST.fullmatch(source.strip())):
        return None
    try:
        packages = checked(word for word in shlex.split(found["words"]) if word not in _NO_EFFECT)
    except ValueError:
        return None
    return Request(packages, (found["rest"] or "").strip()) if 0 < len(packages) <= _MAX_NAMES else None


def ask_person(request: Approval) -> bool:
    if not has_terminal():
        note(
            f"the model asks for {request.input}; with no terminal to ask on the answer is no. --with adds it"
        )
        return False
    from .approval import ask_to_install

    return ask_to_install(request)


def outcome(packages: list[str], lost: dict[str, str]) -> str:
    """Says that the packages were added, and what that has cost."""
    cost = f" These variables could not be kept: {', '.join(lost)}." if lost else ""
    return f"Installed {', '.join(packages)}.{cost}"


class LibraryRequests(AgentMiddleware[Any, Any, Any]):
    """Answers a step that begins with `pip install`. No installer runs in the sandbox."""

    def __init__(self, box: Callable[[], Sandbox]) -> None:
        self._box = box
        self.declined: set[str] = set()  # during this question, so that the person is not worn down

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolMessage | Command[Any]]
    ) -> ToolMessage | Command[Any]:
        call = request.tool_call
        argument = _ARGUMENTS.get(call["name"], "")
        if not isinstance(source := call["args"].get(argument), str):
            return handler(request)
        if not (asked := read_request(source_of(source))):
            result = handler(request)
            if isinstance(result, ToolMessage) and has_terminal() and _lacks_a_library(source, result):
                result.content = f"{result.text}\n{MARK} In this chat you can ask. {HOW_TO_ASK}"
            return result
        status, said = self._answer(asked.packages, TurnControl.of(request.runtime.config))
        said = f"{MARK} {printable(said)}"
        if status is Status.OK and asked.rest:
            result = handler(request.override(tool_call={**call, "args": {argument: asked.rest}}))
            if isinstance(result, ToolMessage):
                result.content = f"{said}\n{result.text}"
            return result
        artifact = Result(status, observation=said).to_dict()
        return ToolMessage(said, tool_call_id=call["id"], name=call["name"], artifact=artifact)

    def _answer(self, packages: list[str], control: TurnControl | None) -> tuple[Status, str]:
        box = self._box()
        # A project's tests see only its own packages, whatever a snippet can import.
        present = {*box.core.options["packages"], *(() if box.core.project else box.packages())}
        if not (wanted := [each for each in packages if each not in present]):
            return Status.OK, f"Already installed: {', '.join(packages)}."
        approval = Approval(
            INSTALL, " ".join(wanted), "It would come from your package index. Check the name."
        )
        if not self.declined.isdisjoint(wanted) or not (
            control and control.approve and control.approve(approval)
        ):
            self.declined.update(wanted)
            return (
                Status.DENIED,
                f"The user did not agree to {approval.input}, so nothing ran. Do without it.",
            )
        try:
            return Status.OK, outcome(wanted, box.install(*wanted))
        except SandboxError as error:
            return Status.ERROR, str(error)


def _lacks_a_library(source: str, result: ToolMessage) -> bool:
    facts = result.artifact or {}
    has_failed_to_install = facts.get("status") != "ok" and re.search(_INSTALLER, source)
    return facts.get("exception") == "ModuleNotFoundError" or bool(has_failed_to_install)
