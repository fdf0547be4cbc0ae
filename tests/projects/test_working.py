"""`project=` in real sandboxes."""

import shutil

import pytest
from made_up import git, shop, write
from scripted import ScriptedModel, call
from serving import Served
from support import need

from sandbox import Policy, Pool, Sandbox, SandboxError, Status
from sandbox.agent import create_sandbox_agent
from sandbox.backends import NAMES
from sandbox.host import building
from sandbox.server.mcp.stdio import create_server

BREAK = "import pathlib; p = pathlib.Path('src/shop/__init__.py'); p.write_text(p.read_text().replace('sum', 'max'))"


@pytest.fixture(scope="module")
def project(index, tmp_path_factory):
    folder = shop(tmp_path_factory.mktemp("project") / "my shop")
    git(folder, "init")
    git(folder, "add", ".")
    for name in "core.fsmonitor", "core.pager", "filter.x.clean":
        git(folder, "config", name, f"touch {folder.parent}/canary")
    yield folder
    assert not (folder.parent / "canary").exists(), "the project's code ran on the host"


@pytest.mark.parametrize("name", NAMES)
def test_the_tests_run_from_the_working_copy_and_a_second_start_needs_no_index(name, project, monkeypatch):
    Sandbox(need(name), project=project).close()
    monkeypatch.setenv("PIP_FIND_LINKS", str(project / "tests"))
    monkeypatch.delattr(building, "build")
    with Sandbox(name, project=project) as box:
        assert "debug.log" not in box.list_files() and not box.take_written()
        code = "import shop, importlib.metadata as m; shop.total([2, 3]), m.version('shop')"
        assert box.python(code).value == "(5, '1.5')"
        assert box.shell("ls src").stdout == "shop\n"  # and not the project's script of that name
        assert box.python(BREAK).ok
        printed = box.shell("pytest -q").stdout
        assert "1 failed, 1 passed" in printed and "assert 2 == 3" in printed


def test_a_fork_a_pool_and_a_named_session_have_the_project(project, any_backend, tmp_path):
    check = "import helper, shop._version; shop.total([1, 2])"
    options = {"backend": any_backend, "project": project}
    with Pool(1, preload=["shop"], **options) as pool:
        assert [each.value for each in pool.map([check] * 2)] == ["3", "3"]
    with Sandbox(name="a", store=tmp_path, **options) as box:
        assert box.python(f"{BREAK}; import os; os.remove('NOTES.md')").ok
        with box.fork() as twin:
            assert twin.python(check).value == "2" and "NOTES.md" not in twin.list_files()
            assert twin.shell("pytest --version").ok
    with Sandbox(name="a", store=tmp_path, **options) as box:
        assert box.python(check).value == "2" and "NOTES.md" not in box.list_files()


def test_a_server_installs_a_clients_project_only_if_it_may_and_again_after_a_restart(
    project, any_backend, tmp_path
):
    flags = "--allow-projects", "--shell", "all", "--store", tmp_path / "store"
    with Served("--backend", any_backend, *flags) as server:
        options = {"url": server.url, "token": server.token}
        with Sandbox(project=project, **options) as box:
            assert "2 passed" in box.shell("pytest -q").stdout
            assert box.python(BREAK).ok
            server.stop()
            server.start()
            assert "1 failed, 1 passed" in box.shell("pytest -q").stdout
    with Served("--backend", any_backend, "--project", project) as server:
        options = {"url": server.url, "token": server.token}
        with pytest.raises(SandboxError, match="not started with `--allow-projects"):
            Sandbox(project=project, **options)
        with Sandbox(policy=Policy(["*"]), **options) as box:
            assert "2 passed" in box.shell("pytest -q").stdout


def test_an_mcp_client_is_told_of_the_project(project, any_backend):
    with Sandbox(any_backend, project=project) as box:
        assert "`pytest -q`" in create_server(box).instructions


def test_an_edit_of_the_same_size_in_the_same_second_counts(project, any_backend):
    with Sandbox(any_backend, project=project, policy=Policy(["*"])) as box:
        step = (
            "echo N=$n >src/quick.py; touch -d @$now src/quick.py; python -c 'import quick; print(quick.N)'"
        )
        # The pause that a busy machine may put between the steps must not pass for the end of that second.
        assert box.shell(f"now=$((EPOCHSECONDS + 600)); for n in 1 2; do {step}; done").stdout == "1\n2\n"


def test_a_list_of_the_users_own_is_not_widened(project, any_backend):
    with Sandbox(any_backend, project=project, policy=Policy(allow=["ls"])) as box:
        assert box.shell("pytest -q").status is Status.DENIED


def test_the_model_is_told_and_has_steps_enough(project, any_backend):
    model = ScriptedModel([*(call("python", code=f"{n}") for n in range(14)), "Done."])
    with Sandbox(any_backend, project=project) as box:
        state = create_sandbox_agent(model, sandbox=box).invoke({"messages": [("user", "Fix it.")]})
    assert state["messages"][-1].text == "Done."
    assert "Run its tests in the terminal with `pytest -q`" in model.seen[0][0].text


def test_setup_py_alone_tells_what_is_needed_and_a_change_of_it_counts(index, any_backend, tmp_path):
    setup = (
        "import setuptools; setuptools.setup(name='old', version=open('V').read(), packages=['old'], "
        "package_dir={'old': 'lib'}, scripts=['run'], extras_require={'test': ['helper<2', 'pytest==0.1'], 'docs': ['absent']})"
    )
    files = {
        "setup.py": setup,
        "lib/__init__.py": "",
        "run": "#!python\nimport old, helper\nprint(helper.VERSION)",
    }
    for version in "1", "2":
        write(tmp_path, files | {"V": version})
        with Sandbox(any_backend, project=tmp_path, policy=Policy(["*"])) as box:
            code = "import old, os, importlib.metadata as m; m.version('old'), os.path.relpath(old.__file__)"
            assert box.python(code).value == repr((version, "lib/__init__.py"))
            assert box.shell("PYTHONPATH=/nowhere run").stdout == "1.0\n"
            assert "No module named 'numpy'" in box.shell("python -c 'import numpy'").stderr


def test_a_failed_build_is_told_with_its_output(index, any_backend, tmp_path):
    write(tmp_path, {"setup.py": "raise SystemExit('gcc: not found\\x1b[2J')"})
    with pytest.raises(SandboxError, match=r"(?s)does not build.*build --apt gcc.*gcc: not found") as caught:
        Sandbox(any_backend, project=tmp_path)
    assert "\x1b" not in str(caught.value)


def test_npm_test_runs_with_the_modules_that_git_ignores(any_backend, tmp_path):
    if any_backend == "docker" or not shutil.which("npm", path="/usr/local/bin:/usr/bin"):
        pytest.skip("npm is not among the system's programs")
    files = {
        "package.json": '{"scripts": {"test": "node test.js"}, "dependencies": {"two": "1"}}',
        ".gitignore": "node_modules\n",
        "test.js": "console.log('got', require('two'))",
        "node_modules/two/index.js": "module.exports = 2",
    }
    with Sandbox(any_backend, project=write(tmp_path, files)) as box:
        assert "got 2" in box.shell("npm test").stdout and not box.core.project.notes
        assert box.shell("npm exec two").status is Status.DENIED


@pytest.mark.parametrize(
    ("given", "kind", "said"),
    [("", SandboxError, "empty"), (__file__, SandboxError, "is a file"), (["."], TypeError, "one folder")],
)
def test_a_project_is_one_folder(given, kind, said):
    with pytest.raises(kind, match=said):
        Sandbox(project=given)
