"""What may be asked for as a package: a name, with extras and versions, and nothing else."""

import re
from collections.abc import Iterable

_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9._-]*[A-Za-z0-9])?"
_VERSION = r"(?:[=!~]=|[<>]=?) *[0-9][A-Za-z0-9.*+!]*"
_REQUIREMENT = re.compile(rf"({_NAME})(?:\[{_NAME}(?:, *{_NAME})*\])? *(?:{_VERSION}(?: *, *{_VERSION})*)?")
_FILE = re.compile(r"\.(whl|zip|egg|tar|t[gbx]z|tlz|tar\.\w+)\b", re.IGNORECASE)  # an installer would open it


def checked(packages: Iterable[str]) -> list[str]:
    """Sorted, in one spelling. Raises ValueError."""
    wanted = set()
    for package in packages:
        text = package.strip() if isinstance(package, str) else ""
        if len(text) > 200 or not (match := _REQUIREMENT.fullmatch(text)) or _FILE.search(text):
            raise ValueError(
                f"{package!r} is not a package's name. Give one such as polars or 'polars>=1': "
                "not an option, a path or a URL."
            )
        wanted.add(canonical(match[1]) + text[match.end(1) :].replace(" ", ""))
    return sorted(wanted)


def name_of(requirement: str) -> str:
    return canonical(re.split(r"[^\w.-]", requirement)[0])


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
