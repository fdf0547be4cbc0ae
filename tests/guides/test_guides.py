"""Runs every guide in docs/guides, from top to bottom, in an empty folder. A new guide joins by existing.

| in the guide | what the test does |
| --- | --- |
| a `python` block | runs it; all of a guide's blocks share their variables |
| a `sh` block | runs it with `bash -e`, with `sandcell` on the PATH |
| a `text` block | compares it with what the block before it printed; `...` stands for anything |
| `<!-- test: skip REASON -->` on the line before a block | leaves the block out |
| `<!-- test: save NAME -->` on the line before a block | writes the block to that file |

What `docs/guides/NAME.md` needs goes in `tests/guides/NAME.py`, if anything:

- `SCRIPT`, the replies of the model that `load_model()` and `sandcell ask` then get; see tests/scripted.py.
- `prepare(request)`, a generator that yields once, as a fixture does. It runs in the guide's folder, where it
  can write a small project or start a loopback server. It may yield a dict of variables for the Python
  blocks, and `request.getfixturevalue` gives it any fixture, such as `monkeypatch` or `server`.
"""

import contextlib
import doctest
import os
import re
import runpy
import subprocess
import sysconfig
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from scripted import ScriptedServer

HERE = Path(__file__).parent
GUIDES = sorted((HERE.parents[1] / "docs" / "guides").glob("*.md"))


def blocks_of(guide):
    """Yields each fenced block's language, code and first line, and the words of its `test:` comment."""
    text = guide.read_text(encoding="utf-8")
    lines = ["", *text.split("\n")]
    for token in MarkdownIt().parse(text):
        if token.type == "fence":
            comment = re.fullmatch(r"<!-- test: (.+) -->", lines[token.map[0]].strip())
            yield token.info, token.content, token.map[0] + 2, comment[1].split() if comment else []


def run_blocks(guide, variables, capfd):
    """Returns how many outputs were compared."""
    printed = None
    compared = 0
    for language, code, line, comment in blocks_of(guide):
        match language, comment:
            case _, ["skip", _, *_]:
                printed = None
            case _, ["save", name]:
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                Path(name).write_text(code, encoding="utf-8")
            case "python", []:
                capfd.readouterr()
                exec(compile("\n" * (line - 1) + code, guide, "exec"), variables)
                printed = capfd.readouterr().out
            case "sh", []:
                capfd.readouterr()
                subprocess.run(["bash", "-ec", code], stdin=subprocess.DEVNULL, check=True)
                printed = capfd.readouterr().out
            case "text", [] if printed is not None:
                is_same = doctest.OutputChecker().check_output(code, printed, doctest.ELLIPSIS)
                assert is_same, f"{guide.name}:{line} shows other output than this:\n{printed}"
                compared += 1
            case _:
                pytest.fail(f"{guide.name}:{line} cannot be run. Mark it with `<!-- test: skip REASON -->`.")
    return compared


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_the_guide_runs_as_written(guide, request, monkeypatch, capfd, tmp_path, no_settings, any_backend):
    companion = HERE / f"{guide.stem}.py"
    needs = runpy.run_path(str(companion)) if companion.exists() else {}
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))
    variables = {"__name__": "__main__"}
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(ScriptedServer(needs.get("SCRIPT", [])))
        for name, value in model.env.items():
            monkeypatch.setenv(name, value)
        if "prepare" in needs:
            variables |= stack.enter_context(contextlib.contextmanager(needs["prepare"])(request)) or {}
        assert run_blocks(guide, variables, capfd), "a guide shows at least one output, in a `text` block"
    assert not model.script, "the model had replies left"


@pytest.mark.parametrize(
    "text",
    [
        "```python\nprint(1)\n```\n\n```text\n2\n```",
        "```sh\nfalse\necho 1\n```",
        "```pyhton\nprint(1)\n```",
        "<!-- test: skip -->\n```python\nprint(1)\n```",
    ],
    ids=["wrong output", "failing command", "unknown language", "no reason"],
)
def test_a_faulty_guide_fails(text, tmp_path, capfd):
    (guide := tmp_path / "guide.md").write_text(text)
    with pytest.raises((AssertionError, subprocess.CalledProcessError, pytest.fail.Exception)):
        run_blocks(guide, {}, capfd)
