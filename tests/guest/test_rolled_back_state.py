"""A rollback brings back exactly the state after the last snippet, and runs nothing again."""

import pytest

CRASH = "import os; x = 'spoiled'; os._exit(1)"


def crash(box):
    result = box.python(CRASH)
    assert (result.state, result.stdout, result.stderr) == ("rolled_back", "", "")


def test_variables_come_back_and_nothing_is_printed_again(box):
    for code in (
        "pass",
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


def test_a_side_effect_happens_once(box):
    assert box.python("class A:\n    def __del__(self): open('log', 'a').write('.')\nx = A()").ok
    assert box.python("x = 1").ok
    crash(box)
    assert box.read_file("log") == b"."


def test_a_rollback_works_after_a_save(any_box, tmp_path):
    any_box.python("x = 1")
    any_box.save(tmp_path / "saved")
    crash(any_box)
    assert any_box.python("x").value == "1"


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


def test_a_rollback_after_a_rewind_forgets_what_was_rewound(any_box):
    any_box.python("x = 1")
    mark = any_box.checkpoint()
    any_box.python("x += 1")
    any_box.rewind(mark)
    any_box.python("x += 10")
    crash(any_box)
    assert any_box.python("x").value == "11"


def test_a_snippet_that_fails_counts_and_one_that_is_killed_does_not(any_box):
    any_box.python("x = 1")
    assert not any_box.python("x += 1; 1 / 0").ok
    assert any_box.python("x += 1; sum(range(10 ** 11))", timeout=0.1).state == "rolled_back"
    assert any_box.python("x").value == "2"
