"""Shows the agent a copy of a folder, with a terminal of four programs: python inspect_folder.py [FOLDER]"""

import sys
from pathlib import Path

from sandbox import Policy
from sandbox.agent import create_sandbox_agent

folder = Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parent).resolve()

agent = create_sandbox_agent(files=[folder], policy=Policy(allow=["ls", "pwd", "cat", "wc"]))
print(agent.invoke({"messages": f"请查看 {folder.name} 目录的内容"})["messages"][-1].text)
