"""create_sandbox_agent: LangChain's agent, with a sandbox under it and any model over it."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ToolErrorMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Checkpointer

from .models import load_model
from .prompting.prompt import INSTRUCTIONS
from .protocol.middleware import Protocol, ProtocolMiddleware
from .sessions.middleware import SandboxMiddleware


def create_sandbox_agent(
    model: BaseChatModel | str | None = None,
    tools: Sequence[BaseTool | Callable[..., Any]] = (),
    *,
    protocol: Protocol = "auto",
    system_prompt: str | None = None,
    max_steps: int = 12,
    context_tokens: int | None = None,
    checkpointer: Checkpointer = None,
    middleware: Sequence[AgentMiddleware[Any, Any, Any]] = (),
    **sandbox_options: Any,
) -> CompiledStateGraph[Any, Any, Any, Any]:
    """A graph like `create_agent`'s, with the `python` and `terminal` tools beside `tools`.

    Args:
        model: a chat model, or a name for `load_model`.
        protocol: how the model calls tools. "auto" starts with "native" and moves to "text" if it must.
        system_prompt: added to the agent's own instructions.
        max_steps: how many replies with calls the model may make for one question.
        context_tokens: the model's context size, if its profile does not give it.
        sandbox_options: the arguments of `SandboxMiddleware`: `sandbox=`, `pool=`, or those of `Sandbox`.

    Raises:
        ModelError: the model cannot be loaded. Running the graph raises it if the model fails.
    """
    if protocol not in get_args(Protocol):
        raise ValueError(f"protocol must be 'auto', 'native' or 'text', and is {protocol!r}.")
    if max_steps < 1 or (context_tokens is not None and context_tokens < 1):
        raise ValueError("max_steps and context_tokens must be at least 1.")
    names = [tool.name if isinstance(tool, BaseTool) else tool.__name__ for tool in tools]
    if taken := {"python", "terminal"}.intersection(names):  # it would replace ours, and run on the host
        raise ValueError(f"The tool name {min(taken)!r} belongs to the sandbox. Rename your tool.")
    sandboxes = SandboxMiddleware(**sandbox_options)
    if model is None or isinstance(model, str):
        model = load_model(model)
    # A failure of the user's own tool is for the model to handle; a SandboxError is for the user.
    own_errors = any(isinstance(each, ToolErrorMiddleware) for each in middleware)
    errors = ToolErrorMiddleware(lambda error, _: f"{type(error).__name__}: {error}"[:2000], tools=[*names])
    stack: list[AgentMiddleware[Any, Any, Any]] = [
        sandboxes,
        *([] if own_errors else [errors]),
        *middleware,
        ProtocolMiddleware(model, protocol, max_steps, context_tokens),
    ]
    instructions = "\n\n".join(filter(None, [INSTRUCTIONS, system_prompt]))
    return create_agent(model, tools, system_prompt=instructions, middleware=stack, checkpointer=checkpointer)
