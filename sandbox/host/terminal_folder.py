"""Finds out where the terminal's last `cd` has left it."""

from ..wire import messages as wire
from .connection import Connection


def terminal_folder(connection: Connection) -> str:
    """Returns the folder relative to the workspace. It is only the guest's word."""
    with connection.look():
        # Every listing tells of the terminal, and that of a root which does not exist holds nothing else.
        return connection.ask_retrying(wire.ListTree(after="", root=-1), wire.TreeList).terminal.folder
