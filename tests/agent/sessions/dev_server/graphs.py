"""The graphs that test_dev_server.py has `langgraph dev` serve."""

import gc
import os

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.graph import START, MessagesState, StateGraph

from sandbox import Limits, Policy, Pool, Sandbox
from sandbox.agent import SandboxMiddleware, create_sandbox_agent, load_model

BACKEND = os.environ["TEST_BACKEND"]
POOL = Pool(1, backend=BACKEND)

default = create_sandbox_agent(backend=BACKEND)


def factory(config):
    asked = config["configurable"]
    options = {"pool": POOL} if asked.get("pool") else {"backend": BACKEND}
    if user := asked.get("user"):

        def whoami():
            return user

        options["functions"] = [whoami]
    if asked.get("writes"):
        options["policy"] = Policy(writes=True)
    if seconds := asked.get("seconds"):
        options["limits"] = Limits(timeout=seconds)
    if asked.get("asks"):
        options["middleware"] = [HumanInTheLoopMiddleware({"python": True})]
    return create_sandbox_agent(store=asked.get("folder"), **options)


async def team():
    graph = StateGraph(MessagesState)
    for name in "ab":
        sandboxes = SandboxMiddleware(backend=BACKEND)
        graph.add_node(name, create_agent(load_model(), middleware=[sandboxes]))
    return graph.add_edge(START, "a").add_edge("a", "b").compile()


def count_sandboxes(state):
    alive = sum(type(each) is Sandbox and not each.closed for each in gc.get_objects())
    return {"messages": [str(alive - POOL.warm)]}


census = StateGraph(MessagesState).add_node(count_sandboxes).add_edge(START, "count_sandboxes").compile()
