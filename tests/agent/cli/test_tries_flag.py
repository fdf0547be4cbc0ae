"""`--tries`, in `ask` and in the chat."""

import json
from pathlib import Path

from scripted import call


def a_try(name, answer):
    return [call("python", code=f"open({name!r}, 'w').write('by {name}')"), answer]


def test_the_report_and_the_saved_files_are_the_winners(sandcell, model):
    Path("shared").write_text("mine")
    model.script += [*a_try("shared", "Wrong."), *a_try("won", "Right."), *a_try("late", "Right!")]
    run = sandcell("ask", "Which?", "-f", "shared", "--tries", 3, "--json")
    report = json.loads(run.out)
    usage = report["usage"]
    assert report["tries"] == {"ran": 3, "agreed": 2, "chosen": 2, "stopped": "limit", "usage": usage}
    assert (report["answer"], usage["output_tokens"]) == ("Right.", 6)
    assert [step["files"] for step in report["steps"]] == [["won"]]
    assert report["saved"] == ["sandcell-output/won"]
    assert "try 2 of up to 3" in run.err and "2 of 3 tries agreed" in run.err and "Wrong" not in run.err


def test_a_chat_says_when_none_agreed_and_keeps_only_the_first(sandcell, model, tmp_path):
    model.script += [*a_try("won", "One."), *a_try("lost", "Two.")]
    run = sandcell("chat", "--tries", 2, stdin=b"Which?\n/export steps.py\n/undo\n/shell ls")
    assert run.status == 0 and "none of the other tries agreed" in run.err and "Two." not in run.out
    exported = Path("steps.py").read_text()
    assert "by won" in exported and "by lost" not in exported
    assert not any(b"by lost" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_too_many_tries_are_refused(sandcell, model):
    run = sandcell("ask", "Which?", "--tries", 99)
    assert run.status != 0 and "from 1 to 20" in run.err and not model.requests
