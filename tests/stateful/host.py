"""A program that keeps one session, as a user's would: each line in is a step, and each line out its answer."""

import json
import sys

from sandbox import Sandbox, SandboxError, Store

KIND, BACKEND, FOLDER, STORE_MB = sys.argv[1:]


def named():
    box = None

    def run(code):
        nonlocal box
        box = box or Sandbox(BACKEND, name="it", store=Store(FOLDER, float(STORE_MB)))
        if code:
            return box.python(code).observation
        box.close()
        box = None

    return run


def agent():
    import sqlite3

    from langgraph.checkpoint.sqlite import SqliteSaver
    from scripted import ScriptedModel, call

    from sandbox.agent import create_sandbox_agent

    def reply(messages):
        return (
            "done" if messages[-1].type == "tool" else call("python", code=messages[-1].text.split("\n")[-1])
        )

    graph = create_sandbox_agent(
        ScriptedModel([reply] * 999),
        backend=BACKEND,
        store=Store(FOLDER, float(STORE_MB)),
        idle_timeout=0.3,
        checkpointer=SqliteSaver(sqlite3.connect("messages.db", check_same_thread=False)),
    )
    return lambda code: (
        graph.invoke({"messages": code}, {"configurable": {"thread_id": "it"}})["messages"][-2].text
    )


run = {"named": named, "agent": agent}[KIND]()
for line in sys.stdin:
    try:
        answer = run(line.strip())
    except SandboxError as error:
        answer = f"error: {error}"
    print(json.dumps(answer), flush=True)
