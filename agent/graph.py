"""create_sandbox_agent: LangChain's agent, with a sandbox under it and any model over it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Unpack, get_args

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ToolErrorMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Checkpointer

from sandbox import Pool, Sandbox, SandboxOptions, Store
from sandbox.host.sharing import HostPath
from sandbox.lists import as_list

from .models import load_model, with_context
from .prompting.prompt import INSTRUCTIONS
from .protocol.exchange import Protocol
from .protocol.middleware import ProtocolMiddleware
from .protocol.structured import AnswerFormat
from .sessions.decisions import with_binding_decisions
from .sessions.middleware import IDLE_SECONDS, SandboxMiddleware
from .sessions.ordering import TOOL_NAMES
from .sessions.registry import current_session
from .sessions.rerouting import ReroutingMiddleware
from .tries.middleware import TriesMiddleware
from .tries.progress import MAX_TRIES
from .tries.sampling import SamplingMiddleware


def create_sandbox_agent(
    model: BaseChatModel | str | None = None,
    tools: Sequence[BaseTool | Callable[..., Any]] = (),
    *,
    protocol: Protocol = "auto",
    system_prompt: str | None = None,
    response_format: Any = None,
    max_steps: int | None = None,
    tries: int = 1,
    context_tokens: int | None = None,
    checkpointer: Checkpointer = None,
    middleware: Sequence[AgentMiddleware[Any, Any, Any]] = (),
    sandbox: Sandbox | None = None,
    pool: Pool | None = None,
    store: Store | HostPath | None = None,
    idle_timeout: float | None = IDLE_SECONDS,
    show_figures: bool | None = None,
    **options: Unpack[SandboxOptions],
) -> CompiledStateGraph[Any, Any, Any, Any]:
    """Makes a graph like `create_agent`'s, with the `python` and `terminal` tools beside `tools`.

    Args:
        model: a chat model, or a name for `load_model`.
        protocol: how the model calls tools. "auto" starts with "native" and moves to "text" if it must.
        system_prompt: added to the agent's own instructions.
        response_format: a schema, as in `create_agent`. The answer is then in `structured_response`.
        max_steps: how many replies with calls the model may make for one question. By default 12, and
            60 in a sandbox with a project.
        tries: the most tries at a question, each from the same variables and files. The answer that most of
            them give goes on, and its `response_metadata["tries"]` says how many agreed.
        context_tokens: the model's context size, if its profile does not give it.
        sandbox, pool, store, idle_timeout, show_figures: as in `SandboxMiddleware`.
        options: the arguments of `Sandbox`.

    Raises:
        ModelError: the model cannot be loaded. Running the graph raises it if the model fails.
    """
    if protocol not in get_args(Protocol):
        raise ValueError(f"protocol must be 'auto', 'native' or 'text', and is {protocol!r}.")
    if any(number is not None and number < 1 for number in (max_steps, context_tokens)):
        raise ValueError("max_steps and context_tokens must be at least 1.")
    if not (isinstance(tries, int) and 1 <= tries <= MAX_TRIES):
        raise ValueError(f"tries must be a whole number from 1 to {MAX_TRIES}, and is {tries!r}.")
    tools = as_list("tools", tools)
    if odd := [tool for tool in tools if not (isinstance(tool, BaseTool) or callable(tool))]:
        raise TypeError(f"tools takes LangChain tools and functions, and holds {odd[0]!r:.100}.")
    middleware = as_list("middleware", middleware, AgentMiddleware)
    names = [tool.name if isinstance(tool, BaseTool) else tool.__name__ for tool in tools]
    if taken := set(TOOL_NAMES).intersection(names):  # it would replace ours, and run on the host
        raise ValueError(f"The tool name {min(taken)!r} belongs to the sandbox. Rename your tool.")
    if response_format and (taken := {*TOOL_NAMES, *names}.intersection(AnswerFormat(response_format).names)):
        raise ValueError(f"response_format has the name of the tool {min(taken)!r}. Rename one of them.")
    new_sandboxes: Callable[..., SandboxMiddleware] = (
        partial(TriesMiddleware, tries) if tries > 1 else SandboxMiddleware
    )
    sandboxes = new_sandboxes(
        sandbox=sandbox,
        pool=pool,
        store=store,
        idle_timeout=idle_timeout,
        show_figures=show_figures,
        **options,
    )
    sandboxes.recovers = sandboxes.reroutes = False
    if model is None or isinstance(model, str):
        model = load_model(model)
    model = with_context(model, context_tokens)
    # A failure of the user's own tool is for the model to handle; a SandboxError is for the user.
    own_errors = any(isinstance(each, ToolErrorMiddleware) for each in middleware)
    errors = ToolErrorMiddleware(lambda error, _: f"{type(error).__name__}: {error}"[:2000], tools=[*names])
    stack: list[AgentMiddleware[Any, Any, Any]] = [
        sandboxes,
        *([errors] if names and not own_errors else []),
        *with_binding_decisions(middleware),
        ReroutingMiddleware(middleware),
        ProtocolMiddleware(protocol, max_steps, context_tokens, lambda: current_session().briefing),
        *([SamplingMiddleware()] if tries > 1 else []),
    ]
    instructions = "\n\n".join(filter(None, [INSTRUCTIONS, system_prompt]))
    return create_agent(
        model,
        tools,
        system_prompt=instructions,
        response_format=response_format,
        middleware=stack,
        checkpointer=checkpointer,
    )
