"""What the command keeps of a question's tries, and what it says of them."""

from collections import defaultdict
from typing import Any

from ..tries.progress import Stop, TriesOutcome
from .record import ChatCell

_CUT_SHORT: dict[Stop, str] = {
    "irreversible": "a step did something that cannot be undone",
    "paused": "the run was paused",
    "busy": "a job, a thread, a process or other work was running",
    "changed": "something else can change the sandbox, or it has restarted",
    "no_checkpoint": "the sandbox could not keep a checkpoint",
    "model_error": "the model failed",
}


class StepsByTry:
    """Keeps each try's steps apart, so that only those of one try reach the report and the chat's record."""

    def __init__(self, steps: list[dict[str, Any]], cells: list[ChatCell]) -> None:
        self.number = 1  # of the try that is running
        self._steps = steps
        self._cells = cells
        self._start = len(cells)
        self._kept = 1
        self._set_aside: dict[int, tuple[list[dict[str, Any]], list[ChatCell]]] = defaultdict(
            lambda: ([], [])
        )

    def keep(self, number: int) -> None:
        """Makes the two lists hold the steps of that try."""
        self._set_aside[self._kept] = self._steps[:], self._cells[self._start :]
        self._steps[:], self._cells[self._start :] = self._set_aside[number]
        self._kept = number


def describe_tries(tries: TriesOutcome) -> str:
    """Says how far an answer was checked."""
    ran = tries["ran"]
    why = _CUT_SHORT.get(tries["stopped"])
    if ran == 1:
        return f"only one try ran, so nothing has checked it: {why}"
    if tries["agreed"] > 1:
        verdict = f"{tries['agreed']} of {ran} tries agreed; this is try {tries['chosen']}"
    elif tries["agreed"]:
        verdict = (
            f"none of the other tries agreed, so check this answer; it is try {tries['chosen']} of {ran}"
        )
    else:
        verdict = f"{ran} tries ran, and this one has no answer"
    if tries["stopped"] == "unanswered":
        return f"{verdict}. No more were started, as most had no answer"
    return f"{verdict}. No more could run: {why}" if why else verdict
