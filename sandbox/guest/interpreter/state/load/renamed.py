"""The guest's modules that saved sessions name, and that have moved since.

A variable can hold an exception of the guest's own, whose pickle names its class by module.
"""

from ..common.ownership import GUEST

_INTERPRETER = f"{GUEST}.guest.interpreter"
_MOVED = {
    f"{_INTERPRETER}.guards": f"{_INTERPRETER}.restricted.guards",
    f"{_INTERPRETER}.language": f"{_INTERPRETER}.restricted.language",
}


def module_now(saved_name: str) -> str:
    return _MOVED.get(saved_name, saved_name)
