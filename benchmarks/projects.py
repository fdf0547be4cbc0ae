"""Works on public projects as a new user would: runs the tests, plants a bug, sees it caught, and fixes it.

The targets: a second start, offline, takes at most 1.5 times a plain one with the same files copied in; and a
suite takes at most 1.15 times its time outside. For that comparison this script installs the projects and
runs their tests ON THIS MACHINE, which Sandcell itself never does.

The Node project needs npm here, and on docker an image from `sandcell build --image NAME --apt nodejs npm`.
"""

import dataclasses
import logging
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from measure import Samples, Stopwatch, argument_parser, check, timed
from unearth import PackageFinder
from uv import find_uv_bin

from sandbox import Limits, Sandbox
from sandbox.backends import NAMES
from sandbox.packages import indexes


@dataclasses.dataclass(frozen=True)
class Project:
    release: str
    built_with: str
    path: str  # of the file in which the bug is planted
    right: str
    wrong: str
    command: str = "pytest -q"

    @property
    def is_node(self) -> bool:
        return self.built_with == "npm"


PROJECTS = {
    "inflection": Project("inflection==0.5.1", "setup.py", "inflection/__init__.py", '"st"', '"ts"'),
    "pluggy": Project(
        "pluggy==1.7.0", "setuptools-scm", "src/pluggy/_execution.py", "reversed(hook_impls)", "hook_impls"
    ),
    # Its benchmarks would run for a fixed time.
    "humanize": Project(
        "humanize==4.17.0",
        "hatchling",
        "src/humanize/filesize.py",
        "1024",
        "1023",
        "pytest -q --benchmark-disable",
    ),
    "blinker": Project("blinker==1.9.0", "flit", "src/blinker/base.py", "if self.is_muted", "if True"),
    "tomlkit": Project("tomlkit==0.15.3", "poetry", "tomlkit/items.py", "TRUE: True", "TRUE: False"),
    "dep-logic": Project(
        "dep-logic==0.8.1", "pdm", "src/dep_logic/specifiers/range.py", "return True", "return False"
    ),
    "node": Project("json-stable-stringify@1.0.1", "npm", "index.js", ".sort(", ".reverse(", "npm test"),
}
PINS = "import importlib.metadata as m; print(*(f'{d.name}=={d.version}' for d in m.distributions()))"
START = """
import logging, sys, time
from sandbox import Sandbox
logging.disable()
began = time.perf_counter()
with Sandbox(sys.argv[1], image=sys.argv[2] or None, **{sys.argv[3]: sys.argv[4]}):
    print((time.perf_counter() - began) * 1000)
"""


def run(*words: object, folder: Path, **options: object) -> str:
    command = list(map(str, words))
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True, **options).stdout


def download(project: Project, folder: Path) -> Path:
    """Unpacks the project's source release, and gives its folder."""
    if not project.is_node:
        finder = PackageFinder(no_binary=[":all:"])
        return finder.download_and_unpack(
            finder.find_best_match(project.release).best.link, folder / "source"
        )
    with tarfile.open(folder / run("npm", "pack", project.release, folder=folder).strip()) as archive:
        archive.extractall(folder, filter="data")
    run("npm", "install", "--ignore-scripts", "--no-audit", folder=folder / "package")
    return folder / "package"


def install_outside(project: Project, source: Path, box: Sandbox, copy: Path) -> dict[str, str]:
    """Installs a copy with the versions that the sandbox has, and gives the variables that it runs with."""
    shutil.copytree(source, copy, symlinks=True)
    if project.is_node:
        return dict(os.environ)
    box.write_file("test_pins.py", f"def test(): {PINS}")
    pins = box.shell("python -m pytest -qs test_pins.py").stdout.split()
    box.python("import os; os.remove('test_pins.py')")
    others = [pin for pin in pins if "==" in pin and pin.replace("_", "-") != project.release]
    uv = partial(run, find_uv_bin(), folder=copy, env=indexes.for_uv()[1])
    uv("venv", "--no-project", "--python", sys.executable, venv := copy.with_suffix(".venv"))
    uv(
        "pip",
        "install",
        "--no-config",
        "--python",
        venv,
        "--compile-bytecode",
        "--no-deps",
        "-e",
        ".",
        *others,
    )
    return {**os.environ, "PATH": f"{venv}/bin:{os.environ['PATH']}"}


def plant_and_fix(project: Project, box: Sandbox) -> str:
    """Gives the last line that the passing suite prints."""
    passed = box.shell(project.command)
    check(passed, lambda result: result.ok, project.release)
    text = box.read_file(project.path).decode()
    box.write_file(project.path, text.replace(project.right, project.wrong))
    check(box.shell(project.command), lambda result: result.exit_code == 1, f"{project.release} with a bug")
    box.write_file(project.path, text)
    check(box.shell(project.command), lambda result: result.ok, f"{project.release} once fixed")
    return passed.stdout.strip().splitlines()[-1].partition(" in ")[0]


def start_here(backend: str, image: str | None, option: str, source: Path) -> float:
    with Stopwatch() as watch:
        box = Sandbox(backend, image=image, **{option: source})
    box.close()
    return watch.milliseconds


def start_in_a_new_process(backend: str, image: str | None, option: str, source: Path) -> float:
    return float(run(sys.executable, "-c", START, backend, image or "", option, source, folder=source.parent))


def compared(ours: partial[float], theirs: partial[float], rounds: int) -> str:
    """Takes turns with the two, after a round that does not count. Each gives its best, as load only adds."""
    samples: Samples = {"ours": [], "theirs": []}
    for _ in range(rounds + 1):
        samples["ours"].append(ours())
        samples["theirs"].append(theirs())
    mine, other = (min(values[1:]) for values in samples.values())
    return f"{mine:.0f} / {other:.0f} = {mine / other:.2f}"


def measure(project: Project, source: Path, backend: str, image: str | None, rounds: int) -> list[str]:
    with Stopwatch() as first:
        box = Sandbox(backend, image=image, project=source, limits=Limits(timeout=300))
    with box:
        cells = [plant_and_fix(project, box), f"{first.milliseconds / 1000:.1f}"]
        variables = install_outside(project, source, box, copy := source.with_name(backend))
        inside = partial(timed, lambda: box.shell(project.command), lambda result: result.ok)
        outside = partial(timed, lambda: run(*project.command.split(), folder=copy, env=variables))
        suite = compared(inside, outside, rounds)
    with mock.patch.dict(os.environ, UV_OFFLINE="1", UV_NO_CACHE="1"):
        for start in start_here, start_in_a_new_process:
            with_project, plain = (
                partial(start, backend, image, each, source) for each in ("project", "files")
            )
            cells.append(compared(with_project, plain, rounds))
    return [*cells, suite]


def main() -> None:
    parser = argument_parser(__doc__, parts=PROJECTS, backends=NAMES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--node-image", help="a Docker image with npm; without one, docker skips that project"
    )
    arguments = parser.parse_args()
    logging.disable()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # it would slow only the suite outside
    print("| project | built with | backend | tests | first start, s | second start, ms ", end="")
    print("| the same in a new process | suite, ms |\n" + "| --- " * 8 + "|")
    for name in arguments.only:
        project = PROJECTS[name]
        with tempfile.TemporaryDirectory() as folder:
            source = download(project, Path(folder))
            for backend in arguments.backends:
                needs_image = project.is_node and backend == "docker"
                if needs_image and not arguments.node_image:
                    continue
                image = arguments.node_image if needs_image else None
                cells = measure(project, source, backend, image, arguments.rounds)
                print(
                    "|", " | ".join([project.release, project.built_with, backend, *cells]), "|", flush=True
                )


if __name__ == "__main__":
    main()
