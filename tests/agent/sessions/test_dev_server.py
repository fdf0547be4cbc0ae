"""The agent under the real `langgraph dev`, which raises at a blocking call in its event loop."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from scripted import ScriptedServer, call
from serving import port_to_keep
from support import eventually

from sandbox.agent.sessions.session import STATE_GONE

OFFLINE = {
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_API_KEY": "",
    "LANGCHAIN_API_KEY": "",
}


def run_the_question(messages):
    if messages[-1]["role"] == "tool":
        return "done"
    code = [message for message in messages if message["role"] == "user"][-1]["content"].split("\n\n")[-1]
    return call("terminal", command=code[1:]) if code.startswith("!") else call("python", code=code)


class DevServer:
    def __init__(self, http):
        self.http = http

    def thread(self):
        return "/threads/" + self.http.post("/threads", json={}).json()["thread_id"]

    def run(self, thread, graph, asked=None, **body):
        body |= {"assistant_id": graph, "config": {"configurable": asked or {}}}
        state = self.http.post(f"{thread}/runs/wait", json=body).json()
        assert "messages" in state, state
        return state

    def say(self, thread, graph, code, **asked):
        return self.run(thread, graph, asked, input={"messages": [code]})["messages"][-2]["content"]

    def sandboxes(self):
        return int(self.run("", "census", input={"messages": []})["messages"][-1]["content"])


@pytest.fixture
def dev(any_backend, tmp_path):
    folder, port = tmp_path, port_to_keep()
    shutil.copy(Path(__file__).with_name("dev_server") / "graphs.py", folder)
    graphs = {name: f"graphs:{name}" for name in ("default", "factory", "team", "census")}
    (folder / "langgraph.json").write_text(json.dumps({"dependencies": ["."], "graphs": graphs}))
    command = [sys.executable, "-m", "langgraph_cli", "dev", "--no-browser", "--no-reload"]
    command += ["--port", str(port), "--n-jobs-per-worker", "10"]

    def answers():
        assert process.poll() is None, (folder / "log").read_text()
        try:
            return http.get("/ok").is_success
        except httpx.TransportError:
            return False

    with (
        ScriptedServer([run_the_question] * 999) as model,
        open(folder / "log", "w") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=90, trust_env=False) as http,
    ):
        env = os.environ | OFFLINE | model.env | {"TEST_BACKEND": any_backend, "TMPDIR": str(folder)}
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
        try:
            assert eventually(answers, 120)
            yield DevServer(http)
        finally:
            process.terminate()
            process.wait(60)
    assert "Blocking call" not in (folder / "log").read_text()


def streams_and_keeps_its_state(dev):
    thread = dev.thread()
    body = {"assistant_id": "default", "input": {"messages": ["x = 6; print('live')"]}}
    events = dev.http.post(f"{thread}/runs/stream", json=body | {"stream_mode": ["custom", "messages-tuple"]})
    assert '"sandbox_output"' in events.text and "event: error" not in events.text
    assert dev.say(thread, "default", "x * 7") == "42"


def keeps_the_live_sandbox_through_an_interrupt(dev, **asked):
    thread = dev.thread()
    dev.say(thread, "factory", "numbers = (n for n in [1, 2])", **asked)  # no save can hold it
    asked |= {"asks": True}
    assert dev.run(thread, "factory", asked, input={"messages": ["next(numbers)"]})["__interrupt__"]
    resumed = dev.run(thread, "factory", asked, command={"resume": {"decisions": [{"type": "approve"}]}})
    assert resumed["messages"][-2]["content"] == "1"


def calls_the_functions_of_each_run(dev, **asked):
    thread = dev.thread()
    dev.say(thread, "factory", "seen = [whoami()]", user="ann", **asked)
    assert dev.say(thread, "factory", "[*seen, whoami()]", user="bob", **asked) == "['ann', 'bob']"
    assert "NameError" in dev.say(thread, "factory", "whoami()", **asked)


def never_has_an_earlier_agents_rights_or_files(dev):
    thread = dev.thread()
    assert dev.say(thread, "factory", "!echo 1 > f; cat f", writes=True).startswith("1")
    refused = dev.say(thread, "factory", "!echo 2 > g")
    assert refused.startswith(STATE_GONE) and "Refused" in refused
    assert dev.say(thread, "factory", "import os; os.listdir()") == "[]"
    assert "limit of 0.2 s" in dev.say(thread, "factory", "import time; time.sleep(5)", seconds=0.2)


def keeps_two_agents_of_one_call_apart(dev):
    thread = dev.thread()
    for _ in range(2):
        state = dev.run(thread, "team", input={"messages": ["x = globals().get('x', 0) + 1; x"]})
    assert [message["content"] for message in state["messages"] if message["type"] == "tool"] == list("1122")


def runs_with_no_thread(dev):
    assert [dev.say("", graph, "1 + 1") for graph in ("default", "factory")] == ["2", "2"]


def test_each_conversation_keeps_its_state_in_one_sandbox(dev):
    conversations = [  # side by side, as the server takes a second to begin each run
        (streams_and_keeps_its_state, {}, 1),
        (keeps_the_live_sandbox_through_an_interrupt, {}, 1),
        (keeps_the_live_sandbox_through_an_interrupt, {"folder": "store"}, 1),
        (keeps_the_live_sandbox_through_an_interrupt, {"pool": True}, 1),
        (calls_the_functions_of_each_run, {}, 1),
        (calls_the_functions_of_each_run, {"folder": "store"}, 1),
        (never_has_an_earlier_agents_rights_or_files, {}, 1),
        (keeps_two_agents_of_one_call_apart, {}, 2),
        (runs_with_no_thread, {}, 0),
    ]
    with ThreadPoolExecutor(len(conversations)) as threads:
        for running in [threads.submit(talk, dev, **asked) for talk, asked, _ in conversations]:
            running.result()
    assert dev.sandboxes() == sum(sandboxes for _, _, sandboxes in conversations)
