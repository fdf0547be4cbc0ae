"""Takes the versions from a lock file, and none of its addresses."""

from collections import Counter
from typing import Any

from ..requirements import canonical, checked_with_markers
from .files import BadProject, ProjectFiles, table

_NAMES = ("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml")
_NOT_FROM_AN_INDEX = {"git", "vcs", "url", "path", "directory", "archive", "editable", "virtual"}


def locked_versions(files: ProjectFiles) -> list[str]:
    """Returns each `name==version`, with a marker where the name has several. Raises BadProject."""
    if not (lock := next((name for name in _NAMES if name in files), None)):
        return []
    document = files.toml(lock)
    try:
        packages = list(filter(_is_from_an_index, document.get("package") or document.get("packages") or ()))
        counts = Counter(canonical(each["name"]) for each in packages)
        pins = []
        for each in packages:
            if counts[canonical(each["name"])] == 1:
                pins.append(f"{each['name']}=={each['version']}")
            elif marker := _marker(each):
                pins.append(f"{each['name']}=={each['version']}; {marker}")
        return checked_with_markers(pins)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise BadProject(lock, f"a package in it is malformed ({error})") from None


def _is_from_an_index(package: dict[str, Any]) -> bool:
    source = table(package, "source")
    if "type" in source:  # Poetry's
        return source["type"] in ("legacy", "pypi", "PyPI")
    # PDM lists a package once more for each of its extras.
    is_repeated = isinstance(package.get("extras"), list)
    return "version" in package and not is_repeated and _NOT_FROM_AN_INDEX.isdisjoint([*package, *source])


def _marker(package: dict[str, Any]) -> str:
    given = package.get("resolution-markers") or package.get("markers") or package.get("marker") or []
    markers = [given] if isinstance(given, str) else given.values() if isinstance(given, dict) else given
    return " or ".join(f"({each})" for each in markers if "extra" not in each and "groups" not in each)
