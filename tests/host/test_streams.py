"""`on_stream`, and the parts of a result that a notebook shows apart."""

from concurrent.futures import ThreadPoolExecutor

from sandbox import Limits, Sandbox
from sandbox.host.observation import LIVE_CUT


def heard(run, text):
    streams = {"stdout": "", "stderr": ""}
    run(text, on_stream=lambda name, piece: streams.update({name: streams[name] + piece}))
    return streams["stdout"], streams["stderr"]


def test_the_streams_come_apart_exactly_and_with_their_ends(any_backend):
    with Sandbox(any_backend, limits=Limits(output_chars=100)) as box:
        assert heard(box.python, "import sys; print('a\\rb'); sys.stderr.write('\\x1b[1m')") == (
            "a\rb\n",
            "\x1b[1m",
        )
        assert heard(box.shell, "echo a; echo b >&2") == ("a\n", "b\n")
        assert heard(box.python, "print('a' * 100 + 'b' * 99)")[0] == "a" * 100 + "b" * 99 + "\n"
        long, _ = heard(box.python, "print('a' * 100 + 'b' * 5000 + 'c' * 99)")
        assert long == "a" * 100 + "\n[... 5,000 characters left out ...]\n" + "c" * 99 + "\n"


def test_what_was_printed_between_calls_comes_first(any_box):
    any_box.call_in_session(chatter)
    assert heard(any_box.python, "print('now')")[0] == "before\nnow\n"
    any_box.call_in_session(chatter)
    assert heard(any_box.python, "1")[0] == "before\n"


def chatter():
    print("before", flush=True)


def test_a_result_has_the_message_and_the_cost_apart(any_box):
    result = any_box.python("raise ValueError('two\\nValueError: lines')")
    assert (result.exception_message, result.notes) == ("two\nValueError: lines", [])
    (note,) = any_box.python("import os; os._exit(1)").notes
    assert "as they were before this call" in note


def test_a_standby_is_not_mistaken_for_a_process_that_a_rollback_ended(any_backend):
    def notes_of_a_crash(number):
        with Sandbox(any_backend) as box:
            for _ in range(1 + number % 4):
                box.python("1")
            return len(box.python("import os; os._exit(1)").notes)

    with ThreadPoolExecutor(8) as threads:  # on a busy machine, standbys are slow to come and to go
        assert set(threads.map(notes_of_a_crash, range(100))) == {1}


def test_on_output_is_told_of_a_cut_while_the_call_runs_and_then_gets_the_end(box):
    def hear(text):
        heard.append(text)
        if text == LIVE_CUT:
            box.interrupt()

    heard, lines = [], "".join(f"{n}\n" for n in range(9000))
    result = box.python("import time\nprint(*range(9000), sep='\\n')\ntime.sleep(20)", on_output=hear)
    head, _ = "".join(heard).split(LIVE_CUT)
    assert "Interrupted" in result.observation and head == lines[:10_000]
    heard = []
    box.python("print(*range(9000), sep='\\n')", on_output=heard.append)
    gap = f"\n[... {len(lines) - 20_000:,} characters left out ...]\n"
    assert "".join(heard) == lines[:10_000] + LIVE_CUT + gap + lines[-10_000:]
    for size, expected in ((10_000, "x" * 10_000), (10_001, "x" * 10_000 + LIVE_CUT + "x")):
        heard = []
        box.python(f"print(end='x' * {size})", on_output=heard.append)
        assert "".join(heard) == expected
