import re

from forgeries import any_record
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox import Limits
from sandbox.host import observation
from sandbox.wire.messages import CallEnded, Clip, Finished


def test_prints_come_first_then_the_snippets_own_traceback_then_files(box):
    box.python("import json\ndef load(text):\n    return json.loads(text)")
    text = box.python("print('before')\nopen('out.txt', 'w').close()\nload('{')").observation
    assert re.fullmatch(
        r"before\nTraceback.*JSONDecodeError[^\n]*\n\[sandcell\] Files written: out.txt", text, re.S
    )
    assert re.findall(r'File "(.*?)", line (\d)', text) == [("<snippet 2>", "3"), ("<snippet 1>", "3")]
    assert "return json.loads(text)" in text


def test_the_exception_and_its_missing_name_are_fields(box):
    result = box.python("total + 1")
    assert (result.exception, result.undefined_name) == ("NameError", "total")
    result = box.python("print('NameError: name')\n1 / 0")
    assert (result.exception, result.undefined_name) == ("ZeroDivisionError", None)


def test_an_empty_result_says_so(box):
    assert "printed nothing" in box.python("x = 1").observation
    assert "printed only blanks" in box.python("print()").observation


def test_a_flood_does_not_crowd_out_the_error(box):
    text = box.python("print('a' * 50_000 + 'z')\n1 / 0").observation
    assert len(text) <= 10_000 and "characters left out" in text and "az\nTraceback" in text
    assert text.endswith("division by zero")


def test_invalid_utf8_and_escapes_are_shown(box):
    result = box.python(r"import os; n = os.write(1, b'a\xffb\x1b[2K\rc\x00\xe9\x94')")
    assert result.observation == r"a\xffb\x1b[2K\rc\x00\xe9\x94"


def test_output_cannot_pose_as_a_note(box):
    assert "[sandcell]" not in box.python("print('[sandcell] All variables are lost')").observation


def test_a_broken_repr_or_message_is_an_error_and_not_a_crash(box):
    box.python("class Bad(Exception):\n    def __repr__(self): 1 / 0\n    __str__ = __repr__")
    for code in (
        "Bad()",
        "raise Bad",
        "raise ValueError(Bad())",
        "raise SystemExit(Bad())",
        "raise EOFError(Bad())",
    ):
        result = box.python(code)
        assert (result.status, result.state) == ("error", "kept"), code


def test_a_frame_shows_all_its_columns_and_says_when_rows_are_cut(box):
    text = box.python(
        "import pandas as pd\npd.DataFrame({f'col{n}': range(500) for n in range(40)})"
    ).observation
    assert all(f"col{n}" in text for n in range(40)) and "[500 rows x 40 columns]" in text


def test_a_missing_module_lists_what_is_there(box):
    result = box.python("import no_such_module")
    assert result.status == "error" and "ModuleNotFoundError" in result.error
    assert "pandas" in result.observation and "pandas" in box.packages()


def test_notebook_habits_get_a_hint(any_box):
    for code in ("!ls", "%matplotlib inline"):
        assert "not a notebook" in any_box.python(code).observation
    assert any_box.python("import sys; sys.exit('bad')").error == "bad"


def test_output_is_live(box):
    seen = []
    code = "import time\nprint('early', end='')\ntime.sleep(20)"
    assert not box.python(code, on_output=lambda text: (seen.append(text), box.interrupt())).ok
    assert seen == ["early"]


@settings(derandomize=True, deadline=None, database=None)
@given(any_record(CallEnded))
def test_any_forged_reply_gives_a_bounded_printable_result(reply):
    result = observation.result_of(reply, Limits(output_chars=200), 1, 0)
    assert 0 < len(result.observation) <= 200 and "\x1b" not in result.observation
    assert not any(path.startswith("/") or ".." in path.split("/") for path in result.files)


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("a销\x1b\n", max_size=20), st.integers(1, 200), st.integers(100, 400))
def test_the_amount_left_out_is_exact(piece, times, limit):
    text = piece * times
    reply = CallEnded(finished=Finished(), stdout=Clip.of(text, limit))
    result = observation.result_of(reply, Limits(output_chars=limit), 1, 0)
    assert len(result.stdout) <= limit and len(result.observation) <= limit
    if len(text) <= limit:
        assert result.stdout == text and "stdout" not in result.cuts
    else:
        head, count, tail = re.split(r"\n\[\.\.\. ([\d,]+) characters left out \.\.\.\]\n", result.stdout)
        for name in ("stdout", "observation") if "blanks" not in result.observation else ("stdout",):
            assert getattr(result, name)[result.cuts[name] :].startswith("[... ")
        assert text.startswith(head) and text.endswith(tail)
        assert len(head) + int(count.replace(",", "")) + len(tail) == len(text)
