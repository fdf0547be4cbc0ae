"""langchain-experimental's Python tools and langchain-community's ShellTool, by the same names, sandboxed."""

import asyncio
import contextlib
import json
from typing import Any

from langchain_core.tools import ArgsSchema
from pydantic import BaseModel, Field, PrivateAttr

from sandbox import Approval, Policy, Result, Sandbox
from sandbox.text import printable

from ..sessions.lease import Leaseholder
from ..sessions.tools import LeasingTool, unwrapped
from .variables import SentVariables


class _ReplArguments(BaseModel):
    query: str = Field(description="Python source code.")


class _ShellArguments(BaseModel):
    commands: str | list[str] = Field(description="A bash command line, or a list of them.")


class PythonREPLTool(LeasingTool):
    """A Python session. `globals` and `locals` are copied into it, data frames with their types."""

    name: str = "Python_REPL"
    description: str = (
        "A Python shell in a sandbox. The input is Python code. Variables last between "
        "calls. It returns what the code prints, and the value of its last expression."
    )
    args_schema: ArgsSchema | None = _ReplArguments
    describes_network = True
    sanitize_input: bool = True
    globals: dict[str, Any] | None = Field(default_factory=dict, exclude=True, repr=False)
    locals: dict[str, Any] | None = Field(default_factory=dict, exclude=True, repr=False)
    _variables: SentVariables = PrivateAttr(default_factory=SentVariables)

    def start(self) -> Sandbox:
        box = super().start()
        self._variables.send(box, self._values())
        return box

    def _run(self, query: str) -> str:
        box = self.start()
        return self._observation(box, query, box.python(self._code(query)))

    async def _arun(self, query: str) -> str:
        box = await self._astart()
        if self._variables.missing(self._values()):
            await asyncio.to_thread(self.start)
        return self._observation(box, query, await box.apython(self._code(query)))

    def _values(self) -> dict[str, Any]:
        values = {**(self.globals or {}), **(self.locals or {})}
        return {name: value for name, value in values.items() if not name.startswith("__")}

    def _code(self, query: str) -> str:
        return unwrapped(query) if self.sanitize_input else query

    def _observation(self, box: Sandbox, source: str, result: Result) -> str:
        observation = super()._observation(box, source, result)
        self._variables.note({"state": result.state})
        if again := ", ".join(self._variables.missing(self._values())):
            return f"{observation}\n[sandcell] These will be back as first given: {again}"
        return observation


class PythonAstREPLTool(PythonREPLTool):
    """`PythonREPLTool` under its other name: `PythonAstREPLTool(locals={"df": frame})`."""

    name: str = "python_repl_ast"


class PythonREPL(Leaseholder):
    """The utility that programs wrap in a tool of their own: `Tool(func=PythonREPL().run, ...)`.

    Takes the arguments of `PythonREPLTool`, and `_globals` and `_locals` as the original does.
    """

    sanitize_input = staticmethod(unwrapped)

    def __init__(self, **arguments: Any) -> None:
        renamed = {"_globals": "globals", "_locals": "locals"}
        self._tool = PythonREPLTool(**{renamed.get(name, name): value for name, value in arguments.items()})
        self._lease = self._tool._lease
        self.globals = self._tool.globals
        self.locals = self._tool.locals

    @property
    def sandbox(self) -> Sandbox:
        self._tool.globals = self.globals
        self._tool.locals = self.locals
        return self._tool.start()

    def run(self, command: str, timeout: float | None = None) -> str:
        """Runs the code and returns exactly what it prints, or the observation if it fails."""
        box = self.sandbox
        result = box.python(unwrapped(command), timeout=timeout)
        observation = self._tool._observation(box, command, result)
        has_note = observation != result.observation
        return result.stdout if result.ok and not has_note else observation


class ShellTool(LeasingTool):
    """Runs commands that the sandbox's policy allows. With `ask_human_input`, it asks on the console."""

    name: str = "terminal"
    description: str = ""
    args_schema: ArgsSchema | None = _ShellArguments
    ask_human_input: bool = False

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        policy = self.sandbox.policy if self.sandbox else self._lease.options.get("policy") or Policy()
        self.description = self.description or f"Run shell commands in a sandbox. {policy.describe()}"

    def _run(self, commands: str | list[str]) -> str:
        script = _script(commands)
        if self.ask_human_input and not _said_yes(script):
            return "The user declined it, and nothing ran."

        def is_that_script(approval: Approval) -> bool:
            return (approval.tool, approval.input) == ("terminal", script)

        box = self.start()
        result = box.shell(script, approve=is_that_script if self.ask_human_input else None)
        return self._observation(box, script, result)

    async def _arun(self, commands: str | list[str]) -> str:
        if self.ask_human_input:
            return await asyncio.to_thread(self._run, commands)
        box = await self._astart()
        script = _script(commands)
        return self._observation(box, script, await box.ashell(script))


def _said_yes(script: str) -> bool:
    try:
        return input(f"{printable(script)}\nRun this in the sandbox? (y/n): ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _script(commands: str | list[str]) -> str:
    if isinstance(commands, list):
        return "\n".join(commands)
    text = unwrapped(commands)
    with contextlib.suppress(ValueError, TypeError, RecursionError):  # a text agent writes a list as JSON
        if text.startswith("["):
            return "\n".join(json.loads(text))
    return text
