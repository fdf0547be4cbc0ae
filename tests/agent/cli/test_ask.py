import json
import signal
from pathlib import Path

from scripted import Fault, Reply, call
from support import eventually

WRITE = call("python", code="open('notes.txt', 'w').write('work')")
NOTES = Path("sandcell-output/notes.txt")


def test_each_step_is_shown_once_and_the_answer_comes_last(sandcell, model):
    Path("a.csv").write_text("n\n1\n")
    look = Reply("Looking.", [("terminal", {"command": "cat a.csv"})])
    model.script += [look, call("python", code="print(1)\n1"), call("terminal", command="rm a"), "总数是 1。"]
    run = sandcell("ask", "总数?", "-f", "a.csv")
    assert run.status == 0
    assert run.out.startswith(
        "Looking.\nterminal\n  1 cat a.csv\n  │ n\n  │ 1\n\npython\n  1 print(1)\n  2 1\n  │ 1\n  │ 1\n\n"
    )
    assert run.out.endswith("  └ denied\n\n总数是 1。\n")


def test_json_is_one_object_with_the_steps_and_saved_files(sandcell, model, backend):
    model.script += [WRITE, "Done."]
    run = sandcell("ask", "--json", stdin=b"Write.", backend=backend)
    report = json.loads(run.out)
    assert (report["answer"], report["backend"], report["saved"]) == ("Done.", backend, [str(NOTES)])
    [step] = report["steps"]
    assert (step["tool"], step["input"], step["status"]) == ("python", WRITE.calls[0][1]["code"], "ok")
    assert step["observation"].startswith("4\n")


def test_markup_and_escapes_stay_text_even_in_colour(sandcell, model, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    hostile = "[/bold] [link=x]y[/link] :smile: \x1b]0;title\x07"
    model.script += [call("python", code=f"print({hostile!r})"), Reply(calls=[("[/x]\x1b]0;", {})]), hostile]
    run = sandcell("ask", "Go.")
    assert run.status == 0
    assert run.out.count("[/bold] [link=x]y[/link] :smile: \\x1b]0;title\\x07\n") == 2
    assert "\x1b]" not in run.out


def test_the_model_flags_reach_the_server(sandcell, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_BASE", "not an address")
    model.script += ["Hello."]
    flags = ["--base-url", model.url, "--model", "qwen", "--api-key", "sk-flag", "--protocol", "text"]
    run = sandcell("ask", "Hi.", *flags, "--extra-body", '{"enable_search": true}', "--system", "Be brief.")
    [request] = model.requests
    assert (run.out, request["model"], request["authorization"]) == ("Hello.\n", "qwen", "Bearer sk-flag")
    assert request["enable_search"] is True
    assert "tools" not in request
    assert "Be brief." in request["messages"][0]["content"]


def test_the_step_limit_is_a_failure_that_keeps_the_files(sandcell, model):
    model.script += [WRITE, call("python", code="2"), call("python", code="3")]
    run = sandcell("ask", "Go.", "--max-steps", "1", "--json")
    report = json.loads(run.out)
    assert (run.status, report["complete"], len(report["steps"])) == (1, False, 1)
    assert "--max-steps" in run.err
    assert NOTES.read_text() == "work"


def test_an_answer_that_was_cut_off_is_shown_once_with_its_own_remedy(sandcell, model):
    model.script += [Reply("Once upon a time", finish="length")]
    run = sandcell("ask", "Go.", "--protocol", "text")
    assert (run.status, run.out.count("Once upon a time")) == (1, 1) and "cut off" in run.out
    assert "ask for less" in run.err and "--max-steps" not in run.err


def test_a_failing_model_gives_one_line_and_keeps_the_steps_and_files(sandcell, model):
    model.script += [WRITE, Fault(401, "bad key sk-scripted")]
    run = sandcell("ask", "Go.", "--json")
    report = json.loads(run.out)
    assert (run.status, report["answer"], len(report["steps"])) == (125, None, 1)
    assert run.err.endswith(f"sandcell: error: {report['error']}\n")
    assert "OPENAI_API_KEY" in report["error"]
    assert "sk-scripted" not in run.out + run.err
    assert NOTES.read_text() == "work"


def test_with_no_terminal_a_piped_yes_approves_nothing(sandcell, model):
    model.script += [WRITE, "I may not."]
    run = sandcell("ask", "Go.", "--approve", "--json", stdin=b"y\n")
    assert json.loads(run.out)["steps"][0]["status"] == "denied"
    assert not NOTES.exists()


def test_sigterm_does_not_wait_for_a_silent_model(spawn, model):
    model.script += [WRITE, Reply("late", delay=100)]
    process = spawn("ask", "Go.", "--json")
    assert eventually(lambda: len(model.requests) == 2, seconds=60)
    process.send_signal(signal.SIGTERM)
    out, err = process.communicate(timeout=30)
    assert (process.returncode, json.loads(out)["error"]) == (143, "interrupted")
    assert "Traceback" not in err
    assert NOTES.read_text() == "work"


def test_a_reader_that_leaves_ends_the_run_quietly(spawn, model):
    def after_the_reader_left(messages):
        process.stdout.close()
        return "Too late."

    model.script += [WRITE, after_the_reader_left]
    process = spawn("ask", "Go.")
    assert (process.wait(), process.stderr.read()) == (141, f"sandcell: saved {NOTES}\n")


def test_json_counts_the_tokens_of_every_request_even_after_a_failure(sandcell, model):
    model.script += [WRITE, "Done.", WRITE, Fault(400), Fault(400)]
    used = [json.loads(sandcell("ask", "Go.", "--json").out)["usage"] for _ in range(3)]
    assert [each and (each["input_tokens"], each["output_tokens"]) for each in used] == [(2, 2), (1, 1), None]


def test_long_output_is_shown_once_whatever_it_imitates(sandcell, model):
    code = "print('start\\n[... 5 characters left out ...]'); print('x' * 500); print('end')"
    model.script += [call("python", code=code), "Done."]
    out = sandcell("ask", "Go.", "--output-chars", "200").out
    assert [out.count(f"│ {line}") for line in ("start", "[... 5 char", "end")] == [1, 1, 1]
