"""langchain-experimental's Python tools and langchain-community's ShellTool, by the same names, sandboxed."""

import asyncio
import contextlib
import inspect
import json
import threading
from typing import Any, Self

from langchain_core.tools import ArgsSchema, BaseTool
from pydantic import BaseModel, Field, PrivateAttr

from sandbox import Policy, Result, Sandbox
from sandbox.text import printable

from ..sessions.tools import unwrapped
from .variables import Variables


class _Query(BaseModel):
    query: str = Field(description="Python source code.")


class _Commands(BaseModel):
    commands: str | list[str] = Field(description="A bash command line, or a list of them.")


class _DropIn(BaseTool):
    """Takes `sandbox=`, or the arguments of `Sandbox` for one of its own, which starts at the first call."""

    sandbox: Sandbox | None = Field(default=None, exclude=True)
    _options: dict[str, Any] = PrivateAttr()
    _owns_sandbox: bool = PrivateAttr()
    _starting: threading.Lock = PrivateAttr(default_factory=threading.Lock)

    def __init__(self, **arguments: Any) -> None:
        # Pydantic would drop an unknown argument in silence, and it may be a limit or a policy.
        options = {key: arguments.pop(key) for key in list(arguments) if key not in type(self).model_fields}
        inspect.signature(Sandbox).bind(**options)
        if options and arguments.get("sandbox"):
            raise ValueError(f"Give either sandbox= or {min(options)}=, which is for a new sandbox.")
        super().__init__(**arguments)
        self._options, self._owns_sandbox = options, self.sandbox is None

    def start(self) -> Sandbox:
        """The tool's sandbox, started if need be, to put files in or take them out."""
        with self._starting:
            self.sandbox = self.sandbox or Sandbox(**self._options)
            return self.sandbox

    def close(self) -> None:
        """Closes the tool's own sandbox. Otherwise that happens with the tool, or when the process ends."""
        if self.sandbox and self._owns_sandbox:
            self.sandbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class PythonREPLTool(_DropIn):
    """A Python session. `globals` and `locals` are copied into it, data frames with their types."""

    name: str = "Python_REPL"
    description: str = (
        "A Python shell in a sandbox with no network. The input is Python code. Variables last between "
        "calls. It returns what the code prints, and the value of its last expression."
    )
    args_schema: ArgsSchema | None = _Query
    sanitize_input: bool = True
    globals: dict[str, Any] | None = Field(default_factory=dict, exclude=True, repr=False)
    locals: dict[str, Any] | None = Field(default_factory=dict, exclude=True, repr=False)
    _variables: Variables = PrivateAttr(default_factory=Variables)

    def start(self) -> Sandbox:
        box = super().start()
        self._variables.send(box, self._values())
        return box

    def _run(self, query: str) -> str:
        return self._observe(self.start().python(self._code(query)))

    async def _arun(self, query: str) -> str:
        box = self.sandbox
        if box is None or self._variables.missing(self._values()):
            box = await asyncio.to_thread(self.start)
        return self._observe(await box.apython(self._code(query)))

    def _values(self) -> dict[str, Any]:
        values = {**(self.globals or {}), **(self.locals or {})}
        return {name: value for name, value in values.items() if not name.startswith("__")}

    def _code(self, query: str) -> str:
        return unwrapped(query) if self.sanitize_input else query

    def _observe(self, result: Result) -> str:
        self._variables.note({"state": result.state})
        if again := ", ".join(self._variables.missing(self._values())):
            return f"{result.observation}\n[sandcell] These will be back as first given: {again}"
        return result.observation


class PythonAstREPLTool(PythonREPLTool):
    """The same session under the other name: `PythonAstREPLTool(locals={"df": frame})`."""

    name: str = "python_repl_ast"


class ShellTool(_DropIn):
    """Runs commands that the sandbox's policy allows. With `ask_human_input`, it asks on the console."""

    name: str = "terminal"
    description: str = ""
    args_schema: ArgsSchema | None = _Commands
    ask_human_input: bool = False

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        policy = self.sandbox.policy if self.sandbox else self._options.get("policy") or Policy()
        self.description = self.description or f"Run shell commands in a sandbox. {policy.describe()}"

    def _run(self, commands: str | list[str]) -> str:
        script = _script(commands)
        if not self.ask_human_input:
            return self.start().shell(script).observation
        with contextlib.suppress(EOFError):
            if input(f"{printable(script)}\nRun this in the sandbox? (y/n): ").strip().lower() in (
                "y",
                "yes",
            ):
                return self.start().shell(script, approve=lambda _: True).observation
        return "The user declined it, and nothing ran."

    async def _arun(self, commands: str | list[str]) -> str:
        if self.ask_human_input:
            return await asyncio.to_thread(self._run, commands)
        box = self.sandbox or await asyncio.to_thread(self.start)
        return (await box.ashell(_script(commands))).observation


def _script(commands: str | list[str]) -> str:
    if isinstance(commands, list):
        return "\n".join(commands)
    text = unwrapped(commands)
    with contextlib.suppress(ValueError, TypeError, RecursionError):  # a text agent writes a list as JSON
        if text.startswith("["):
            return "\n".join(json.loads(text))
    return text
