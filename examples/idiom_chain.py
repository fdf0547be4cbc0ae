"""成语接龙, the idiom chain game: the model proposes, and a tool is the referee."""

from langchain_core.tools import tool

from sandbox.agent import create_sandbox_agent

# For a real game, load a dictionary here.
IDIOMS = ["一心一意", "意气风发", "意味深长", "发扬光大", "长驱直入", "大公无私", "入木三分", "分秒必争"]
chain = ["一心一意"]


@tool
def play(idiom: str) -> str:
    """接一个成语。裁判检查它是否在词典里、是否没用过、是否接得上。"""
    moves = [each for each in IDIOMS if each[0] == chain[-1][-1] and each not in chain]
    if idiom not in moves:
        return f"{idiom} 接不上 {chain[-1]}。可选：{'、'.join(moves) or '无，游戏结束'}"
    chain.append(idiom)
    return f"正确。下一个成语要以“{idiom[-1]}”开头。"


agent = create_sandbox_agent(tools=[play])
agent.invoke({"messages": f"我们玩成语接龙。从“{chain[0]}”开始，用 play 接两个成语。"})
print(" → ".join(chain))  # The referee's record, not the model's word for it.
