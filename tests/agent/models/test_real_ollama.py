"""A real Ollama with native tool calls. Opt-in: see "What is tested" in docs/models.md."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from sandbox.agent import ModelError, create_sandbox_agent, load_model
from sandbox.agent.events import Answer, Step, Text, run_turn

# Read at import, because each test starts with none of these variables.
NAME, HOST = os.environ.get("SANDCELL_TEST_OLLAMA"), os.environ.get("OLLAMA_HOST", "")
OPTIONS = {"temperature": 0, "max_tokens": 150}
pytestmark = [
    pytest.mark.skipif(not NAME, reason="SANDCELL_TEST_OLLAMA names no model"),
    pytest.mark.timeout(1800),
]


@pytest.fixture(autouse=True)
def settings(monkeypatch, no_settings):
    monkeypatch.setenv("OLLAMA_HOST", HOST)
    monkeypatch.setenv("SANDCELL_MODEL_TIMEOUT", "1200")  # a CPU is silent while it reads the prompt


def agent_with(backend, **options):
    model = load_model(f"ollama:{NAME}", extra_body=OPTIONS | options)
    return create_sandbox_agent(
        model, protocol="native", max_steps=3, backend=backend, checkpointer=InMemorySaver()
    )


def test_ask_answers_from_a_file(any_backend):
    Path("sales.csv").write_text("product;amount\npen;1207\nink;3581\npad;964\nnib;77\n")
    question = "In one call, import pandas, load sales.csv and print the total amount."
    command = [sys.executable, "-m", "sandbox.agent.cli", "ask", question, "-f", "sales.csv", "--json"]
    command += ["--extra-body", json.dumps(OPTIONS), "--max-steps", "4"]
    done = subprocess.run(
        [*command, "--model", f"ollama:{NAME}", "--backend", any_backend], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    outcome = json.loads(done.stdout)
    print(outcome)
    assert "5829" in outcome["steps"][-1]["observation"] and "5829" in outcome["answer"].replace(",", "")


def test_a_chat_streams_makes_native_calls_and_keeps_its_variables(any_backend):
    agent = agent_with(any_backend)
    turns = [
        ("Set x = sum(n**3 for n in range(90)) and print it.", "16040025"),
        ("Print x % 9973.", "3441"),
    ]
    for question, number in turns:
        events = list(run_turn(agent, question, thread_id="chat"))
        print(events)
        assert number in [event for event in events if isinstance(event, Step)][-1].observation
        assert isinstance(events[-1], Answer) and number in events[-1].text.replace(",", "")
        assert sum(isinstance(event, Text) for event in events) > 1
    messages = agent.get_state({"configurable": {"thread_id": "chat"}}).values["messages"]
    # The package gives a call that Ollama parsed a UUID. One that Sandcell read from the text has a short id.
    calls = [call for message in messages for call in getattr(message, "tool_calls", [])]
    assert {len(call["id"]) for call in calls if call["args"]} == {36}  # a correction has no arguments


def test_a_call_that_is_cut_off_runs_nothing_and_is_no_answer(any_backend):
    agent = agent_with(any_backend, max_tokens=12)
    question = "In Python, set x = 4817 * 3329 and print it."
    messages = agent.invoke({"messages": [("user", question)]}, {"configurable": {"thread_id": 1}})[
        "messages"
    ]
    print(messages)
    assert messages[1].response_metadata["done_reason"] == "length"
    assert not any(getattr(message, "artifact", None) for message in messages)
    assert messages[-1].response_metadata["incomplete"]


def test_a_model_that_was_not_pulled_is_named_with_the_remedy(any_backend):
    agent = create_sandbox_agent("ollama:never-pulled", backend=any_backend)
    with pytest.raises(ModelError, match="ollama pull never-pulled"):
        agent.invoke({"messages": [("user", "hi")]})
