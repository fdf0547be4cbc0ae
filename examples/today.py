"""The model is told today's date and time zone, so it needs no tool for them."""

from sandbox.agent import create_sandbox_agent

agent = create_sandbox_agent()
print(agent.invoke({"messages": "What is today's date?"})["messages"][-1].text)
