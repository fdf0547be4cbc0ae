"""A coverage-guided fuzzer for the reader of a model's text. It only reads calls, and never runs one.

pip install atheris; python tests/fuzz/reply_reader.py -max_total_time=120 -timeout=2
"""

import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["sandbox.agent.protocol"]):
    from sandbox.agent.protocol.replies import prose_so_far, read_reply

TOOLS = {"python": ["code"], "terminal": ["command"], "weather": ["city", "unit"], "now": []}
# Coverage cannot lead into a regular expression, so the markups' own words are handed to the fuzzer.
WORDS = """
    <think> </think> <tool_call> </tool_call> <function=python> <parameter=code> </parameter> </function>
    [TOOL_CALLS] [ARGS] <|channel|> <|message|> <|start|> <|end|> <|call|> <|python_tag|> to=functions.python
    commentary analysis final Action: Input: Observation: Answer: ```python ```json ``` "name": "arguments":
    python(code= weather(city= 1e999 {1,2} b'x' 行动： 最终答案：
"""


def check(data):
    reply = data.decode(errors="replace")
    for cut_off in (False, True):
        reading = read_reply(reply, TOOLS, cut_off=cut_off)
        assert isinstance(reading.text, str) and not (reading.tool and reading.problem)
        assert reading.tool or reading.problem or reading.text.strip(), "an empty answer"
        json.dumps(reading.arguments)  # a call goes back to the provider, and into a checkpoint
    assert not read_reply(f"Final Answer: {reply}".replace("think", "").replace("<channel|>", ""), TOOLS).tool
    assert len(prose_so_far(reply)) <= len(reply)


if __name__ == "__main__":
    lines = (Path(__file__).parents[1] / "cases" / "replies.jsonl").read_text(encoding="utf-8").splitlines()
    corpus = Path(tempfile.mkdtemp(prefix="reply-corpus-"))
    for number, line in enumerate(lines):
        (corpus / str(number)).write_bytes(json.loads(line)["reply"].encode())
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in WORDS.split())
    (words := corpus / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    atheris.Setup([*sys.argv, f"-artifact_prefix={corpus}/", f"-dict={words}", str(corpus)], check)
    atheris.Fuzz()
