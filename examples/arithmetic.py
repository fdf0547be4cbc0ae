"""A calculator with no eval on the host: the model's arithmetic runs in the sandbox."""

from sandbox import Limits
from sandbox.agent import create_sandbox_agent

agent = create_sandbox_agent(limits=Limits(timeout=5))  # Even 9**9**9**9 costs only five seconds.
for question in "300 的 25% 是多少？", "What is 5 cubed?":
    print(question, agent.invoke({"messages": question})["messages"][-1].text)
