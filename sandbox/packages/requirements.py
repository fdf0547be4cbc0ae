"""What may be asked for as a package: a name, with extras, versions and a marker, but never an address."""

import re
from collections.abc import Iterable, Sequence

_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9._-]*[A-Za-z0-9])?"
_VERSION = r"(?:[=!~]=|[<>]=?) *[0-9][A-Za-z0-9.*+!]*"
_REQUIREMENT = re.compile(rf"({_NAME})(?:\[{_NAME}(?:, *{_NAME})*\])? *(?:{_VERSION}(?: *, *{_VERSION})*)?")
_FILE = re.compile(r"\.(whl|zip|egg|tar|t[gbx]z|tlz|tar\.\w+)\b", re.IGNORECASE)  # an installer would open it
# No comment, option or variable can be spelled with these, on a line of a requirements file.
_PLAIN = re.compile(r"""(?:(?! -)[\w .,*+!<>=~;'"()\[\]-])+""", re.ASCII)


def checked(packages: Iterable[str]) -> list[str]:
    """Returns the requirements sorted, in one spelling. Raises ValueError."""
    wanted = set()
    for package in packages:
        text = package.strip() if isinstance(package, str) else ""
        if len(text) > 200 or not (match := _REQUIREMENT.fullmatch(text)) or _FILE.search(text):
            raise ValueError(
                f"{package!r} is not a package's name. Give one such as polars or 'polars>=1': "
                "not an option, a path or a URL. For a folder of your own, use project= (--project)."
            )
        wanted.add(canonical(match[1]) + text[match.end(1) :].replace(" ", ""))
    return sorted(wanted)


def checked_with_markers(requirements: Iterable[str]) -> list[str]:
    """Checks a project's requirements as `checked` does, but allows markers. Raises ValueError."""
    from packaging.requirements import Requirement

    wanted = set()
    for text in requirements:
        parsed = Requirement(text)
        parsed.name = canonical(parsed.name)
        if parsed.url or _FILE.search(text) or not _PLAIN.fullmatch(str(parsed)):
            raise ValueError(f"{text!r} is not a package's name with versions")
        wanted.add(str(parsed))
    return sorted(wanted)


def merged(packages: Sequence[str], more: Sequence[str]) -> list[str]:
    """Returns both lists as one. A new requirement with versions takes the place of one of its name."""
    pinned = {name_of(each) for each in more if not set(each).isdisjoint("<=>")}
    return list(dict.fromkeys([*(each for each in packages if name_of(each) not in pinned), *more]))


def name_of(requirement: str) -> str:
    return canonical(re.split(r"[^\w.-]", requirement)[0])


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
