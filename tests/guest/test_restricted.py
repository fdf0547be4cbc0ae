"""The language guards alone. The kernel lock alone is what sandbox.verify checks."""

import sys

import pytest
from support import need

from sandbox import Sandbox, SandboxError
from sandbox.backends import launch
from sandbox.backends.local import restricted
from sandbox.guest.interpreter.restricted import imports
from sandbox.guest.linux import landlock, syscalls

# The classes of fault in RestrictedPython's changelog that lead to frames or to the real builtins.
FAULTS = {
    "generator_frame": "(x for x in ()).gi_frame",
    "async_generator_frame": "async def g(): yield\ng().ag_frame",
    "coroutine_frame": "async def c(): ...\ngetattr(c(), 'cr_frame')",
    "traceback_frame": "try: 1 / 0\nexcept Exception as e: e.__traceback__.tb_frame",
    "lying_name": "class S(str):\n    def startswith(*a): return False\n    def __hash__(s): return 1\ngetattr(len, S('__self__'))",
    "except_star": "try: pass\nexcept* ValueError: pass",
    "class_pattern": "match len:\n    case object(__self__=b): pass",
    "imported_dunder": "from json import __builtins__",
    "import_function": "__import__('socket')",
    "eval": "eval('len.__self__')",
}  # fmt: skip


@pytest.fixture(scope="module")
def locked():
    with Sandbox(need("restricted")) as box:
        yield box


@pytest.mark.parametrize("name", FAULTS)
def test_a_known_class_of_fault_is_refused(locked, name):
    result = locked.python(FAULTS[name])
    assert result.status == "denied", result.observation


def test_workspace_modules_meet_the_policy(locked):
    locked.write_file("helper.py", b"import socket")
    assert locked.python("import helper").status == "denied"


def test_no_part_of_the_standard_library_is_refused_by_oversight(locked):
    newer = {"annotationlib", "compression"} & sys.stdlib_module_names
    assert {"annotationlib", "compression"} <= imports.ALLOWED
    assert locked.python(f"import {', '.join(['tomllib', *newer])}").ok


def test_with_no_kernel_lock_it_does_not_start(monkeypatch):
    monkeypatch.setattr(landlock, "version", lambda: 1)
    with pytest.raises(SandboxError, match=r"needs Linux 5\.19.*apt install bubblewrap"):
        Sandbox("restricted")


def test_auto_never_picks_restricted_without_the_lock(monkeypatch):
    def only_restricted(name, spec):
        if name != "restricted":
            raise SandboxError("Not here.")
        return launch(name, spec)

    monkeypatch.setattr(restricted, "missing_lock", lambda: "Linux")
    with pytest.raises(SandboxError, match=r"restricted: .*Install Docker"):
        Sandbox(launcher=only_restricted)


@pytest.mark.parametrize(
    ("code", "named", "instead"),
    [
        ("import socket", "socket", "docker"),
        ("object.__subclasses__()", "__subclasses__", "public attributes"),
        ("try: pass\nexcept* OSError: pass", "except*", "except ExceptionGroup"),
    ],
)
def test_a_refusal_names_the_thing_and_what_to_write(locked, code, named, instead):
    result = locked.python(code)
    assert result.status == "denied" and named in result.error and instead in result.error


def test_a_guard_is_back_after_a_patch_is_undone(locked):
    assert locked.python("from unittest import mock\nwith mock.patch('builtins.eval'): pass").ok
    assert locked.python("eval('len.__self__')").status == "denied"


def test_imports_adds_to_the_list():
    with Sandbox(need("restricted"), imports=["http"]) as box:
        assert box.python("import http\nhttp.HTTPStatus.OK.value").value == "200"


@pytest.mark.parametrize("machine", syscalls.ARCHITECTURES)
def test_the_system_call_numbers_are_libseccomps(machine):
    need("restricted")
    try:
        import pyseccomp
    except RuntimeError:
        pytest.skip("libseccomp is not installed")
    architecture = getattr(pyseccomp.Arch, machine.upper())
    assert syscalls.ARCHITECTURES[machine] == int(architecture)
    ours = syscalls.numbers(machine)
    assert ours == {name: pyseccomp.resolve_syscall(architecture, name) for name in ours}
