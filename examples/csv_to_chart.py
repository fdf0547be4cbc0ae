"""A CSV goes in and a chart comes out. Needs the Docker image, or: pip install '.[data]'"""

from pathlib import Path

from sandbox import Sandbox
from sandbox.agent import create_sandbox_agent

with Sandbox(files=[Path(__file__).with_name("sales.csv")]) as box:
    agent = create_sandbox_agent(sandbox=box)
    print(agent.invoke({"messages": "Draw a bar chart of total revenue by region."})["messages"][-1].text)
    charts = [path for path in box.list_files() if path.endswith(".png")]
    for path in box.save_files(charts, "sandcell-output"):
        print("saved", path)
