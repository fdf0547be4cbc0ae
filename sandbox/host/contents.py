"""Saves and restores all that a sandbox holds, and notes for the next result how a restore differs."""

from ..limits import Limits
from ..wire import messages as wire
from . import job_commands, saved
from .connection import Connection
from .pending import PendingNotes
from .saved import Blocks, SavedState
from .saver import Saver, verify


class Contents:
    """One sandbox's variables and files. Use it during a turn. Its methods raise SandboxError."""

    def __init__(self, guest: Connection, limits: Limits, insists: bool = False) -> None:
        self._guest = guest
        self._limits = limits
        self._saver = Saver(guest, limits, insists=insists)

    def save(self, blocks: Blocks) -> SavedState:
        jobs = self._guest.jobs.commands_running()  # first, as one that ends meanwhile may still write
        state = self._saver.save(blocks, self._guest.withheld)
        if jobs:
            state.jobs = [command[:200] for command in jobs]
        return state

    def check(self, state: SavedState, blocks: Blocks) -> None:
        """Raises unless the state is whole and fits the limits. It reads every block."""
        saved.require_room(state, self._limits)
        verify(state, blocks)

    def restore(
        self, state: SavedState, blocks: Blocks, keep_files: bool = False, reseeds: bool = False
    ) -> None:
        """Replaces the variables and the files. Call `check` first if there is anything to lose."""
        restored = self._saver.restore(
            self._guest.live_packages.without_copies(state), blocks, keep_files, reseeds
        )
        self._guest.pending = PendingNotes()  # it was about what has just been replaced
        self._guest.withheld = sorted({*self._guest.withheld, *state.withheld})
        self._guest.put_packages_back()
        self._note(state, restored.missing, restored.left_out)
        if state.jobs:
            listed = ", ".join(map(job_commands.short, state.jobs[: wire.MAX_RUNNING_JOBS]))
            note = f"The session was restored without its jobs. These had not finished: {listed}."
            self._guest.pending.add(PendingNotes(notes=[note]))

    def restore_variables(self, state: SavedState, blocks: Blocks) -> None:
        """Replaces the variables and the terminal's state, and leaves the files as they are."""
        self._guest.ask(wire.Reset(), wire.Done)
        self._guest.ask(wire.SetTerminal(state=state.terminal), wire.Done)
        restored = self._saver.load_variables(state, blocks)
        self._note(state, restored.missing, restored.left_out)

    def _note(self, state: SavedState, missing: dict[str, str], left_out: list[str]) -> None:
        self._guest.missing = missing
        known = set(state.already_missing)
        pending = PendingNotes(
            missing={name: reason for name, reason in missing.items() if name not in known}
        )
        if left_out:
            listed = " ".join("; ".join(left_out).split())
            pending.notes.append(f"The session was restored without: {listed}.")
        self._guest.pending.add(pending)
