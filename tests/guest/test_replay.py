"""Snippets that only compute get no standby of their own, and a rollback must not show it."""

import pytest
from support import need

from sandbox import Sandbox
from sandbox.guest.linux import processes

CRASH = "import os; x = 'spoiled'; os._exit(1)"


def crash(box):
    result = box.python(CRASH)
    assert (result.state, result.stdout, result.stderr) == ("rolled_back", "", "")


@pytest.mark.parametrize("first", ["pass", "import math"], ids=["from the start", "after a fork"])
def test_they_come_back_with_a_rollback_and_print_nothing_again(box, first):
    for code in (
        first,
        "x = 10 ** 30",
        "y = x; print(y)",
        "for i in range(3): x += i",
        "z = [x, y]",
        "f'{x:,}'",
    ):
        assert box.python(code).ok
    for _ in range(2):
        crash(box)
        assert box.python("print(_, x - y, z[1] is y, i)").stdout == f"{10**30 + 3:,} 3 True 2\n"
    assert '"<snippet 9>"' in box.python("1 / 0").error


def test_they_cost_no_fork_until_the_journal_is_full():
    with Sandbox(need("restricted")) as box:

        def family():
            box.shell("true")  # by now any fork is made
            return {each.pid for each in processes.descendants(box._guest.channel._jail.pid) if each.alive}

        box.python("import gc, math; gc.disable(); n, seen = 0, {'roots': []}")
        before = family()
        assert all(box.python("n += 1; seen['roots'].append(math.sqrt(n))").ok for _ in range(20))
        assert family() == before
        crash(box)
        assert box.python("seen['roots'][::15]").value == "[1.0, 4.0]"
        before = family()
        assert all(box.python("n += 1").ok for _ in range(1100)) and family() != before
        crash(box)
        assert box.python("n").value == "1120"


LOG = "import os\ndef log(*_): open('log', 'a').write('.')\n"
SIDE_EFFECTS = {
    "a finalizer": ("class A: __del__ = log\nx = A()", "x = 1"),
    "a finalizer of the last value": ("class A: __del__ = log\nA()", "1"),
    "an operator": ("class A(int): __neg__ = log\na = A()", "-a"),
    "a variable in a builtin's place": ("abs = log", "abs(1)"),
    "a patched builtin": ("import builtins; builtins.oct = log", "oct(1)"),
    "an item": ("class A: __del__ = log\nx = {1: [A()]}", "x[1].clear()"),
    "a method": ("class A(list): append = log\na = A()", "a.append(1)"),
    "a patched math": ("import math; math.sqrt = log", "math.sqrt(1)"),
    "another stdout": ("import sys, types; sys.stdout = types.SimpleNamespace(write=lambda text: text and log())", "print(end='a')"),
    "a patched stdout": ("import sys; sys.stdout.write = lambda text: text and log()", "print(end='a')"),
    "a tracer": ("import sys; sys.settrace(lambda f, *_: 'seen' in f.f_code.co_names and log() or None)", "seen = 1"),
}  # fmt: skip


@pytest.mark.parametrize(("setup", "code"), SIDE_EFFECTS.values(), ids=SIDE_EFFECTS)
def test_one_that_reaches_other_code_never_runs_twice(setup, code):
    with Sandbox(need("bubblewrap")) as box:
        assert box.python(LOG + setup).ok and box.python(code).ok
        crash(box)
        assert box.read_file("log") == b"."


LATER = {
    "a thread": "import threading; threading.Timer(0.05, change).start()",
    "a signal": "import signal; signal.signal(signal.SIGALRM, change); signal.setitimer(0, 0.05)",
}


@pytest.mark.parametrize("start", LATER.values(), ids=LATER)
def test_what_other_code_changed_meanwhile_is_kept(any_box, start):
    any_box.python(f"x = 0\ndef change(*_): globals().update(x=1)\n{start}")
    any_box.shell("sleep 0.3")
    assert any_box.python("y = x; y").value == "1"
    crash(any_box)
    assert any_box.python("x, y").value == "(1, 1)"


def test_a_rewind_forgets_them_and_a_mark_keeps_them(any_box):
    any_box.python("x = 1")
    mark = any_box.checkpoint()
    any_box.python("x += 1")
    any_box.rewind(mark)
    any_box.python("x += 10")
    crash(any_box)
    assert any_box.python("x").value == "11"


def test_one_that_fails_or_is_killed_is_not_replayed(any_box):
    any_box.python("x = 1")
    assert not any_box.python("x += 1; 1 / 0").ok
    assert any_box.python("x += 1; sum(range(10 ** 11))", timeout=0.1).state == "rolled_back"
    assert any_box.python("x").value == "2"
