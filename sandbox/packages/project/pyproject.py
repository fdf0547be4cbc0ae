"""Reads the tables of pyproject.toml that a build does not pass on: groups, and each tool's own."""

import fnmatch
import posixpath
import re
from typing import Any

from ..requirements import canonical
from .files import BadProject, table, texts
from .needs import FOR_TESTS, Needs

_WHERE = "pyproject.toml"


def read_groups(needs: Needs, document: dict[str, Any]) -> None:
    """Takes what the project needs for its tests and its development. Raises BadProject."""
    tool = table(document, "tool")
    uv = table(tool, "uv")
    poetry = table(tool, "poetry")
    groups = {canonical(name): each for name, each in table(document, "dependency-groups").items()}
    defaults = list(groups) if uv.get("default-groups") == "all" else texts(uv.get("default-groups"), _WHERE)
    lists = [_flattened(groups, [*FOR_TESTS, *map(canonical, defaults)]), uv.get("dev-dependencies")]
    lists += [table(tool, "pdm", "dev-dependencies").get(name) for name in FOR_TESTS]
    for name in "default", "hatch-test", *FOR_TESTS:
        environment = table(tool, "hatch", "envs", name)
        lists += [environment.get("dependencies"), environment.get("extra-dependencies")]
        needs.folders.append((".", set(texts(environment.get("features"), _WHERE))))
    for text in (text for each in lists for text in texts(each, _WHERE)):
        if not re.search(r"\{(matrix|env)", text):  # only hatch can fill these in
            needs.add(text, _WHERE)
    for text in texts(uv.get("constraint-dependencies"), _WHERE):
        needs.constrain(text, _WHERE)
    read_poetry(needs, table(poetry, "dev-dependencies"))
    for name in FOR_TESTS:
        read_poetry(needs, table(poetry, "group", name, "dependencies"))
    names_an_index = any(re.search("index|find-links", key) for key in (*uv, *needs.files.toml("uv.toml")))
    if names_an_index or poetry.get("source") or table(tool, "pdm").get("source"):
        needs.pass_over_index("the project")


def read_uv_sources(needs: Needs, document: dict[str, Any], folder: str) -> None:
    """Notes which packages are said to come from elsewhere than an index. Raises BadProject."""
    for name, source in table(document, "tool", "uv", "sources").items():
        source = table(source[0] if isinstance(source, list) and source else source)
        if source.get("workspace"):
            needs.places[canonical(name)] = _workspace_members(needs).get(canonical(name), "")
        elif "index" not in source:
            needs.places[canonical(name)] = needs.place(str(source.get("path", "/")), folder)


def read_poetry(needs: Needs, dependencies: dict[str, Any]) -> None:
    """Takes a table in Poetry's own notation. Raises BadProject."""
    for name, given in dependencies.items():
        for choice in given if isinstance(given, list) else [given]:
            details = choice if isinstance(choice, dict) else {"version": choice}
            if name == "python" or details.get("optional"):
                continue
            if details.keys() & {"git", "url", "path", "file"}:
                needs.places[canonical(name)] = needs.place(str(details.get("path", "/")), ".")
            extras = ",".join(texts(details.get("extras"), _WHERE))
            versions = ",".join(sign + version for sign, version in _bounds(details.get("version", "*")))
            markers = [f"python_version {sign} '{v}'" for sign, v in _bounds(details.get("python", "*"))]
            markers += [f"sys_platform == '{details['platform']}'"] if "platform" in details else []
            markers += [f"({details['markers']})"] if "markers" in details else []
            needs.add(f"{name}[{extras}]{versions}; {' and '.join(markers)}".removesuffix("; "), _WHERE)


def _bounds(written: object) -> list[tuple[str, str]]:
    """Turns Poetry's range into comparisons. Of several it takes the last, by custom the newest."""
    bounds = []
    for sign, version in re.findall(r"([<>=!~^]*) *(\d[\w.*+!-]*)", str(written).rpartition("|")[2]):
        if sign not in ("^", "~"):
            bounds.append(("==" if sign in ("", "=") else sign, version))
            continue
        numbers = [int(each) for each in re.split(r"[^\d.]", version)[0].split(".") if each]
        place = min(1, len(numbers) - 1)
        if sign == "^":
            place = next((at for at, number in enumerate(numbers) if number), len(numbers) - 1)
        above = ".".join(map(str, [*numbers[:place], numbers[place] + 1]))
        bounds += [(">=", version.removesuffix(".*")), ("<", above)]
    return bounds


def _flattened(groups: dict[str, Any], names: list[str]) -> list[object]:
    entries: list[object] = []
    for name in names:  # the list grows as groups include others
        if not isinstance(group := groups.get(name, []), list):
            raise BadProject(_WHERE, f"the dependency group {name} is not a list")
        for entry in group:
            if not (included := table(entry).get("include-group")):
                entries.append(entry)
            elif canonical(str(included)) not in names:
                names.append(canonical(str(included)))
    return entries


def _workspace_members(needs: Needs) -> dict[str, str]:
    """The folder of each package in uv's workspace, by name."""
    patterns = texts(table(needs.files.toml(_WHERE), "tool", "uv", "workspace").get("members"), _WHERE)
    folders = [posixpath.dirname(name) for name in needs.files.names() if name.endswith(f"/{_WHERE}")]
    members = [each for pattern in patterns for each in fnmatch.filter(folders, posixpath.normpath(pattern))]
    names = {
        each: table(needs.files.toml(f"{each}/{_WHERE}"), "project").get("name") for each in (".", *members)
    }
    return {canonical(str(name)): folder for folder, name in names.items()}
