"""What a stored session says when it comes back as something other than it was."""

from ..errors import StateDamaged
from ..host.pending import PendingNotes
from .conversation import OlderState
from .unsaved import Unsaved

NOT_TAKEN_BACK = "A step was stopped before it reported back, and what it changed is still there."


def came_back(account: Unsaved, has_died: bool) -> PendingNotes:
    cause = "The sandbox ended" if has_died else "The session ended before it could be saved"
    note = f"{cause}, and came back at its last stored state. {account.describe_changes()}"
    return PendingNotes("some" if account.count else "none", [note])


def variables_came_back(account: Unsaved) -> PendingNotes:
    note = (
        "The interpreter was lost, and the variables came back at the last stored state. "
        f"{account.describe_changes()} The files are as they were just now."
    )
    return PendingNotes("some" if account.count else "none", [note])


def without_later_changes(damage: StateDamaged) -> str:
    return f"{damage} It came back as its last step left it, without any change made after that."


def still_has_them(state: OlderState) -> str:
    return f"Some variables did not load in this sandbox. The store's state {state.name} still has them."


def offer(damage: StateDamaged, older: OlderState | None) -> StateDamaged:
    """Gives the error for a user who is to choose what becomes of a damaged session."""
    if not older:
        return StateDamaged(f"{damage} No older state is whole. Store.delete(name) lets it start anew.")
    error = StateDamaged(
        f"{damage} Its state {older}, is whole. Store.revert(name, {older.name!r}) goes back."
    )
    error.older_state = older.name
    return error
