"""Refuses to set a variable that bash or a program would act on. wire/variables.py has the lists."""

import re

from ..wire.variables import FIXED, LOCALES, SETTINGS, in_bash, is_name, may_hold
from .words import Refusal, show

# With their prefix these would do nothing, but whoever sets one expects an effect.
_MEANT_TO_ACT = re.compile(
    r"(LD_|GIT_|BASH).*|(MAN)?PAGER|ENV|CDPATH|GLOBIGNORE|SHELLOPTS|POSIXLY_CORRECT|PS4"
)


def settable(name: str, value: str | None = None) -> str:
    """Bash's name for a variable that is being set. `value` is None unless it is written out."""
    if not is_name(name):
        raise Refusal(f"{show(name)} is not a variable's name. Write one out, such as `line`.")
    if name in FIXED or _MEANT_TO_ACT.fullmatch(name):
        raise Refusal(f"{show(name)} cannot be set. For a value of your own, use a name in lower case.")
    if name in LOCALES and (value is None or not may_hold(name, value)):
        raise Refusal(f"{show(name)} can only be set to C, or to a UTF-8 locale that is written out.")
    return in_bash(name)


def exportable(name: str, value: str | None, written: str) -> str:
    """Checks the name of a variable that a program is to see."""
    if name not in SETTINGS:
        raise Refusal(
            f"{show(written)} is not allowed: only settings such as LC_ALL and TZ may reach a program. "
            "Give the value as an argument, or set a plain variable: `name=value; ...`."
        )
    return settable(name, value)
