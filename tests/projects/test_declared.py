"""What is taken from a project's files, and what is not. Nothing here is built or fetched."""

import pytest
from made_up import write
from packaging.requirements import Requirement

from sandbox import SandboxError
from sandbox.packages.environments import BuildFailed, Environment, Wanted
from sandbox.packages.project.editable import read_wheel
from sandbox.packages.project.files import ProjectFiles
from sandbox.packages.project.installing import environment_of


def no_package(folder):
    raise BuildFailed("It is an application.")


@pytest.fixture
def read(tmp_path):
    def read(files):
        write(tmp_path, files)
        return environment_of(ProjectFiles({name: str(tmp_path / name) for name in files}), no_package)

    return read


def applying(requirements):
    parsed = (each for each in map(Requirement, requirements) if not each.marker or each.marker.evaluate())
    return {f"{each.name}{each.specifier}" for each in parsed} - {"pytest"}


PROJECT = '[project]\nname = "App"\n'
CASES = {
    "extras": (
        {"pyproject.toml": PROJECT + """dependencies = ["A_b>=1", "w; os_name == 'nt'"]
            [project.optional-dependencies]
            Test = ["app[more]", "b; os_name != 'nt'", "x; os_name == 'nt'"]
            more = ["c"]
            docs = ["y"]"""},
        {"a-b>=1", "b", "c"},
    ),
    "groups": (
        {"pyproject.toml": """[dependency-groups]
            dev = ["a", {include-group = "Lint"}]
            lint = ["b", {include-group = "dev"}]
            mine = ["c"]
            docs = ["y"]
            [tool.uv]
            default-groups = ["mine"]
            dev-dependencies = ["d"]
            [tool.pdm.dev-dependencies]
            test = ["e"]
            [tool.hatch.envs.hatch-test]
            extra-dependencies = ["f"]"""},
        set("abcdef"),
    ),
    "poetry": (
        {"pyproject.toml": """[tool.poetry]
            package-mode = false
            [tool.poetry.dependencies]
            python = "^3.9"
            a = "^1.2.3"
            y = {version = "1", optional = true}
            [tool.poetry.group.test.dependencies]
            b = "~1.2"
            c = {version = "^0.2", extras = ["x"]}
            d = [{version = "1.0", python = "<3.8"}, {version = ">= 2, <3", python = "^3.8"}]
            e = "*" """},
        {"a<2,>=1.2.3", "b<1.3,>=1.2", "c<0.3,>=0.2", "d<3,>=2", "e"},
    ),
    "requirements files": (
        {
            "requirements.txt": "\ufeffa==1 \\\r\n  --hash=sha256:00 # why\r\n-e .[more]\r\n--pre\r\n",
            "requirements/dev.txt": "-r ../requirements.txt\n-rlint.txt\n-r dev.txt\n-c pins.txt\n",
            "requirements/lint.txt": "b\n".encode("utf-16"),
            "requirements/pins.txt": "y==1\n",
            "requirements/docs.txt": "y\n",
            "pyproject.toml": PROJECT + '[project.optional-dependencies]\nmore = ["c"]',
        },
        {"a==1", "b", "c"},
    ),
    "tox": ({"tox.ini": "[testenv]\ndeps =\n a\n py27: y\n -r{toxinidir}/more.txt", "more.txt": "b"}, {"a", "b"}),
    "a workspace": (
        {
            "pyproject.toml": PROJECT + """dependencies = ["part[x]"]
                [tool.uv]
                sources.part.workspace = true
                workspace.members = ["parts/*"]""",
            "parts/one/pyproject.toml": '[project]\nname = "part"\ndependencies = ["a"]\noptional-dependencies.x = ["b"]',
        },
        {"a", "b"},
    ),
}  # fmt: skip


@pytest.mark.parametrize(("files", "expected"), CASES.values(), ids=CASES)
def test_what_is_declared_for_running_and_testing_is_taken(read, files, expected):
    environment, notes = read(files)
    assert applying(environment.requirements) == expected and not notes
    assert "pytest" in environment.requirements
    assert environment.constraints == (["y==1"] if "requirements/pins.txt" in files else [])


@pytest.mark.parametrize(
    ("name", "table", "marker", "elsewhere"),
    [
        ("uv.lock", "package", 'resolution-markers = ["{}"]', 'source = {git = "x"}'),
        ("poetry.lock", "package", 'markers = {{main = "{}"}}', 'source = {type = "git"}'),
        ("pdm.lock", "package", 'marker = "{}"', 'git = "x"'),
        ("pylock.toml", "packages", 'marker = "{}"', 'vcs = {url = "x"}'),
    ],
)
def test_a_lock_gives_versions_and_no_address(read, name, table, marker, elsewhere):
    entries = [("A", "1.0", 'wheels = [{url = "http://127.0.0.1:9/a.whl"}]'), ("y", "1", elsewhere)]
    entries += [("b", "1", marker.format("os_name == 'nt'")), ("b", "2", marker.format("os_name != 'nt'"))]
    text = "".join(f'[[{table}]]\nname = "{n}"\nversion = "{v}"\n{more}\n' for n, v, more in entries)
    environment, _ = read({name: text})
    assert applying(environment.locked) == {"a==1.0", "b==2"} and "127.0" not in repr(environment)


def test_a_project_chooses_no_index_address_or_file_of_the_hosts(read, tmp_path_factory):
    outside = write(tmp_path_factory.mktemp("outside"), {"list.txt": "secret", "setup.py": ""})
    there = "http://ann:hush@127.0.0.1:9"
    lines = f"""a
        -i {there}
        --extra-index-url={there}
        -f {outside}
        -r {outside}/list.txt
        -r ../{outside.name}/list.txt
        -c {there}/list.txt
        b @ {there}/b.whl
        -e git+{there}/c#egg=c
        {outside}
        d-1.0.tar.gz
        """
    tables = f"""dependencies = ["e", "f @ file://{outside}", "g"]
        [tool.uv]
        index-url = "{there}"
        sources = {{e = {{git = "{there}"}}, g = {{path = "{outside}"}}}}"""
    files = {
        "requirements.txt": lines,
        "pyproject.toml": PROJECT + tables,
        "uv.toml": f'index-url = "{there}"',
    }
    environment, notes = read(files)
    assert environment.requirements == ["a", "pytest"] and environment.paths == ["."]
    assert {note.split()[0] for note in notes} == {"b", "e", "f", "g", "A", "The", "requirements.txt"}
    assert "hush" not in repr(notes)


@pytest.mark.parametrize(
    "text", ["a @ file:///a", "a\n-i x", "a; os_name == ' -i x'", "a; os_name == '${HOME}'", "a.whl", "-e ."]
)
def test_whoever_made_an_environment_only_names_reach_the_installer(text):
    for field in "requirements", "constraints", "locked":
        with pytest.raises(SandboxError, match="Cannot fetch packages"):
            Wanted.of([], Environment(**{field: [text]})).require_plain()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pyproject.toml", "[project"),
        ("pyproject.toml", PROJECT + 'dependencies = "a"'),
        ("pyproject.toml", "dependency-groups.dev = 1"),
        ("requirements.txt", "a = 1"),
        ("uv.lock", "package = [1]"),
    ],
)
def test_a_malformed_file_is_named(read, name, text):
    with pytest.raises(SandboxError, match=f"Cannot read the project's {name}"):
        read({name: text})


@pytest.mark.parametrize(
    ("name", "text", "paths"),
    [
        ("_a.pth", "/ws/src\n/ws\n/wsx\n/etc", ["src", "."]),
        ("__editable___a_finder.py", "MAPPING = {'a': '/ws/a', 'n.b': '/ws/lib/n/b'}", [".", "lib"]),
        ("_editable_impl_a.py", "F.map_module('a', '/ws/src/a/__init__.py')", ["src"]),
    ],
)
def test_each_kind_of_editable_wheel_leads_to_the_workspace(name, text, paths):
    members = {name: text.encode(), "a-1.dist-info/METADATA": b"Name: A\nRequires-Python: >=3.12\n"}
    distribution = read_wheel(members, "/ws", is_editable=True, python="3.11.2")
    assert distribution.paths == paths and list(distribution.files) == ["a-1.dist-info/METADATA"]
    assert distribution.notes == ["The project needs Python >=3.12, and the sandbox has 3.11.2."]


def test_a_last_line_may_end_in_a_backslash(read):
    assert applying(read({"requirements.txt": "a==1 \\\n"})[0].requirements) == {"a==1"}


def test_dynamic_dependencies_that_no_build_has_given_are_told_of(read):
    (note,) = read({"pyproject.toml": PROJECT + 'dynamic = ["dependencies"]'})[1]
    assert "dynamic dependencies are not known" in note
