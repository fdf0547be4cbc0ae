"""The shortest agent. Its model comes from the environment or ./.env, and is otherwise the embedded one."""

from sandbox.agent import create_sandbox_agent

customers = [
    ["Harrison", "Chase"],
    ["Lang", "Chain"],
    ["Dolly", "Too"],
    ["Elle", "Elem"],
    ["Geoff", "Hinton"],
]
question = f"Sort these [first name, last name] pairs by last name, then first name: {customers}"

agent = create_sandbox_agent()
print(agent.invoke({"messages": question})["messages"][-1].text)
