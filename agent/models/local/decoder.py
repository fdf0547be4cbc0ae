"""Runs the converted model on ONNX Runtime, and keeps what it has read so that it reads no token twice."""

import contextlib
import json
import mmap
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tokenize import TokenError

import numpy as np

from .cache import draft_of
from .weights import Floats

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or it reports to Microsoft; read once, as it is imported
import onnxruntime

_TOKENS_A_PASS = 128
_MAX_THREADS = 8
_MIN_SAVED = 512  # tokens; fewer are quickly read again
_SHORT_GUESS = 3  # tokens; with the one that is known, the kernels get rows in fours
_LONG_GUESS = 7
_MIN_SHARE = 0.05  # of the likeliest token's chance, below which a token is never drawn


class Decoder:
    """One model with the state of one text. It is for one thread at a time."""

    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        self.context: int = config["max_position_embeddings"]
        self._saved = folder / "opening.npy"
        self._tokens: list[int] = []  # those whose keys and values are in the cache

        options = onnxruntime.SessionOptions()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        options.intra_op_num_threads = min(cores, _MAX_THREADS)
        # Its threads must not spin on after a pass, as the sandbox needs the cores next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])

        names = [output.name for output in self._session.get_outputs()[1:]]
        head = config["hidden_size"] // config["num_attention_heads"]
        shape = (len(names), 1, config["num_key_value_heads"], self.context, head)
        # NumPy's own memory comes in huge pages, so a short text would take as much as the longest.
        memory = mmap.mmap(-1, 4 * int(np.prod(shape)), access=mmap.ACCESS_COPY)
        self._cache = np.frombuffer(memory, np.float32).reshape(shape)
        self._binding = self._session.io_binding()
        self._binding.bind_output("logits")
        for name, part in zip(names, self._cache, strict=True):
            shared = onnxruntime.OrtValue.ortvalue_from_numpy(part)  # so that the model appends in place
            self._binding.bind_ortvalue_input(f"past_{name}", shared)
            self._binding.bind_ortvalue_output(name, shared)

    def read(self, prompt: list[int], opening: int) -> Iterator[int]:
        """Reads all of the prompt but its last token. Yields how many tokens are left, around each pass.

        The first `opening` tokens begin every conversation, so their state is kept for the next process.
        """
        prompt = prompt[:-1]
        del self._tokens[_shared_length(self._tokens, prompt) :]
        if opening - len(self._tokens) >= _MIN_SAVED and not self._load(prompt[:opening]):
            for left in self._read(prompt[:opening]):
                yield left + len(prompt) - opening
            self._save()
        yield from self._read(prompt)
        yield 0

    def write(self, prompt: list[int], temperature: float) -> Iterator[int]:
        """Yields the tokens that follow a prompt that has been read, until the context is full.

        A pass over several tokens costs little more than a pass over one, and code mostly copies its
        prompt. So each pass also checks a guess at the next tokens. A wrong guess changes nothing.
        """
        text = list(prompt)
        random = np.random.default_rng()
        while len(text) < self.context:
            del self._tokens[len(text) - 1 :]
            guess = _guess(text)[: self.context - len(text) - 1]
            logits = self._pass([text[-1], *guess], wanted=len(guess) + 1)
            for scores, guessed in zip(logits, [*guess, None], strict=True):
                text.append(_choose(scores, temperature, random))
                yield text[-1]
                if text[-1] != guessed:
                    break

    def _read(self, text: list[int]) -> Iterator[int]:
        while unread := text[len(self._tokens) :]:
            yield len(unread)
            self._pass(unread[:_TOKENS_A_PASS], wanted=1)

    def _pass(self, tokens: list[int], wanted: int) -> Floats:
        """Adds tokens to the cache, and returns the logits that follow each of the last `wanted`."""
        total = len(self._tokens) + len(tokens)
        inputs = {
            "tokens": np.array([tokens], np.int64),
            "wanted": np.arange(-wanted, 0, dtype=np.int64),
            "last": np.array([total - 1], np.int32),
            "total": np.array(total, np.int32),
        }
        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)
        self._binding.bind_output("logits")  # anew, as its shape changes
        self._session.run_with_iobinding(self._binding)
        self._tokens += tokens
        logits: Floats = self._binding.get_outputs()[0].numpy()[0]
        return logits

    def _save(self) -> None:
        """Replaces the saved opening. It only saves time, so a full disk is no error."""
        with contextlib.suppress(OSError), draft_of(self._saved, wait=False) as path:
            with open(path, "wb", opener=partial(os.open, mode=0o600)) as draft:
                np.save(draft, self._tokens)
                for part in self._cache:
                    np.save(draft, np.ascontiguousarray(part[:, :, : len(self._tokens)]))
                draft.flush()
                os.fsync(draft.fileno())
            os.replace(path, self._saved)

    def _load(self, opening: list[int]) -> bool:
        """Takes the opening's state from its file. Returns False if that holds another, or is damaged."""
        damage = OSError, ValueError, EOFError, SyntaxError, TokenError  # NumPy parses a header as Python
        with contextlib.suppress(*damage), self._saved.open("rb") as saved:
            if np.load(saved).tolist() == opening:
                self._tokens = []
                for part in self._cache:
                    part[:, :, : len(opening)] = np.load(saved)
                self._tokens = list(opening)
                return True
        return False


def _shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (left, right) in pairs if left != right), min(len(one), len(other)))


def _guess(text: list[int]) -> list[int]:
    """Returns what followed when the text's last tokens came before. A longer match makes a longer guess."""
    tokens = np.array(text)
    for matched, length in ((6, _LONG_GUESS), (2, _SHORT_GUESS)):
        if len(text) > matched:
            earlier = np.lib.stride_tricks.sliding_window_view(tokens[:-1], matched)
            if (starts := np.flatnonzero((earlier == tokens[-matched:]).all(axis=1))).size:
                return text[starts[-1] + matched :][:length]
    return []


def _choose(scores: Floats, temperature: float, random: np.random.Generator) -> int:
    """Picks the likeliest token, or with a temperature draws from the likely ones."""
    if not temperature:
        return int(scores.argmax())
    shares = np.exp((scores.astype(np.float64) - scores.max()) / temperature)
    shares[shares < _MIN_SHARE] = 0
    return int(random.choice(len(shares), p=shares / shares.sum()))
