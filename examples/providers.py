"""One question, three providers: python providers.py ollama|deepseek|dashscope

Ollama needs no key. The others read DEEPSEEK_API_KEY or DASHSCOPE_API_KEY from the environment or ./.env.
PROVIDER_URL replaces the provider's address, for another region or a gateway.
"""

import os
import sys

from sandbox.agent import create_sandbox_agent, load_model

url = os.environ.get("PROVIDER_URL")
match sys.argv[1:]:
    case ["ollama"]:
        model = load_model("ollama:qwen3:8b", base_url=url)
    case ["deepseek"]:
        model = load_model("deepseek:deepseek-flash", base_url=url)
    case ["dashscope"]:  # The search runs at the provider; the sandbox stays offline.
        model = load_model("dashscope:qwen-plus", base_url=url, extra_body={"enable_search": True})
    case _:
        sys.exit(__doc__)

agent = create_sandbox_agent(model)
print(agent.invoke({"messages": "珠穆朗玛峰比泰山高多少米？请用代码计算。"})["messages"][-1].text)
