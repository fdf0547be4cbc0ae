"""A look-up on the host, then a calculation in the sandbox, which has no network."""

import json
import os
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from langchain_core.tools import tool

from sandbox.agent import create_sandbox_agent

API = os.environ.get("WIKIPEDIA_API", "https://en.wikipedia.org/w/api.php")
FIRST_HIT = (
    "action=query&format=json&formatversion=2&generator=search&gsrlimit=1&prop=extracts&exintro&explaintext"
)


@tool
def wikipedia(topic: str) -> str:
    """The opening of the Wikipedia article that best matches a topic."""
    url = f"{API}?{FIRST_HIT}&{urlencode({'gsrsearch': topic})}"
    with urlopen(Request(url, headers={"User-Agent": "sandcell-example"}), timeout=10) as response:
        pages = json.load(response).get("query", {}).get("pages")
    return str(pages[0]["extract"])[:2000] if pages else "No article matches."


agent = create_sandbox_agent(tools=[wikipedia])
question = "Look up the height of the Eiffel Tower in metres. How many feet is that, to the nearest foot?"
print(agent.invoke({"messages": question})["messages"][-1].text)
