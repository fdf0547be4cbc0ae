"""Runs in a virtual machine, as an ordinary user in a subgroup of a cgroup v2 that is theirs."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from sandbox import Limits, Sandbox, SandboxError
from sandbox.backends.local import bubblewrap, cgroups
from sandbox.doctor import mechanism
from sandbox.guest.linux import processes
from sandbox.verify import Target
from sandbox.verify.check import attempt

HOME = Path("/sys/fs/cgroup/delegated")
OWN = Path("/proc/self/cgroup").read_text()
SMALL = {"memory_mb": 32, "disk_mb": 1, "processes": 12, "background_seconds": 0.05, "timeout": 60}
# About 200 MB in sockets' buffers, which no process shows as its own.
BUFFERS = """
x = 0
for _ in range(4):
    if not os.fork():
        pairs = [socket.socketpair() for _ in range(250)]
        for ours, _ in pairs:
            ours.send(bytes(200_000), socket.MSG_DONTWAIT)
        time.sleep(30)
        os._exit(0)
time.sleep(30)"""


def made():
    return set(HOME.glob("sandcell-*"))


def members(cgroup):
    return set(map(int, (cgroup / "cgroup.procs").read_text().split()))


def count(cgroup, file, name):
    return int(dict(line.split() for line in (cgroup / file).read_text().splitlines())[name])


def step(name):
    print(f"{time.monotonic():.0f} s: {name}", flush=True)


def rolls_back(box, code):
    result = box.python(code)
    assert (result.status, result.state) == ("out_of_memory", "rolled_back"), result
    assert box.python("x").value == "42"


def without_the_supervisor(box, cgroup, supervisor):
    """The kernel holds a runaway by itself, and kills nobody."""

    def stall():
        processes.kill([supervisor], signal.SIGSTOP)
        deadline = time.monotonic() + 30
        while not count(cgroup, "memory.events", "high") and time.monotonic() < deadline:
            time.sleep(0.05)
        time.sleep(1)
        peaks.append(int((cgroup / "memory.current").read_text()))
        processes.kill([supervisor], signal.SIGCONT)

    peaks = []
    threading.Timer(0.5, stall).start()
    rolls_back(box, "x = 0\ntime.sleep(1)\nheld = b'x' * (400 << 20)")
    assert 192 << 20 < peaks[0] < 232 << 20 and not count(cgroup, "memory.events", "oom_kill"), peaks


def exercise(backend):
    assert str(HOME) in mechanism(backend), mechanism(backend)
    with Target(backend).open(**SMALL) as box:
        (cgroup,) = made()
        box.python("import os, socket, threading, time\nx = 42")
        inside = members(cgroup)
        (supervisor,) = set(map(processes.living_parent, inside)) - inside - {None}
        assert cgroup.name not in Path(f"/proc/{supervisor}/cgroup").read_text()

        step(f"{backend}: code can neither leave nor change its cgroup")
        ways = {
            "leave": f"open('{HOME}/main/cgroup.procs', 'w', 1).write('0\\n')",
            "change": f"open('{cgroup}/memory.max', 'w', 1).write('max\\n')",
        }
        magic = "assert (lambda b: not libc.fstatfs({}, b) and b.raw[:4] == b'prgc')(ctypes.create_string_buffer(200))"
        ways |= {f"descriptor {fd}": magic.format(fd) for fd in range(40)}
        assert not (worked := attempt(box, ways, "import ctypes\nlibc = ctypes.CDLL(None)")), worked

        step(f"{backend}: memory")
        rolls_back(box, "x = 0\nheld = b'x' * (50 << 20)\ntime.sleep(30)")
        if backend == "bubblewrap":
            rolls_back(box, BUFFERS)
        else:
            without_the_supervisor(box, cgroup, supervisor)

        step(f"{backend}: processes")
        many = "for _ in range(30): threading.Thread(target=time.sleep, args=[9]).start()"
        assert "limit of 12 processes" in box.python(many).observation
        assert (cgroup / "pids.max").read_text() == "16\n" and box.shell("echo 42").stdout == "42\n"

        step(f"{backend}: processor time")
        assert (cgroup / "cpu.max").read_text() == "400000 100000\n"
        box.python("if not os.fork():\n    sum(range(10**9)); os._exit(0)")
        time.sleep(2)
        used = count(cgroup, "cpu.stat", "usage_usec")
        time.sleep(0.5)
        assert count(cgroup, "cpu.stat", "usage_usec") == used
        assert "was paused" in box.python("x").observation
    assert not made() and Path("/proc/self/cgroup").read_text() == OWN


def after_a_killed_host():
    program = "from sandbox import Sandbox\nbox = Sandbox('restricted')\nprint(flush=True)\ninput()"
    with Sandbox("restricted") as living:
        kept = made()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", program], **pipes) as host:
            host.stdout.readline()
            (left,) = made() - kept
            host.kill()
        while members(left):
            time.sleep(0.05)
        time.sleep(0.5)  # for its supervisor
        cgroups._find_parent.cache_clear()  # as in a new program
        with Sandbox("restricted"):
            assert left not in made() and kept < made()
        assert living.python("6 * 7").value == "42"
    assert not made()


def without_a_template():
    bubblewrap._nests[shutil.which("bwrap")] = False
    with Sandbox("bubblewrap") as box:
        (cgroup,) = made()
        assert box.python("6 * 7").value == "42" and members(cgroup)
    assert not made()


def when_it_is_named():
    os.environ[cgroups.VARIABLE] = "off"
    with Sandbox("restricted", limits=Limits(**SMALL)):
        assert not made() and "watchdog alone" in mechanism("restricted")
    for wrong, cause in (HOME / "main", "must hold no process"), (HOME.parent, "may not write"):
        os.environ[cgroups.VARIABLE] = str(wrong)
        try:
            Sandbox("restricted")
        except SandboxError as error:
            assert cause in str(error), error
        else:
            raise AssertionError(f"it started in {wrong}")


exercise("bubblewrap")
exercise("restricted")
step("a killed host")
after_a_killed_host()
without_a_template()
when_it_is_named()
step("everything held")
