"""Keeps the content of withheld files out of what git prints from a repository's history."""

import fnmatch
import re
import shlex
from collections.abc import Sequence

from ..secret_names import SECRET_NAMES, TEMPLATE_NAMES
from .words import Refusal, Word, show

# For `grep -iE`.
PATHS = "(^|/)(" + "|".join(SECRET_NAMES).replace(".", r"\.").replace("*", "[^/]*") + ")(/|$)"
_IN_ANY_CASE = [
    re.sub("[a-z]", lambda found: f"[{found[0]}{found[0].upper()}]", name) for name in SECRET_NAMES
]
# Bash that prints attributes by which diffs and grep take these files for binary. A later line wins.
ATTRIBUTES = (
    f"names=({shlex.join(_IN_ANY_CASE)}); printf '\\n%s -diff' \"${{names[@]}}\"; "
    f"printf '\\n%s !diff' {shlex.join(TEMPLATE_NAMES)}; printf '\\n**/%s/** -diff' \"${{names[@]}}\""
)


def check_paths(command: str, operands: Sequence[Word], ranges: Sequence[Word]) -> None:
    """Attributes do not bind `REV:path`, `log -L range:path` or blame."""
    names = [word for word in operands if word != Word("--")]
    for word in (*names, *ranges):
        if word.late or not (":" in word.text or command == "blame"):
            continue
        if not word.known and (
            command != "blame" or len(names) > 1
        ):  # with no revision, blame needs the file
            raise Refusal(f"{show(word.text)} could name a withheld file for `git`. Use a `for` loop.")
        if not word.text.startswith((":!", ":^", ":(")) and _is_secret(word.text.rpartition(":")[2]):
            raise Refusal(f"{show(word.text)} has the name of a secret, which is withheld. Use other files.")


def _is_secret(path: str) -> bool:
    def matches(name: str, patterns: list[str]) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    *folders, file = path.lower().split("/")
    return any(matches(folder, SECRET_NAMES) for folder in folders) or (
        matches(file, SECRET_NAMES) and not matches(file, TEMPLATE_NAMES)
    )
