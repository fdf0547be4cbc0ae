"""The model's two tools."""

import asyncio
import contextlib
import re
import textwrap
import threading
from typing import Any, ClassVar, Literal

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import ArgsSchema, BaseTool
from langgraph.config import get_stream_writer
from pydantic import BaseModel, Field

from sandbox import Result, Sandbox

Outcome = tuple[str, dict[str, Any]]  # the observation, and the Result as a plain dict for checkpointers
_starting = threading.Lock()
_FENCED = re.compile(r"(`{3,})(?:[\w+-]*[ \t]*\r?\n|(?:python3?|py|bash|sh) )?(.*?)(?:\1`*|\Z)\Z", re.DOTALL)


def unwrapped(text: str) -> str:
    """The code inside Markdown's backticks. Unlike langchain-experimental, it spares `python_version = 3`."""
    bare = text.strip()
    if found := _FENCED.match(bare):
        text = found[2]
    elif re.fullmatch("`[^`]+`", bare):
        text = bare[1:-1]
    return textwrap.dedent(re.sub(r"\A\s*[Pp]ython3?[ \t]*\r?\n", "", text)).strip()


def _source(text: str) -> str:
    """Small models put a Markdown fence even inside a native call. Anything else runs exactly as given."""
    return unwrapped(text) if text.lstrip().startswith("```") else text


class _Code(BaseModel):
    code: str = Field(description="Python source code.")


class _Command(BaseModel):
    command: str = Field(description="A bash command line.")


class _SandboxTool(BaseTool):
    sandbox: Sandbox | None = Field(default=None, exclude=True)
    """Where calls run. With none, the tool starts one of its own at its first call."""
    response_format: Literal["content", "content_and_artifact"] = "content_and_artifact"
    method: ClassVar[str]

    def _box(self) -> Sandbox:
        with _starting:
            self.sandbox = self.sandbox or Sandbox()
            return self.sandbox

    def _execute(self, text: str, config: RunnableConfig) -> Outcome:
        result: Result = getattr(self._box(), self.method)(_source(text), **self._options(config))
        return result.observation, result.to_dict()

    async def _aexecute(self, text: str, config: RunnableConfig) -> Outcome:
        box = self.sandbox or await asyncio.to_thread(self._box)
        result: Result = await getattr(box, f"a{self.method}")(_source(text), **self._options(config))
        return result.observation, result.to_dict()

    def _options(self, config: RunnableConfig) -> dict[str, Any]:
        options = {}
        with contextlib.suppress(RuntimeError, KeyError):  # outside a graph there is no stream
            write = get_stream_writer()
            options["on_output"] = lambda text: write(
                {"type": "sandbox_output", "tool": self.name, "text": text}
            )
        if turn := config.get("configurable", {}).get("sandcell_turn"):
            options |= turn.call_options
        return options


class PythonTool(_SandboxTool):
    """Runs Python in a sandbox: `PythonTool(sandbox=box)`."""

    name: str = "python"
    description: str = (
        "Run Python in a sandbox with no network. Variables, imports and files last between calls. "
        "Returns what is printed and the value of the last expression. Matplotlib figures are saved as files."
    )
    args_schema: ArgsSchema | None = _Code
    method = "python"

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
    args_schema: ArgsSchema | None = _Command
    method = "shell"

    def _run(self, command: str, config: RunnableConfig) -> Outcome:
        return self._execute(command, config)

    async def _arun(self, command: str, config: RunnableConfig) -> Outcome:
        return await self._aexecute(command, config)
