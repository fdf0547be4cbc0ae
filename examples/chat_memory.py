"""A checkpointer remembers the messages, and each thread_id keeps a sandbox with its variables."""

from langgraph.checkpoint.memory import InMemorySaver

from sandbox.agent import create_sandbox_agent

agent = create_sandbox_agent(checkpointer=InMemorySaver())
for question in "Keep the prices 12, 30 and 18 in a variable.", "What is their mean?":
    state = agent.invoke({"messages": question}, {"configurable": {"thread_id": "first"}})
    print(f"> {question}\n{state['messages'][-1].text}")
