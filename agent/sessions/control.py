"""Lets the caller of a graph stop it and answer its approvals."""

import threading
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass, field
from typing import TypeVar

from langchain_core.runnables import RunnableConfig

from sandbox.approval import Approver

from .background import in_background

T = TypeVar("T")
CONTROL_KEY = "sandcell_control"  # in the config's "configurable"


class TurnCancelled(BaseException):
    """Unwinds the graph past every `except Exception`."""


@dataclass
class TurnControl:
    """The caller's means to cancel a turn and to approve its steps. It travels in the run's config."""

    cancel: threading.Event = field(default_factory=threading.Event)  # set it to stop the running step
    approve: Approver | None = None
    has_asked: bool = False  # `approve` has put something to a person

    @staticmethod
    def of(config: RunnableConfig | None) -> "TurnControl | None":
        control: TurnControl | None = (config or {}).get("configurable", {}).get(CONTROL_KEY)
        return control

    def unless_cancelled(self, work: Callable[[], T]) -> T:
        """Runs `work`, but raises TurnCancelled as soon as the turn is cancelled.

        A silent server cannot be hurried, so `work` is then left behind and its result is dropped.
        """
        if not self.cancel.is_set():
            future = in_background(work)
            while not self.cancel.is_set():
                if wait([future], 0.05).done:
                    return future.result()
        raise TurnCancelled
