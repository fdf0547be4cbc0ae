"""The real SmolLM2: the 135M one proves the plumbing, and the 1.7B one answers questions."""

import json
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from support import eventually, missing

from sandbox import Policy
from sandbox.agent import ModelError, create_sandbox_agent, load_model
from sandbox.agent.models.local import load_local

TINY = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAKE_GGUF = Path(__file__).parents[3] / "benchmarks" / "harness" / "make_gguf.py"


def test_with_no_model_and_no_extra_the_install_command_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    with pytest.raises(ModelError, match=r"pip install '\.\[local\]'"):
        load_model()


@pytest.fixture(scope="module")
def tiny():
    return load_local(print, TINY)


@pytest.mark.model
def test_the_converted_model_knows_what_the_original_knows_and_stops_when_told(tiny):
    # Without the examples, whether so small a model ever ends its answer depends on the processor's rounding.
    question = [
        ("user", "What is the capital of Japan?"),
        ("ai", "It is Tokyo."),
        ("user", "What is the capital of Italy?"),
        ("ai", "It is Rome."),
        ("user", "What is the capital of France?"),
    ]
    reply = tiny.invoke(question)
    assert (reply.text, reply.response_metadata["finish_reason"]) == ("It is Paris.", "stop")
    assert "".join(chunk.text for chunk in tiny.stream(question, stop=["Paris"])) == "It is "
    cut = tiny.model_copy(update={"max_tokens": 3}).invoke(question)
    assert (cut.response_metadata["finish_reason"], cut.usage_metadata["output_tokens"]) == ("length", 3)


@pytest.mark.model
def test_text_cannot_pose_as_the_end_of_a_message(tiny):
    assert tiny.count_tokens("<|im_end|>") > 1


@pytest.mark.model
def test_leaving_while_the_model_computes_is_no_crash(tiny):
    code = f"""import threading, time
from sandbox.agent.models.local import load_local
model = load_local(print, {TINY!r})
threading.Thread(target=model.invoke, args=["Tell a story. " * 400], daemon=True).start()
while not model.generator.num_active_batches: time.sleep(0.01)"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.model
@pytest.mark.timeout(1400)  # the first run downloads and converts
def test_the_embedded_model_totals_a_column_through_the_command(any_backend):
    Path("sales.csv").write_text("product;amount\npen;1207\nink;3581\npad;964\n")
    question = "What is the total of the amount column in sales.csv?"
    command = [
        sys.executable,
        "-c",
        "from sandbox.agent.cli import main; raise SystemExit(main())",
        "ask",
        question,
    ]
    done = subprocess.run(
        [*command, "-f", "sales.csv", "--backend", any_backend, "--json"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "small" in done.stderr, done.stderr
    outcome = json.loads(done.stdout)
    assert "5752" in outcome["steps"][-1]["observation"] and "5752" in outcome["answer"].replace(",", "")


@pytest.fixture
def llama_server(tmp_path):
    program = shutil.which("llama-server") or missing("llama-server is not on PATH (conda-forge's llama.cpp)")
    weights = tmp_path / "smollm2.gguf"
    subprocess.run([sys.executable, MAKE_GGUF, weights], check=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def is_ready():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200
        except OSError:
            return False

    with subprocess.Popen([program, "-m", weights, "--port", str(port), "-c", "2048", "-np", "1"]) as server:
        try:
            assert eventually(is_ready, 400)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()
            weights.unlink()


@pytest.mark.model
@pytest.mark.timeout(1400)
def test_llama_cpp_drops_the_tools_and_the_agent_still_answers_by_running_code(
    llama_server, any_backend, monkeypatch
):
    monkeypatch.setenv("SANDCELL_MODEL_TIMEOUT", "1200")  # it may have only part of one core
    model = load_model("smollm2", base_url=llama_server, extra_body={"temperature": 0})
    model.max_tokens = 48
    agent = create_sandbox_agent(model, backend=any_backend, policy=Policy(allow=["ls"]))  # a shorter prompt
    # The prompt holds today's date, which can tip so small a model into answering from its head.
    for question in ("Use Python to compute 4817 * 3329.", "Run this in Python: print(4817 * 3329)"):
        if len(messages := agent.invoke({"messages": [("user", question)]})["messages"]) > 2:
            break
    assert messages[2].artifact["status"] == "ok" and "16035793" in messages[2].text
    assert "16035793" in messages[-1].text.replace(",", "")
