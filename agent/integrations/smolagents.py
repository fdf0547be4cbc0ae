"""An executor for smolagents' `CodeAgent`: the model's code runs in a sandbox, and its tools on the host."""

# ruff: noqa: E402
import re
from collections.abc import Callable, Iterator
from typing import Any, Unpack

from sandbox import Sandbox, SandboxOptions, State, StopSnippet
from sandbox.extras import require
from sandbox.text import printable

require("smolagents", extra="smolagents")

from smolagents.agent_types import AgentType
from smolagents.local_python_executor import CodeOutput, InterpreterError, LocalPythonExecutor, PythonExecutor

from ..sessions.lease import Lease, Leaseholder
from .variables import SentVariables

_FINAL_ANSWER = "final_answer"
_NOT_A_CALL = re.compile(r"(?<=def )\w+|\b\w+\b(?!\()")  # finds each name that may be assigned to


class SandcellExecutor(Leaseholder, PythonExecutor):  # type: ignore[misc]
    """Give it to `CodeAgent(executor=...)`. It takes a sandbox of yours, or starts one from the options.

    Attributes:
        sandbox: where the code runs.
        state: what the last step printed, which is where `CodeAgent` looks after an error.
    """

    def __init__(self, sandbox: Sandbox | None = None, **options: Unpack[SandboxOptions]) -> None:
        self._lease = Lease(sandbox, **options)
        self.sandbox = self._lease.open()
        self.state = {"_print_outputs": ""}
        self._tools: dict[str, Any] = {}
        self._variables: dict[str, Any] = {}

    def send_tools(self, tools: dict[str, Any]) -> None:
        """Replaces the tools and managed agents that the code can call.

        Raises:
            ValueError: a managed agent, at any depth, would run code on the host or in this sandbox.
        """
        for name, executor in _executors_of(tools):
            if isinstance(executor, LocalPythonExecutor):
                raise ValueError(
                    f"The managed agent {name} would run its code on the host, outside any sandbox. "
                    "Give it executor=SandcellExecutor()."
                )
            if getattr(executor, "sandbox", None) is self.sandbox:
                raise ValueError(
                    f"The managed agent {name} needs a sandbox of its own, as its manager's is busy."
                )
        self._tools = dict(tools)

    def send_variables(self, variables: dict[str, Any]) -> None:
        """Copies the variables into the sandbox. Raises ValueError, naming one that cannot go."""
        self._variables = _raw(dict(variables))
        SentVariables().send(self.sandbox, self._variables)

    def __call__(self, code_action: str) -> CodeOutput:
        """Runs one step's code. Raises InterpreterError, with the text for the model, if that fails."""
        answers: list[Any] = []
        functions = [_host_function(name, tool, answers) for name, tool in self._tools.items()]
        self.state["_print_outputs"] = ""
        result = self.sandbox.python(code_action, functions=functions)
        logs = self.state["_print_outputs"] = printable(result.stdout + result.stderr)
        notes = [*result.notes, *self._uncover_tools(code_action, result.ok)]
        if result.state is State.LOST:
            notes += self._resend_variables()
        if not (result.ok or answers):
            reason = result.error or f"The code exited with status {result.exit_code}."
            raise InterpreterError(printable("\n".join([reason, *notes])))
        if notes:
            logs = "\n".join([*logs.splitlines(), *notes, ""])
        if answers:
            return CodeOutput(answers[0], logs, is_final_answer=True)
        return CodeOutput(result.value and printable(result.value), logs, is_final_answer=False)

    def cleanup(self) -> None:
        """Closes the sandbox, unless it is the caller's. The end of `with CodeAgent(...)` calls this."""
        self.close()

    def _resend_variables(self) -> list[str]:
        """Sends those that the session lacks, as the model cannot make them again. Returns a note on that."""
        present = self.sandbox.variables()
        lost = {name: value for name, value in self._variables.items() if name not in present}
        SentVariables().send(self.sandbox, lost)
        return [f"These are back, as they were first given: {', '.join(lost)}."] if lost else []

    def _uncover_tools(self, code: str, ok: bool) -> list[str]:
        """Renames any variable that hides a tool, or `final_answer = 5` would spoil every later step.

        Returns a note on each. A step that only called the tools, and went well, is spared the search.
        """
        suspects = set(_NOT_A_CALL.findall(code) if ok else self._tools)
        if not (names := sorted((suspects & self._tools.keys()) - self._variables.keys())):
            return []
        renamed = self.sandbox.call_in_session(_rename_variables, names)
        return [
            f"{name} is a tool, so the variable of that name is now called {name}_variable."
            for name in names
            if name in renamed
        ]


def _executors_of(tools: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the name and the executor of each `CodeAgent` among the tools, and among those they manage."""
    pending = list(tools.items())
    seen = set()  # agents may manage each other
    while pending:
        name, tool = pending.pop()
        if id(tool) not in seen:
            seen.add(id(tool))
            pending += getattr(tool, "managed_agents", {}).items()
            if executor := getattr(tool, "python_executor", None):
                yield name, executor


def _host_function(name: str, tool: Any, answers: list[Any]) -> Callable[..., Any]:
    """Makes a host function of a tool or a managed agent. The final answer is added to `answers`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if answers:  # a bare `except:` has caught the stop
            raise StopSnippet
        # smolagents takes more, such as a managed agent's `max_steps`, which are not the model's to set.
        if unknown := kwargs.keys() - tool.inputs.keys():
            raise TypeError(f"it takes no argument {min(unknown)!r}, but only {', '.join(tool.inputs)}")
        value = tool(*args, **kwargs)
        if name != _FINAL_ANSWER:
            return _raw(value)
        answers.append(value)
        raise StopSnippet

    call.__name__ = name
    call.__doc__ = tool.description
    return call


def _raw(value: Any) -> Any:
    """Takes smolagents' wrappers off texts and images, such as another agent's answer."""
    if isinstance(value, AgentType):
        return value.to_raw()
    if type(value) is dict:
        return {key: _raw(item) for key, item in value.items()}
    return type(value)(map(_raw, value)) if type(value) in (list, tuple) else value


def _rename_variables(names: list[str]) -> list[str]:
    """Runs in the session."""
    import sys

    variables = vars(sys.modules["__main__"])
    found = [name for name in names if name in variables]
    variables.update({f"{name}_variable": variables.pop(name) for name in found})
    return found
