"""`Sandbox.install` adds a library to a running session, and it stays."""

import pytest
from made_up import shop
from support import need
from wheels import make_wheel

from sandbox import Limits, PackageError, Policy, Sandbox, ServerError
from sandbox.backends import NAMES
from sandbox.packages import wheels

# The restricted backend would refuse both lines in a snippet.
LATE = "import socket, helper\n(lambda: 0).__globals__\nclass Thing: version = helper.VERSION\n"
USE = "import late; late.Thing.version"


@pytest.fixture(scope="module", autouse=True)
def library(index):
    scripts = {"late-1.0.dist-info/entry_points.txt": "[console_scripts]\nlate-cli = late:main\n"}
    files = {"late/__init__.py": f"{LATE}def main(): print('ran')\n", **scripts}
    make_wheel(index, "late", "1.0", files, requires=["helper"])
    make_wheel(index, "large", "1.0", {"large.py": "", "large.dat": "x" * (3 << 20)})


def end_the_guest(box):
    box.core.connection.channel.close()


@pytest.mark.parametrize("name", NAMES)
def test_nothing_is_lost_and_the_library_outlasts_a_rewind_a_fork_and_a_restart(name):
    with Sandbox(need(name), policy=Policy(["*"])) as box:
        assert box.python("numbers = (n for n in range(9)); next(numbers)").ok and not box.python(USE).ok
        mark = box.checkpoint()
        assert box.install("Late") == {} and box.versions()["late"] == "1.0"
        result = box.python(f"{USE}, next(numbers)")
        assert (result.value, result.files) == ("('2.0', 1)", []) and not box.list_files()
        assert box.shell("late-cli; python3 -c 'import late'").stdout == "ran\n"
        own_path = "PYTHONPATH=/mine python3 -c 'import late, sys; print(sys.path[1])'"
        assert box.shell(own_path).observation == "/mine"
        own_pid = box.shell("PYTHONPATH=/mine python3 -c 'import os; print(os.getpid())' & wait; echo $!")
        assert len(own_pid.stdout.split()) == 2 and len(set(own_pid.stdout.split())) == 1
        box.rewind(mark)
        assert box.python(f"{USE}, next(numbers)").value == "('2.0', 1)"
        box.reset()
        assert box.python(f"{USE}; thing = late.Thing()").ok
        with box.fork() as twin:
            assert (
                twin.python("type(thing) is late.Thing, '.sandcell-p' in late.__file__").value
                == "(True, False)"
            )
        end_the_guest(box)
        box.list_files()
        assert box.restarts == 1 and box.python(USE).value == "'2.0'"


def test_a_stored_session_has_it_with_no_fetch(any_backend, tmp_path, monkeypatch):
    with Sandbox(any_backend, name="a", store=tmp_path) as box:
        box.install("late")
        assert box.python(f"{USE}; thing = late.Thing()").ok
    monkeypatch.delattr(wheels, "unpack")
    with Sandbox(any_backend, name="a", store=tmp_path) as box:
        assert box.python("thing.version").value == "'2.0'" and box.core.options["packages"] == []


def test_a_stored_session_has_it_after_its_guest_was_started_anew(any_backend, tmp_path):
    with Sandbox(any_backend, name="a", store=tmp_path) as box:
        box.install("late")
        box.flush()
        end_the_guest(box)
        box.list_files()
        assert box.python(f"{USE}; thing = late.Thing()").ok
    for _ in range(2):
        with Sandbox(any_backend, name="a", store=tmp_path) as box:
            assert box.python("thing.version").value == "'2.0'"


def test_search_paths_that_the_session_has_set_lead_to_the_packages_of_its_next_guest(any_backend):
    both = "late-cli; python -c 'import late'"
    in_a_snippet = f"import subprocess; subprocess.check_output({both!r}, shell=True, text=True)"
    with Sandbox(any_backend, packages="helper", policy=Policy(["*"])) as box:
        assert box.shell("export PATH=/mine:$PATH PYTHONPATH=/mine").ok
        assert box.python("import os; os.environ['PATH'] += ':/mine'").ok
        box.install("late")
        assert box.shell("PYTHONPATH=/other python -c 'import late'").ok
        assert box.shell(both).ok and box.python(in_a_snippet).ok
        with box.fork() as twin:
            for each in box, twin:
                assert each.python(in_a_snippet).value == repr("ran\n")
                firsts = "echo ${PATH%%:*} ${PYTHONPATH%%:*}"
                assert each.shell(f"{both}; {firsts}").observation == "ran\n/mine /mine"


def test_another_version_or_a_large_library_moves_the_session_and_says_what_is_lost(any_backend, tmp_path):
    options = {"packages": ["helper==1.0"], "limits": Limits(disk_mb=8), "name": "a", "store": tmp_path}
    with Sandbox(any_backend, **options) as box:
        assert box.python(
            "import helper; kept = 5; numbers = (n for n in range(9)); open('f', 'w').close()"
        ).ok
        assert list(box.install("helper==2.0")) == ["numbers"]
        result = box.python("kept, helper.VERSION")
        assert result.value == "(5, '2.0')" and "numbers" in result.observation
        assert box.install(["large"]) == {}
        assert box.python("import large; kept").value == "5" and list(box.list_files()) == ["f"]
    with Sandbox(any_backend, name="a", store=tmp_path) as box:
        assert box.python("large.__name__, helper.VERSION").value == "('large', '2.0')"


def test_a_release_since_the_start_does_not_move_the_session(any_backend, index):
    make_wheel(index, "aging", "1.0")
    make_wheel(index, "demanding", "1.0")
    make_wheel(index, "demanding", "2.0", requires=["aging>1"])
    with Sandbox(any_backend, packages="aging") as box:
        assert box.python("import aging; numbers = (n for n in range(9))").ok
        make_wheel(index, "aging", "2.0")
        assert box.install("helper") == {}
        assert box.python("import helper; aging.VERSION, next(numbers)").value == "('1.0', 0)"
        assert list(box.install("demanding")) == ["numbers"]
        assert box.python("import demanding; aging.VERSION, demanding.VERSION").value == "('2.0', '2.0')"


def test_a_projects_tests_see_it_and_a_failure_changes_nothing(any_backend, tmp_path):
    with Sandbox(any_backend, project=shop(tmp_path / "shop")) as box:
        for bad in "--index-url=http://127.0.0.1:9", "late @ file:///x", "./late", "late\n-i x":
            with pytest.raises(ValueError, match="not a package's name"):
                box.install(bad)
        with pytest.raises(PackageError, match="absent"):
            box.install("absent")
        assert box.install("late") == {} and box.core.options["packages"] == ["late"]
        box.write_file("tests/test_late.py", f"def test_it(): {USE}")
        assert "3 passed" in box.shell("pytest -q").stdout


def test_a_server_refuses_what_it_does_not_offer(server):
    with Sandbox(url=server.url, token=server.token) as box:
        box.python("kept = 5")
        with pytest.raises(ServerError, match="not started with `--with late`"):
            box.install("late")
        assert box.python("kept").value == "5"
