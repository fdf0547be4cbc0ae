"""Your own tool beside the sandbox's. It runs on the host, so it may hold keys and use the network."""

from langchain_core.tools import tool

from sandbox.agent import create_sandbox_agent

SAMPLE_READINGS = {"beijing": -3.5, "shanghai": 8.0}  # Call your weather service instead.


@tool
def temperature(city: str) -> str:
    """The temperature now in a city, given by its English name."""
    if city.lower() not in SAMPLE_READINGS:
        return f"No reading for {city}. There are readings for: {', '.join(SAMPLE_READINGS)}."
    return f"{SAMPLE_READINGS[city.lower()]} °C"


agent = create_sandbox_agent(tools=[temperature])
print(agent.invoke({"messages": "How much warmer is Shanghai than Beijing now?"})["messages"][-1].text)
