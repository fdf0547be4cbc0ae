"""A model's jobs, from one turn to the next."""

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from scripted import ScriptedModel, call
from support import eventually

from sandbox import Pool
from sandbox.agent import SandboxMiddleware, create_sandbox_agent

THREAD = {"configurable": {"thread_id": "ada"}}


def observations(state):
    return [message.text for message in state["messages"] if message.type == "tool"]


@pytest.mark.parametrize("protocol", ["native", "text"])
def test_a_model_starts_reads_and_stops_a_job_under_the_default_policy(any_box, protocol):
    commands = ["job start sleep 600", "job read 1", "job read 1", "job kill 1"]
    steps = [
        call("terminal", command=each) if protocol == "native" else f"```bash\n{each}\n```"
        for each in commands
    ]
    agent = create_sandbox_agent(ScriptedModel([*steps, "Done."]), sandbox=any_box, protocol=protocol)
    *running, killed = observations(agent.invoke({"messages": "Go."}))
    assert ["is running" in each for each in running] == [True] * 3 and "was killed" in killed


def test_a_job_keeps_its_conversation_awake_and_its_end_is_told_after_the_sleep(any_backend):
    script = [call("terminal", command="job start cat; false"), "Started.", call("python", code="1"), "Done."]
    with Pool(1, most=1, backend=any_backend) as pool:  # full, so that nothing else would spare it
        sandboxes = SandboxMiddleware(pool=pool, idle_timeout=0.05)
        agent = create_agent(ScriptedModel(script), middleware=[sandboxes], checkpointer=InMemorySaver())
        agent.invoke({"messages": "Start."}, THREAD)
        box = sandboxes.sandbox_for("ada")
        (job,) = box.jobs()
        assert not eventually(lambda: box.closed, seconds=0.4)
        job.close_input()
        assert eventually(lambda: box.closed)
        assert "ended with exit status 1" in observations(agent.invoke({"messages": "And?"}, THREAD))[-1]
        sandboxes.close()
