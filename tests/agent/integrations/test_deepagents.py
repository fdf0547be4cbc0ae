import pytest
from deepagents import create_deep_agent
from langchain_tests import integration_tests
from scripted import ScriptedModel, call

from sandbox import Limits, Policy, Sandbox
from sandbox.agent import SandcellBackend

RELATIVE = "it wants relative paths, but deepagents requires absolute ones, or its deny rules would not match"
DISAGREE_WITH_DEEPAGENTS = {
    "test_glob": RELATIVE,
    "test_glob_basic_pattern": RELATIVE,
    "test_glob_hidden_files_explicitly": RELATIVE,
    "test_glob_with_character_class": RELATIVE,
    "test_glob_with_question_mark": RELATIVE,
    "test_glob_with_directories": "it wants folders, but deepagents says that glob gives only regular files",
    "test_write_existing_file_fails": "it wants an error, but deepagents says that write overwrites",
}


class TestStandard(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, any_backend):
        policy = Policy(also=["bash", "python"], writes=True)
        with SandcellBackend(
            backend=any_backend, policy=policy, limits=Limits(output_chars=600_000)
        ) as backend:
            yield backend

    @pytest.fixture(autouse=True)
    def sandbox_test_root(self, request, sandbox):
        return f"{sandbox.sandbox.workspace}/{request.node.name}"

    @pytest.fixture(autouse=True)
    def mark_exceptions(self, request):
        if reason := DISAGREE_WITH_DEEPAGENTS.get(request.node.name):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True, raises=AssertionError))


def test_file_tools_work_on_each_backend_with_no_programs_allowed(backend):
    with SandcellBackend(backend=backend, policy=Policy(allow=[])) as files:
        root = files.sandbox.workspace
        for name in ("a.py", "src/b.py", "src/c.txt", ".hidden.py"):
            files.write(f"{root}/{name}", "one\ntwo\n")
        assert [each["path"] for each in files.glob("*.py").matches] == [f"{root}/a.py", f"{root}/src/b.py"]
        assert files.grep("two", "/", "src/*.txt").matches == [
            {"path": f"{root}/src/c.txt", "line": 2, "text": "two"}
        ]
        assert [files.grep("one", max_count=n).truncated for n in (3, 4)] == [True, False]
        assert files.delete(f"{root}/src").error is None
        assert [each["path"] for each in files.ls("/").entries] == [f"{root}/.hidden.py", f"{root}/a.py"]
        assert files.delete(f"{root}/src").error and files.glob("../*").error
        assert (files.execute("ls").exit_code, files.sandbox.python("reply").ok) == (126, False)


def test_a_deep_agent_writes_edits_and_runs(any_box):
    path = f"{any_box.workspace}/notes.txt"
    model = ScriptedModel(
        [
            call("write_file", file_path="/notes.txt", content="a b\n"),
            call("write_file", file_path=path, content="a b\n"),
            call("edit_file", file_path=path, old_string="a", new_string="aa"),
            call("execute", command="rm notes.txt"),
            call("execute", command="cat notes.txt"),
            "done",
        ]
    )
    state = create_deep_agent(model, backend=SandcellBackend(any_box)).invoke({"messages": [("user", "Go.")]})
    seen = [message.text for message in state["messages"] if message.type == "tool"]
    assert f"The workspace is {any_box.workspace}" in seen[0]
    assert "`rm` is not an allowed program" in seen[-2]
    assert seen[-1].startswith("aa b\n")


def test_what_deepagents_offloads_can_be_read_back(any_box):
    files = SandcellBackend(any_box)
    assert files.write("/large_tool_results/1", "long").error is None
    assert files.read("/large_tool_results/1").file_data["content"] == "long"


def test_an_edit_keeps_the_bom_and_crlf(any_box):
    files, path = SandcellBackend(any_box), f"{any_box.workspace}/a.csv"
    any_box.write_file(path, b"\xef\xbb\xbfa\r\nb\r\n")
    assert files.read(path).file_data["content"] == "a\nb"
    assert files.edit(path, "a\nb", "c\nd").occurrences == 1
    assert any_box.read_file(path) == b"\xef\xbb\xbfc\r\nd\r\n"
    any_box.write_file(path, "销量".encode("gbk"))
    assert "not UTF-8" in files.read(path).error


def test_the_limits_hold_and_are_reported(any_backend):
    with Sandbox(any_backend, limits=Limits(timeout=1, output_chars=200)) as box:
        shell = SandcellBackend(box)
        assert shell.execute("sleep 20", timeout=3600).exit_code == 124
        assert [shell.execute(f"seq {n}").truncated for n in (3, 3000)] == [False, True]
        assert shell.execute("eval ls").exit_code == 126


def test_grep_ignores_case_only_when_asked(any_box):
    files = SandcellBackend(any_box)
    files.write(f"{any_box.workspace}/a.txt", "Élan.\nélan.\nélans\n")
    assert [match["line"] for match in files.grep("élan.").matches] == [2]
    assert [match["text"] for match in files.grep("ÉLAN.", ignore_case=True).matches] == ["Élan.", "élan."]


def test_folders_may_be_1100_deep(any_box):
    files, top = SandcellBackend(any_box), f"{any_box.workspace}/top"
    files.write(path := f"{top}/{'d/' * 1100}a.txt", "one")
    files.write(kept := f"{any_box.workspace}/kept/b.txt", "one")
    assert any_box.python("import os\nos.symlink('../kept', 'top/link')").ok
    assert [each["path"] for each in files.grep("one").matches] == [kept, path]
    assert files.delete(top).error is None
    assert [each["path"] for each in files.glob("*.txt").matches] == [kept]
