"""Where Sandcell keeps what outlasts a program, unless it is told another place."""

import os
from pathlib import Path


def state_folder() -> Path:
    """Returns the folder for chats, typed lines and workspaces. Raises RuntimeError if there is no home."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "sandcell")
