"""One question a process, in one conversation. It needs `pip install langgraph-checkpoint-sqlite`.

python lasting_chat.py "Keep the prices 12 and 30 in a list."
python lasting_chat.py "Add them up."
"""

import sys

from langgraph.checkpoint.sqlite import SqliteSaver

from sandbox.agent import create_sandbox_agent

with SqliteSaver.from_conn_string("messages.db") as messages:
    agent = create_sandbox_agent(checkpointer=messages, store="sandboxes")
    state = agent.invoke({"messages": sys.argv[1]}, {"configurable": {"thread_id": "ada"}})
print(state["messages"][-1].text)
