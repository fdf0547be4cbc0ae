"""Tells which agents are the same one, when LangGraph Server calls a graph factory anew for every run.

In any other program each agent is its own, whatever it was made with.
"""

import functools
import itertools
import sys
import uuid
import weakref
from typing import Any, NamedTuple

from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool

from sandbox import Pool

_COUNTER = "__sandcell_agents"
_pool_ids: weakref.WeakKeyDictionary[Pool, str] = weakref.WeakKeyDictionary()


class AgentPosition(NamedTuple):
    """The position of an agent among all that the server's factories make."""

    graph: str
    position: int  # among the agents of one call


class AgentOrigin(NamedTuple):
    """The place and the arguments with which a factory made an agent.

    Agents with equal origins use one sandbox for a thread. With equal `kind`s, they share only its saved
    state.
    """

    place: AgentPosition
    arguments: dict[str, object]
    kind: str  # all of the above in words, in which a function is only its name


def served_graph() -> str | None:
    """Returns the id of the graph that LangGraph Server is making or running here, if any."""
    config = var_child_runnable_config.get() or {}
    graph = config.get("configurable", {}).get("graph_id")
    return str(graph) if graph and "langgraph_api" in sys.modules else None


def origin_of(arguments: dict[str, object]) -> AgentOrigin | None:
    """Returns a new agent's origin, or None unless a graph factory is making it. Call it once for each."""
    config = var_child_runnable_config.get()
    graph = served_graph()
    if not (config and graph) or "langgraph_node" in config.get("metadata", {}):
        return None
    # The server makes this config for the one call, and a copy of it for the run.
    place = AgentPosition(graph, next(config["configurable"].setdefault(_COUNTER, itertools.count())))
    return AgentOrigin(place, arguments, repr((place, _describe(arguments))))


def _describe(value: Any) -> object:
    """Reduces a value to what stays the same when a factory defines its functions anew for each run."""
    match value:
        case dict():
            return sorted((str(name), _describe(each)) for name, each in value.items())
        case list() | tuple():
            return [_describe(each) for each in value]
        case Pool():
            return _pool_ids.setdefault(value, uuid.uuid4().hex)
        case BaseTool():
            return value.name
        case functools.partial():
            return _describe(value.func)
        case _ if callable(value):
            return [getattr(value, name, type(value).__name__) for name in ("__qualname__", "__name__")]
    return value
