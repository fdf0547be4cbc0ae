"""What only other machines have: a delegated cgroup with limits of its own, ARM's vectors, no backend."""

import errno
import os

import pytest

from sandbox import Sandbox, SandboxError
from sandbox.backends.local import cgroups

# As the kernel's documentation of cgroup v2 gives them: with no limit, and with one.
LIMIT_FILES = {
    "memory.max": ("max", "1073741824"),
    "memory.swap.max": ("max", "0"),
    "cpu.max": ("max 100000", "50000 100000"),
    "pids.max": ("max", "100"),
    "cpuset.cpus": ("", "0-1"),
    "io.max": ("8:0 rbps=max wbps=max riops=max wiops=max", "8:16 rbps=max wbps=max riops=max wiops=120"),
}


@pytest.mark.parametrize("name", LIMIT_FILES)
def test_sandboxes_do_not_leave_a_cgroup_that_has_a_limit(name, tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_is_delegated", lambda folder, user: True)
    (own := tmp_path / "main").mkdir()
    (tmp_path / "cgroup.procs").touch()
    for each, (unlimited, _) in LIMIT_FILES.items():
        (own / each).write_text(f"{unlimited}\n")
    assert cgroups._delegated_above(own, os.geteuid()) == tmp_path
    (own / name).write_text(f"{LIMIT_FILES[name][1]}\n")
    with pytest.raises(cgroups.NoCgroup, match=f"escape the {name} "):
        cgroups._delegated_above(own, os.geteuid())


def test_the_kernel_is_the_one_to_answer_for_the_length_of_arms_vectors(any_box):
    def errors():
        import ctypes

        libc = ctypes.CDLL(None, use_errno=True)
        return [ctypes.get_errno() if libc.prctl(each, 0, 0, 0, 0) < 0 else 0 for each in (51, 64)]

    assert set(any_box.call_isolated(errors)) <= {0, errno.EINVAL}  # a processor may have none


def test_with_no_backend_the_error_names_a_server():
    def refuse(name, spec):
        raise SandboxError("Not here.")

    with pytest.raises(SandboxError, match=r"No backend works here.*SANDCELL_URL"):
        Sandbox(launcher=refuse)
