"""The real SmolLM2: the 135M one proves the plumbing, and the 1.7B one answers questions."""

import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import eventually, missing
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from sandbox import Policy
from sandbox.agent import ModelError, create_sandbox_agent, load_model
from sandbox.agent.events import PromptRead, run_turn
from sandbox.agent.models.local import converted, decoder, load_local
from sandbox.agent.models.local.chat import ChatLocal, is_looping
from sandbox.agent.models.local.decoder import Decoder

TINY = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAKE_GGUF = Path(__file__).parents[3] / "benchmarks" / "harness" / "make_gguf.py"


def test_with_no_model_and_no_extra_the_install_command_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ModelError, match=r"pip install '\.\[local\]'"):
        load_model()


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([*range(50), *[7] * 80], True),
        ([*range(50), *[7] * 79], False),
        ([*range(50), *[1, 2, 3] * 27], True),
        ([*range(30)] * 4, True),
        ([*range(100)] * 3, False),
        ([each for number in range(200) for each in (1000, 1001, number)], False),
    ],
)
def test_a_reply_loops_when_it_ends_in_many_repeats(tokens, expected):
    assert is_looping(tokens) is expected


def test_a_request_may_set_its_own_max_tokens():
    words = Tokenizer(WordLevel({"<|im_start|>": 0, "<|im_end|>": 1, "a": 2}, unk_token="a"))
    endless = SimpleNamespace(context=99, read=lambda *_: [0], write=lambda *_: itertools.repeat(2))
    model = ChatLocal(model_name="endless", decoder=endless, tokenizer=words, max_tokens=5)
    replies = model.invoke("Go."), model.invoke("Go.", max_tokens=2)
    assert [reply.usage_metadata["output_tokens"] for reply in replies] == [5, 2]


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


@pytest.fixture
def passes(tiny, monkeypatch):
    """The number of tokens in each pass through the model."""
    counts = []
    real = Decoder._pass

    def counted(self, tokens, wanted):
        counts.append(len(tokens))
        return real(self, tokens, wanted)

    monkeypatch.setattr(Decoder, "_pass", counted)
    return counts


@pytest.mark.model
def test_guessing_ahead_saves_passes_and_changes_no_token(tiny, passes, monkeypatch):
    question = (
        "Repeat this exactly: the quick brown fox jumps over the lazy dog, and runs into the deep wood."
    )
    model = tiny.model_copy(update={"max_tokens": 24})
    model.invoke(question)
    passes.clear()
    guessed, quick = model.invoke(question).text, len(passes)
    passes.clear()
    monkeypatch.setattr(decoder, "_guess", lambda text: [])
    assert model.invoke(question).text == guessed
    assert quick < len(passes)


@pytest.mark.model
def test_a_reply_that_loops_is_cut_off(tiny):
    reply = tiny.invoke(
        [
            ("user", "Go on."),
            ("ai", "one two " * 80),
            ("user", "Go on."),
            ("ai", "one two " * 81),
            ("user", "Go on."),
        ]
    )
    assert reply.response_metadata["finish_reason"] == "length"
    assert reply.usage_metadata["output_tokens"] < 100


@pytest.mark.model
def test_a_temperature_varies_the_replies(tiny):
    model = tiny.model_copy(update={"max_tokens": 8})
    assert len({model.invoke("Tell a story.").text for _ in range(2)}) == 1
    assert len({model.invoke("Tell a story.", temperature=1.5).text for _ in range(4)}) > 1


@pytest.mark.model
def test_nothing_is_read_twice_in_one_process_or_the_next_unless_its_file_is_damaged(tiny, passes, tmp_path):
    for name in ("config.json", "model.onnx", "weights.bin"):
        shutil.copyfile(converted(TINY, print) / name, tmp_path / name)
    opening = [("system", " ".join(f"Rule {number} is to be kind." for number in range(70)))]

    def ask(model, *messages):
        passes.clear()
        return model.invoke([*opening, *messages]).text, sum(passes)

    def started():
        return tiny.model_copy(update={"decoder": Decoder(tmp_path), "max_tokens": 6})

    first = started()
    answer, read = ask(first, ("user", "Name a fruit."))
    assert read > 512
    assert ask(first, ("user", "Name a fruit."), ("ai", answer), ("user", "And a tree?"))[1] < 60
    again, read = ask(started(), ("user", "Name a fruit."))
    assert again == answer and read < 60
    saved = tmp_path / "opening.npy"
    assert saved.stat().st_mode & 0o077 == 0
    os.truncate(saved, saved.stat().st_size // 2)
    again, read = ask(started(), ("user", "Name a fruit."))
    assert again == answer and read > 512


@pytest.mark.model
def test_a_stream_that_nobody_finishes_holds_up_no_other(tiny):
    model = tiny.model_copy(update={"max_tokens": 5})
    expected = model.invoke("Name a fruit.").text
    unfinished = model.stream("Name a fruit.")
    first = next(unfinished)
    assert model.invoke("Name a tree.").text
    assert first.text + "".join(chunk.text for chunk in unfinished) == expected


@pytest.mark.model
def test_a_turn_tells_how_far_the_model_has_read(tiny, any_box):
    agent = create_sandbox_agent(tiny, sandbox=any_box, context_tokens=4000)
    with closing(run_turn(agent, "Say this. " * 100)) as events:
        first, second = next(events), next(events)
    assert first == PromptRead(0, first.total) and second == PromptRead(128, first.total)


@pytest.mark.model
def test_leaving_while_the_model_computes_is_no_crash_and_nothing_is_reported_to_its_makers(tiny, tmp_path):
    code = f"""from sandbox.agent.models.local import load_local
stream = load_local(print, {TINY!r}).stream("Tell a story. " * 400)
next(stream)"""
    (home := tmp_path / "empty").mkdir()
    environment = os.environ | {"HOME": str(home), "HF_ASSETS_CACHE": str(converted(TINY, print).parents[1])}
    del environment["ORT_DISABLE_TELEMETRY"]
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    assert not list(home.iterdir())  # its telemetry would keep an id for the machine there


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
