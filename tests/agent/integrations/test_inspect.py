import asyncio
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)
from inspect_ai.util._sandbox import self_check
from support import kill_supervisor, need

from sandbox import Limits, Policy, Sandbox, SandboxOptions
from sandbox.agent.integrations.inspect_ai import SandcellConfig, SandcellEnvironment
from sandbox.backends import NAMES

WHOLE = Policy(allow=["*"])
AS_USERS = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}
IN_ETC = {"test_exec_permission_error"}
IN_TMP = {
    "test_cwd_absolute",
    "test_read_and_write_file_including_directory_absolute",
    "test_write_binary_file_is_directory",
    "test_write_text_file_is_directory",
}
# docs/frameworks.md gives the reasons.
CANNOT_APPLY = {
    "docker": AS_USERS,
    "bubblewrap": AS_USERS | IN_ETC,
    "restricted": AS_USERS | IN_ETC | IN_TMP,
}


@pytest.fixture(scope="module", params=[*NAMES, "remote"])
def shared_box(request):
    server = request.param == "remote" and request.getfixturevalue("server")
    place = {"url": server.url, "token": server.token} if server else {"backend": need(request.param)}
    with Sandbox(policy=WHOLE, **place) as box:
        yield box


@pytest.mark.parametrize("check", self_check.__all__)
async def test_their_check(request, shared_box, check, monkeypatch):
    server = shared_box.core.server
    if check in CANNOT_APPLY[server.backend if server else shared_box.backend]:
        request.applymarker(pytest.mark.xfail(strict=True, reason="cannot apply"))
    # They wait 5 s for a killed process to go. Here it must be gone at once.
    monkeypatch.setattr(self_check, "anyio", SimpleNamespace(sleep=lambda seconds: asyncio.sleep(0)))
    await getattr(self_check, check)(SandcellEnvironment(shared_box))


EVALUATION = """
import json, sys
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, python, text_editor
from inspect_ai.util import SandboxEnvironmentSpec

def model(messages, *rest):
    results = [each.error.message if each.error else each.text for each in messages if each.role == "tool"]
    calls = edits + [("bash", {"command": "wc -l < n.txt"}), ("python", {"code": "import pandas; print(sum(map(int, open('n.txt'))))"})]
    if len(results) < len(calls):
        output = ModelOutput.for_tool_call("mockllm/model", *calls[len(results)])
    else:
        output = ModelOutput.from_content("mockllm/model", "|".join(each.strip() for each in results))
    output.usage = ModelUsage()  # or it fetches a tokenizer
    return output

def evaluate(sandbox, setup=None):
    sample = Sample("Sum them.", target="42", files={"n.txt": "40\\n2\\n"}, setup=setup)
    task = Task([sample], solver=[use_tools(bash(), python(), text_editor()), generate()], scorer=includes(), sandbox=sandbox)
    (log,) = eval(task, model=get_model("mockllm/model", custom_outputs=model), display="none", log_format="json")
    assert log.status == "success", log.error.traceback
    assert read_eval_log(log.location).eval.sandbox.type == "sandcell"
    return [log.samples[0].output.completion, log.samples[0].scores["includes"].value]

edits = []
results = [evaluate("sandcell"), evaluate(("sandcell", "policy.toml"))]
from sandbox import Policy
from sandbox.agent.integrations.inspect_ai import SandcellConfig
config = SandcellConfig(url=sys.argv[1], token=sys.argv[2], policy=Policy(allow=["*"]))
edits = [("text_editor", {"command": "insert", "path": "/workspace/n.txt", "insert_line": 1, "new_str": "0"})]
results.append(evaluate(SandboxEnvironmentSpec("sandcell", config), setup="echo 0 >> n.txt"))
assert not [name for name in sys.modules if name.startswith(("langchain", "langgraph"))]
print(json.dumps(results))
"""


def test_an_evaluation_finds_it_by_its_entry_point_and_imports_no_langchain(server, tmp_path):
    need("bubblewrap")  # for the server's /tmp and /workspace
    (tmp_path / "policy.toml").write_text('also = ["python3"]')
    command = [sys.executable, "-c", EVALUATION, server.url, server.token]
    own = {**os.environ, "XDG_DATA_HOME": str(tmp_path / "data")}
    done = subprocess.run(command, cwd=tmp_path, env=own, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (refused, score), with_python, at_server = json.loads(done.stdout.splitlines()[-1])
    assert refused.startswith("2|") and 'Policy(allow=["*"])' in refused and score == "I"
    assert with_python == ["2|42", "C"] and at_server[0].endswith("|4|42")
    logs = [path.read_text() for path in tmp_path.glob("logs/*.json")]
    assert any(server.url in log for log in logs) and not any(server.token in log for log in logs)


def test_a_config_has_every_option_and_comes_back_from_a_log():
    assert SandcellConfig.model_fields.keys() == SandboxOptions.__annotations__.keys()
    plain = {"policy": Policy(also=["git"]), "limits": Limits(timeout=5), "files": ["a"], "network": "a.test"}
    config = SandcellConfig(**plain, token="canary", approve=print, secrets={"KEY": "canary"})
    assert "canary" not in repr(config) + config.model_dump_json() and hash(config)
    assert SandcellEnvironment.config_deserialize(json.loads(config.model_dump_json())) == SandcellConfig(
        **plain
    )
    with pytest.raises(ValueError, match="must be a list"):
        SandcellConfig(policy={"allow": "ls"})


async def test_a_command_runs_once_and_a_lost_sandbox_is_not_passed_off_as_the_samples(any_backend):
    with Sandbox(any_backend, policy=WHOLE) as box:
        environment = SandcellEnvironment(box)
        with pytest.raises(SandboxTimeoutError) as stopped:
            await environment.exec(
                ["sh", "-c", "echo ran | tee -a runs; sleep 20"], timeout=1, timeout_retry=True
            )
        assert (stopped.value.reason, stopped.value.truncated_output) == ("command", "ran\n")
        assert await environment.read_file("runs") == "ran\n"
        with pytest.raises(PermissionError):
            await environment.exec(["./runs"])
        with pytest.raises(SandboxUserUnsupportedError):
            await environment.read_file("runs", user="root")
        with pytest.raises(OutputLimitExceededError, match="10 MiB"):
            await environment.exec(["head", "-c", "11M", "/dev/zero"])
        kill_supervisor(box)
        for work in environment.read_file("runs"), environment.exec(["ls"]):
            with pytest.raises(SandboxUnavailableError):
                await work
