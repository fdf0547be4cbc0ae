"""Sandcell as users get it: installed from a wheel or a git URL, and run far from the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from scripted import ScriptedServer, call
from support import missing, need

ROOT = Path(__file__).parent.parent
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet", "--disable-pip-version-check"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, so that a build leaves nothing in the checkout and finds nothing stale there."""
    copy = tmp_path_factory.mktemp("source")
    for folder in "sandbox", "agent":
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, source)
    return next(folder.glob("*.whl"))


@pytest.fixture
def git_url(source):
    if not shutil.which("git"):
        missing("git is not installed")
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in ["init"], ["add", "."], ["commit", "-m", "Source"]:
        run("git", *settings, *words, cwd=source)
    return f"git+{source.as_uri()}"


def install(requirement, folder):
    """A new environment that borrows the dependencies. An editable install's .pth file is not run."""
    venv.create(folder, symlinks=os.name == "posix")
    paths = sysconfig.get_paths("venv", vars={"base": folder})
    Path(paths["purelib"], "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    scripts = Path(paths["scripts"])
    run(scripts / "python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement, cwd=folder)
    return scripts


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_an_install_answers_beside_the_users_own_agent_py(origin, request, tmp_path, any_backend):
    scripts = install(request.getfixturevalue(origin), tmp_path / "env")
    project = tmp_path / "project"
    project.mkdir()
    (project / "agent.py").write_text("raise SystemExit('the wrong agent was imported')\n")
    found = run(scripts / "python", "-c", "import sandbox.agent.cli as cli; print(cli.__file__)", cwd=project)
    assert Path(found.strip()).is_relative_to(tmp_path / "env")

    script = [call("terminal", command="wc -l agent.py"), call("python", code="6 * 7"), "Done."]
    with ScriptedServer(script) as server:
        command = [scripts / "sandcell", "ask", "Count.", "-f", ".", "--json", "--backend", any_backend]
        report = json.loads(run(*command, cwd=project, env={**os.environ, **server.env}))
    assert [step["observation"] for step in report["steps"]] == ["1 agent.py", "42"]
    assert report["answer"] == "Done."


def test_the_wheel_holds_every_file_of_the_source_and_the_licence(wheel, source):
    names = set(zipfile.ZipFile(wheel).namelist())
    wanted = {
        f"{package}/{path.relative_to(source / folder).as_posix()}"
        for folder, package in [("sandbox", "sandbox"), ("agent", "sandbox/agent")]
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    assert {name for name in names if ".dist-info/" not in name} == wanted
    assert {"sandbox/py.typed", "sandbox/backends/docker/Dockerfile.sandbox"} <= names
    assert any(name.startswith("sandbox/policy/") and name.endswith(".toml") for name in names)
    assert any(name.endswith("/licenses/LICENSE") for name in names)


def test_importing_the_core_imports_neither_langchain_nor_docker(tmp_path):
    code = "import sys, sandbox; print(*{name.split('.')[0] for name in sys.modules})"
    modules = run(sys.executable, "-c", code, cwd=tmp_path).split()
    assert "sandbox" in modules
    assert not [name for name in modules if name.startswith(("langchain", "langgraph", "docker"))]


@pytest.mark.parametrize(
    ("absent", "arguments", "extra"),
    [("onnxruntime", ["ask", "hi", "--model", "local"], "local"), ("mcp", ["mcp"], "mcp")],
)
def test_a_missing_extra_gives_the_install_command(absent, arguments, extra, tmp_path, any_backend):
    code = f"import sys; sys.modules[{absent!r}] = None; from sandbox.agent.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, *arguments, "--backend", any_backend]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stderr.count("\n")) == (125, 1)
    assert f"pip install '.[{extra}]'" in done.stderr


# A simulation of Windows: what it lacks is taken away, once the libraries have chosen their ways.
WITHOUT_UNIX = """
import asyncio, os, select, signal, socket, subprocess, sys, docker, prompt_toolkit, rich.console, zoneinfo, filelock
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "grp", "posix", "pwd", "resource", "termios"]))
lacking = {
    os: "fork getuid getgid uname setsid sysconf O_NOFOLLOW O_NONBLOCK O_DIRECTORY O_PATH WNOHANG",
    select: "poll POLLIN POLLOUT",
    signal: "SIGKILL SIGHUP SIGPIPE SIGCHLD pthread_sigmask",
}
for module, names in lacking.items():
    for name in names.split():
        delattr(module, name)
import sandbox.verify
from sandbox.agent.cli import approval, chat, main
sys.exit(main(sys.argv[1:]))
"""


def test_without_unix_the_library_imports_and_auto_runs_docker(tmp_path):
    need("docker")
    (tmp_path / "a.txt").write_text("hi")
    command = [sys.executable, "-c", WITHOUT_UNIX]
    report = json.loads(run(*command, "doctor", "--json", cwd=tmp_path))
    assert [name for name, state in report["backends"].items() if state["works"]] == ["docker"]
    code = "open('b.txt', 'w').write(open('a.txt').read())"
    run(*command, "python", code, "-f", "a.txt", "--audit", "log.jsonl", cwd=tmp_path)
    assert (tmp_path / "sandcell-output" / "b.txt").read_text() == "hi"
