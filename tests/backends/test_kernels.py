"""The local backends, on machines that lack something."""

import os
import subprocess
import sys
from pathlib import Path

import machines
import pytest
from support import CASES, eventually, need

from sandbox import Limits, Sandbox, SandboxError
from sandbox.doctor import probe


@pytest.mark.parametrize("name", ["bubblewrap", "restricted"])
def test_where_a_seccomp_listener_exists_the_start_fails_with_the_remedy(name, monkeypatch, tmp_path):
    machines.take_the_listener(monkeypatch, need(name), tmp_path)
    assert "another seccomp listener" in probe(name) and "docker" in probe(name)


def test_auto_moves_on_from_a_backend_whose_calls_would_crash(monkeypatch, tmp_path):
    need("restricted")
    machines.take_the_listener(monkeypatch, need("bubblewrap"), tmp_path)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    with Sandbox() as box:
        assert (box.backend, box.python("6 * 7").value) == ("restricted", "42")


def test_an_interpreter_that_cannot_fork_is_found_at_the_start(any_backend, monkeypatch):
    machines.change_guest(monkeypatch, "guest.interpreter.rollback.standby", "def fork(): raise OSError")
    with pytest.raises(SandboxError, match="cannot fork"):
        Sandbox(any_backend)


@pytest.mark.parametrize("nests", [True, False])
def test_an_old_bubblewrap_caps_its_folders_and_leaves_no_capability(nests, monkeypatch, tmp_path):
    need("bubblewrap")
    machines.use_old_bubblewrap(monkeypatch, tmp_path)
    if not nests:
        machines.forbid_nesting(monkeypatch)
    with Sandbox("bubblewrap", limits=Limits(disk_mb=7)) as box:
        sizes = "import shutil\n[shutil.disk_usage(path).total >> 20 for path in ('.', '/tmp', '/dev/shm')]"
        assert box.python(sizes).value == "[8, 8, 8]"
        held = box.shell("grep -hE 'Cap(Eff|Prm|Amb)' /proc/1/status /proc/self/status").stdout
        assert held.split()[1::2] == ["0" * 16] * 6


def test_limits_hold_where_proc_lists_no_children_and_sums_no_shares(backend, monkeypatch):
    machines.change_guest(monkeypatch, "guest.linux.processes", "_LISTS_CHILDREN = SUMS_SHARES = False")
    with Sandbox(backend, limits=Limits(memory_mb=150)) as box:
        assert box.python("import time\nheld = b'x' * (90 << 20)").ok
        assert box.python("time.sleep(0.3)").ok  # the standby's share is not counted again
        result = box.python("more = b'x' * (90 << 20); time.sleep(5)")
        assert (result.status, result.state) == ("out_of_memory", "rolled_back")


@pytest.fixture
def confined(monkeypatch):
    """On restricted, with no user namespaces, so that the broker hides the host's paths."""
    need("restricted")
    machines.forbid_namespaces(monkeypatch)
    with Sandbox("restricted") as box:
        yield box


def test_with_no_namespaces_the_workspace_is_the_hosts_and_goes_with_a_killed_host():
    need("restricted")
    program = """import machines, pytest, sandbox
machines.forbid_namespaces(pytest.MonkeyPatch())
box = sandbox.Sandbox('restricted'); print(box.workspace, flush=True); input()"""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], cwd=CASES.parent, text=True, **pipes) as host:
        workspace = Path(host.stdout.readline().strip())
        assert workspace.name == "workspace" and workspace.is_dir()
        host.kill()
    assert eventually(lambda: not workspace.parent.parent.exists())


PATHS = """
import os, stat
os.makedirs('d/e'); open('d/f', 'w').write('abc'); fd = os.open('d', os.O_RDONLY); gone = open('gone', 'w'); os.remove('gone')
for link, target in {'to_f': 'd/f', 'to_d': 'd', 'loop': 'loop', 'nowhere': 'no', 'up': 'd/e/..'}.items(): os.symlink(target, link)
calls = [
    lambda p: (stat.S_IFMT(os.stat(p).st_mode), os.stat(p).st_size * os.path.isfile(p)), lambda p: stat.S_IFMT(os.lstat(p).st_mode),
    os.readlink, lambda p: os.access(p, os.R_OK), lambda p: open(p).read(), lambda p: os.statvfs(p).f_namemax,
    lambda p: stat.S_IFMT(os.stat(p, dir_fd=fd).st_mode),
]
for path in ['', '.', 'f', 'd/f', 'd/f/', 'd/f/..', 'd//e/../f', 'no/../d', 'no/x', 'to_f', 'to_f/', 'to_d/', 'to_d/f', 'loop', 'nowhere', 'up/f', '/dev/null', f'/dev/fd/{fd}/f', 'x' * 300]:
    for call in calls:
        try: print(call(path), end=' ')
        except OSError as error: print(error.errno, end=' ')
    print(path[:5].strip('/'))
os.symlink('/no/such/place', 'out'); os.rename('out', 'd/out'); os.remove('d/out')
print(os.fstat(gone.fileno()).st_nlink, stat.S_ISFIFO(os.fstat(os.pipe()[0]).st_mode), sorted(os.listdir('d')))
"""


def test_with_no_namespaces_paths_behave_as_the_kernel_has_them(confined, tmp_path):
    plain = subprocess.run([sys.executable, "-c", PATHS], cwd=tmp_path, capture_output=True, check=True)
    result = confined.python(PATHS)
    assert result.stdout == plain.stdout.decode(), result.observation


def test_with_no_namespaces_libraries_commands_and_rollback_work(confined, tmp_path):
    code = "import pandas as pd\nf = open('a.csv', 'w'); pd.DataFrame({'n': [1, 2]}).to_csv(f, index=False)"
    assert confined.python(code, timeout=120).files == ["a.csv"]
    assert confined.python("import os; os._exit(1)").state == "rolled_back"
    command = "cat a.csv | sort -r /dev/stdin; stat -c %s a.csv; find . -type f; ls"
    assert confined.shell(command).observation == "n\n2\n1\n6\n./a.csv\na.csv"
    assert (
        confined.python("import os\nos.path.exists('/proc/self/maps'), os.path.exists('/proc/self')").value
        == "(False, False)"
    )
    assert "No such file" in confined.shell(f"ls -d {tmp_path} /proc/{os.getpid()}").stderr
    with pytest.raises(SandboxError, match="user namespaces for a mount"):
        Sandbox("restricted", mounts=[tmp_path])
