"""Turns the wheel that a build makes of a project into what leads imports to its working copy.

Such a wheel names the workspace that it was built in, which is at another path in a later sandbox.
"""

import contextlib
import email
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from packaging.specifiers import SpecifierSet

from ..environments import BuildFailed
from ..requirements import canonical
from .needs import PROJECT_URI

# For a package whose folder has another name, which no entry of `sys.path` can lead to.
_REDIRECT = """import importlib.util, os, sys
path = os.environ.get("SANDCELL_WORKSPACE", "/workspace") + {path!a}
path += "/__init__.py" if os.path.isdir(path) else ".py"
spec = importlib.util.spec_from_file_location(__name__, path)
sys.modules[__name__] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[__name__])
"""
_EXTRA = re.compile(r"""\bextra *== *['"]([^'"]*)['"]""")


@dataclass
class Distribution:
    name: str
    requires: list[str]  # as in a wheel's metadata, where a marker tells which extra one belongs to
    files: dict[str, str] = field(default_factory=dict)
    paths: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def requirements(self, extra: str) -> list[str]:
        """Returns the requirements of one extra, or with "" those that it always has."""

        def settled(term: re.Match[str]) -> str:
            return "python_version > '0'" if canonical(term[1]) == extra else "python_version < '0'"

        chosen = (each for each in self.requires if extra in map(canonical, _EXTRA.findall(each) or [""]))
        return [_EXTRA.sub(settled, each) for each in chosen]


def read_wheel(members: Mapping[str, bytes], workspace: str, is_editable: bool, python: str) -> Distribution:
    """Reads a wheel, given the content of each file and the Python's version. Raises BuildFailed."""
    texts = {name: data.decode(errors="replace") for name, data in members.items() if b"\0" not in data}
    found = (text for name, text in texts.items() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
    metadata = email.message_from_string(next(found, ""))
    if not metadata["Name"]:
        raise BuildFailed("Its wheel has no metadata.")
    requires = [" ".join(each.split()) for each in metadata.get_all("Requires-Dist", [])]
    requires = [each.replace(f"file://{workspace}", PROJECT_URI) for each in requires]
    distribution = Distribution(canonical(metadata["Name"]), requires)
    with contextlib.suppress(ValueError):
        if not (wanted := SpecifierSet(metadata.get("Requires-Python", ""))).contains(python):
            distribution.notes.append(f"The project needs Python {wanted}, and the sandbox has {python}.")
    for name, text in texts.items():
        is_pointer = "/" not in name and ("editable" in name or workspace in text)
        if is_pointer:
            _follow(distribution, text, workspace)
        elif script := re.fullmatch(r"[^/]+\.data/scripts/([^/]+)", name):
            distribution.files[f"bin/{script[1]}"] = text
        elif is_editable or ".dist-info/" in name:
            distribution.files[name] = text
    return distribution


def _follow(distribution: Distribution, text: str, workspace: str) -> None:
    """Reads a `.pth` file, or the module in which setuptools or `editables` maps names to paths."""
    inside = rf"{re.escape(workspace)}(/[^'\n]*|)"
    paths = re.findall(rf"^{inside}$", text, re.MULTILINE)
    for module, written in re.findall(rf"'([\w.]+)'[:,] '{inside}'", text):
        path = re.sub(r"(/__init__)?\.py$", "", written)
        steps = "/" + module.replace(".", "/")
        if path.endswith(steps):
            paths.append(path.removesuffix(steps))
        else:
            distribution.files[f"{steps[1:]}.py"] = _REDIRECT.format(path=path)
    distribution.paths += [posixpath.normpath(f".{path}") for path in paths]
