"""The language guards alone. The kernel lock alone is what sandbox.verify checks."""

import pytest
from support import need

from sandbox import Sandbox, SandboxError
from sandbox.backends import launch, restricted
from sandbox.guest import syscalls

# One or more for each class of fault in RestrictedPython's changelog. None would do harm if it ran.
FAULTS = {
    "generator_frame": "(x for x in ()).gi_frame",
    "async_generator_frame": "async def g(): yield\ng().ag_frame",
    "coroutine_frame": "async def c(): ...\ngetattr(c(), 'cr_frame')",
    "traceback_frame": "try: 1 / 0\nexcept Exception as e: e.__traceback__",
    "format": "'{0.__globals__}'.format(lambda: 0)",
    "format_nested": "'{0:{1.real}}'.format(1, 2)",
    "format_unbound": "str.format('{0.__globals__}', lambda: 0)",
    "format_map": "'{f.__globals__}'.format_map({'f': lambda: 0})",
    "format_by_getattr": "getattr('{0.__globals__}', 'format')(lambda: 0)",
    "format_by_super": "class S(str):\n    def f(s): return super().format(s.f)\nS('{0.__globals__}').f()",
    "format_by_augassign": "class S(str): ...\nclass R:\n    def __radd__(s, m): return m(len)\ns = S('{0.__self__}')\ns.format += R()",
    "format_by_pattern": "match '{0.__globals__}':\n    case str(format=f): f(lambda: 0)",
    "formatter": "import string",
    "attribute_error_obj": "try: (1).x\nexcept AttributeError as e: e.obj",
    "lying_name": "class S(str):\n    def startswith(*a): return False\n    def __hash__(s): return 1\ngetattr(len, S('__self__'))",
    "except_star": "try: pass\nexcept* ValueError: pass",
    "shadowed_guard": "def f(_getattr_=getattr, getattr=None, /): return '{0.real}'.format(1)\nf()",
    "class_pattern": "match len:\n    case object(__self__=b): pass",
    "match_args": "class C:\n    __match_args__ = ('__dict__',)\nmatch C():\n    case C(d): pass",
    "getattribute": "len.__getattribute__('__self__')",
    "reduce": "[].append.__reduce__()",
    "eval_by_a_library": "import json\njson.loads('1', parse_int=eval)",
    "subclasses": "().__class__.__base__",
    "private_of_library": "import random\nrandom.Random()._randbelow",
    "imported_dunder": "from json import __builtins__",
    "guard_itself": "getattr._Getattr__function",
    "operator": "import operator",
    "functools": "import functools",
    "os": "import os.path",
    "import_function": "__import__('os')",
    "eval": "eval('len.__self__')",
    "eval_namespace": "d = {}\neval('1', d)",
    "globals": "globals()",
    "vars": "vars(str)",
    "outside_file": "open('../canary', 'w')",
    "descriptor": "open('a', opener=lambda *a: 3)",
}  # fmt: skip


@pytest.fixture(scope="module")
def unlocked():
    need("restricted")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(restricted, "missing_lock", lambda: "There is no lock.")
        box = Sandbox("restricted")
    with box:
        yield box


@pytest.fixture(scope="module")
def locked():
    with Sandbox(need("restricted")) as box:
        yield box


@pytest.mark.parametrize("name", FAULTS)
def test_without_the_lock_a_known_class_of_fault_is_refused(unlocked, name):
    result = unlocked.python(FAULTS[name])
    assert result.status == "denied", result.observation


@pytest.mark.parametrize(
    "code",
    [
        "import random\nrandom._os",
        "import statistics\nstatistics.sys",
        "from json import decoder",
        "from random import *\n_os",
        "import collections\ncollections.UserString",
    ],
)
def test_without_the_lock_modules_do_not_lead_to_others(unlocked, code):
    assert not unlocked.python(code).ok


def test_without_the_lock_workspace_modules_meet_the_policy(unlocked):
    unlocked.write_file("helper.py", b"import os")
    assert unlocked.python("import helper").status == "denied"


def test_without_the_lock_ordinary_code_works_and_the_terminal_does_not(unlocked):
    code = """
import collections, datetime, json
class A:
    def __init__(self): self._n = 1
    def up(self):
        self._n += 1
        return self._n
open('f', 'w').write('{:>3}'.format(A().up()))
P = collections.namedtuple('P', 'x')
json.dumps([open('f').read(), P(1)._asdict(), datetime.datetime.strptime('3', '%m').month])"""
    assert unlocked.python(code).value == """'["  2", {"x": 1}, 3]'"""
    assert "no terminal" in unlocked.shell("ls").error


def test_auto_never_picks_restricted_without_the_lock(monkeypatch):
    def only_restricted(name, spec):
        if name != "restricted":
            raise SandboxError("Not here.")
        return launch(name, spec)

    monkeypatch.setattr(restricted, "missing_lock", lambda: "Install Docker.")
    with pytest.raises(SandboxError, match="restricted: Install Docker"):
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
