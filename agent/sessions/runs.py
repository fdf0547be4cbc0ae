"""Finds out when a graph's run ends and what it was resumed with, which LangChain tells no middleware.

`after_agent` only runs when all goes well. A callback hears of every ending, but middleware cannot add one to
the graph that it is in, so this one is registered for the process. It keeps nothing of a run that has ended.
"""

import asyncio
import itertools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook
from langgraph.config import get_config
from langgraph.types import Command


@dataclass(eq=False)
class GraphRun:
    """One run of a graph, a node or a tool, as LangChain's callbacks report it."""

    parent: "GraphRun | None"
    resume: object = None
    past_resume: bool = False  # this graph has gone on from the calls that the answer was for
    first_node: str | None = None
    ended: bool = False
    overtaken: bool = False  # by a later run of its conversation
    watched: bool = True
    clean_ups: list[Callable[[], object]] = field(default_factory=list)


class _RunWatcher(BaseCallbackHandler):
    run_inline = True
    ignore_llm = ignore_chat_model = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self) -> None:
        self.runs: dict[UUID | None, GraphRun] = {}

    def on_chain_start(
        self, serialized: Any, inputs: Any, *, run_id: UUID, parent_run_id: UUID | None = None, **kwargs: Any
    ) -> None:
        resume = inputs.resume if isinstance(inputs, Command) else None
        self.runs[run_id] = GraphRun(parent := self.runs.get(parent_run_id), resume)
        if parent:
            parent.first_node = parent.first_node or kwargs.get("name")

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        run = self.runs.pop(run_id, GraphRun(None))
        run.ended = True
        for clean_up in run.clean_ups:
            try:
                asyncio.get_running_loop()
            except RuntimeError:
                clean_up()
            else:  # it may wait for a step, and the step for the loop
                threading.Thread(target=clean_up).start()

    def on_tool_start(
        self, *args: Any, run_id: UUID, parent_run_id: UUID | None = None, **kwargs: Any
    ) -> None:
        self.runs[run_id] = GraphRun(self.runs.get(parent_run_id))

    on_chain_error = on_tool_end = on_tool_error = on_chain_end  # type: ignore[assignment]


_watcher = _RunWatcher()
register_configure_hook(ContextVar("sandcell_runs", default=_watcher), inheritable=True)


def began_at_tools() -> bool:
    """Says whether the calling node's graph was resumed from a pause inside a tool call."""
    return current_graph().first_node == "tools"


def resumed_with() -> object:
    """Returns the answer that this run, or one around it, was resumed with, until `forget_resume`."""
    current = itertools.takewhile(lambda run: not run.past_resume, _enclosing())
    return next((run.resume for run in current if run.resume is not None), None)


def forget_resume() -> None:
    """Forgets the answer that the calling node's graph was resumed with. Other graphs keep it."""
    current_graph().past_resume = True


def current_graph() -> GraphRun:
    """Returns the run of the calling node's graph. If it is `watched`, its `clean_ups` follow its end.

    It is not watched if this module was first imported from within an outer graph's run.
    """
    return next(itertools.islice(_enclosing(), 1, None), GraphRun(None, watched=False))


def is_outermost() -> bool:
    """Says whether the calling node's graph is known to run inside no other."""
    graph = current_graph()
    return graph.watched and graph.parent is None


def _enclosing() -> Iterator[GraphRun]:
    run = _watcher.runs.get(getattr(get_config().get("callbacks"), "parent_run_id", None))
    while run:
        yield run
        run = run.parent
