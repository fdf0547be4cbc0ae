"""The model's two tools."""

import asyncio
import contextlib
import re
import textwrap
from typing import Any, ClassVar, Literal

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import ArgsSchema, BaseTool, ToolException
from langgraph.config import get_stream_writer
from pydantic import BaseModel, Field, PrivateAttr

from sandbox import Result, Sandbox
from sandbox.descriptions.withheld import Reminder
from sandbox.lists import as_list
from sandbox.network_access import network_in_words

from . import decisions
from .background import in_background
from .control import TurnControl
from .lease import Lease, Leaseholder
from .registry import current_session

Outcome = tuple[str, dict[str, Any]]  # the observation, and the Result as a plain dict for checkpointers
_FENCED = re.compile(r"(`{3,})(?:[\w+-]*[ \t]*\r?\n|(?:python3?|py|bash|sh) )?(.*?)(?:\1`*|\Z)\Z", re.DOTALL)


def unwrapped(text: str) -> str:
    """Strips Markdown's backticks from code. Unlike langchain-experimental, it spares `python_version`."""
    bare = text.strip()
    if found := _FENCED.match(bare):
        text = found[2]
    elif re.fullmatch("`[^`]+`", bare):
        text = bare[1:-1]
    return textwrap.dedent(re.sub(r"\A\s*[Pp]ython3?[ \t]*\r?\n", "", text)).strip()


def source_of(text: str) -> str:
    """Returns the code to run. It strips a Markdown fence, which small models put even in native calls."""
    return unwrapped(text) if text.lstrip().startswith("```") else text


class _PythonArguments(BaseModel):
    code: str = Field(description="Python source code.")


class _TerminalArguments(BaseModel):
    command: str = Field(description="A bash command line.")


class LeasingTool(BaseTool, Leaseholder):
    """A tool that runs in `sandbox=`, or takes the arguments of `Sandbox` and starts one at first use."""

    sandbox: Sandbox | None = Field(default=None, exclude=True)
    describes_network: ClassVar[bool] = False  # its description ends with what may be reached
    _lease: Lease = PrivateAttr()
    _withheld: Reminder = PrivateAttr(default_factory=Reminder)

    def __init__(self, **arguments: Any) -> None:
        # Pydantic would drop an unknown argument in silence, and it may be a limit or a policy.
        options = {key: arguments.pop(key) for key in list(arguments) if key not in type(self).model_fields}
        super().__init__(**arguments)
        self._lease = Lease(self.sandbox, **options)
        if self.describes_network and "description" not in arguments:
            self.description += f" {self._describe_network()}"

    def _describe_network(self) -> str:
        if self.sandbox:
            return self.sandbox.describe_network()
        hosts = as_list("network", self._lease.options.get("network") or (), str)
        return network_in_words(hosts, self._lease.options.get("secrets") or {})

    def start(self) -> Sandbox:
        """Returns the tool's sandbox, started if need be, to put files in or take them out."""
        self.sandbox = self.sandbox or self._lease.open()
        return self.sandbox

    async def _astart(self) -> Sandbox:
        self.sandbox = self.sandbox or await self._lease.aopen()
        return self.sandbox

    def _observation(self, box: Sandbox, source: str, result: Result) -> str:
        return result.observation + self._withheld.after(box, source, result)


class _SandboxTool(LeasingTool):
    response_format: Literal["content", "content_and_artifact"] = "content_and_artifact"
    method: ClassVar[str]

    def _execute(self, text: str, config: RunnableConfig) -> Outcome:
        box = self.start()
        result: Result = getattr(box, self.method)(source_of(text), **self._options(config))
        return self._observation(box, text, result), result.to_dict()

    async def _aexecute(self, text: str, config: RunnableConfig) -> Outcome:
        box = await self._astart()
        result: Result = await getattr(box, f"a{self.method}")(source_of(text), **self._options(config))
        return self._observation(box, text, result), result.to_dict()

    def _options(self, config: RunnableConfig) -> dict[str, Any]:
        options: dict[str, Any] = {}
        with contextlib.suppress(RuntimeError, KeyError):  # outside a graph there is no stream
            write = get_stream_writer()
            options["on_output"] = lambda text: write(
                {"type": "sandbox_output", "tool": self.name, "text": text}
            )
        if control := TurnControl.of(config):
            options |= {"cancel": control.cancel, "approve": control.approve}
        return options


class PythonTool(_SandboxTool):
    """Runs Python in a sandbox: `PythonTool(sandbox=box)`."""

    name: str = "python"
    description: str = (
        "Run Python in a sandbox. Variables, imports and files last between calls. "
        "Returns what is printed and the value of the last expression. Matplotlib figures are saved as files."
    )
    args_schema: ArgsSchema | None = _PythonArguments
    method = "python"
    describes_network = True

    def _run(self, code: str, config: RunnableConfig) -> Outcome:
        return self._execute(code, config)

    async def _arun(self, code: str, config: RunnableConfig) -> Outcome:
        return await self._aexecute(code, config)


class TerminalTool(_SandboxTool):
    """Runs a command that the sandbox's policy allows: `TerminalTool(sandbox=box)`."""

    name: str = "terminal"
    description: str = (
        "Run a shell command in the sandbox's working directory. Only allow-listed programs run."
    )
    args_schema: ArgsSchema | None = _TerminalArguments
    method = "shell"

    def _run(self, command: str, config: RunnableConfig) -> Outcome:
        return self._execute(command, config)

    async def _arun(self, command: str, config: RunnableConfig) -> Outcome:
        return await self._aexecute(command, config)


class _ConversationTool(_SandboxTool):
    """Runs in the sandbox of whichever conversation calls it."""

    def start(self) -> Sandbox:
        if decisions.own_decision_was_skipped():  # here, every other middleware has had its say
            raise ToolException(decisions.SKIPPED)
        session = current_session()
        session.begin_step()
        return session.lease.open()

    async def _astart(self) -> Sandbox:
        if current_session().is_stored:
            return await asyncio.wrap_future(in_background(self.start))
        return self.start()

    def _observation(self, box: Sandbox, source: str, result: Result) -> str:
        return result.observation  # the briefing has named the withheld files


class _ConversationPython(PythonTool, _ConversationTool):
    describes_network = False  # the system prompt does

    pass


class _ConversationTerminal(TerminalTool, _ConversationTool):
    pass


def conversation_tools() -> list[BaseTool]:
    return [_ConversationPython(handle_tool_error=True), _ConversationTerminal(handle_tool_error=True)]
