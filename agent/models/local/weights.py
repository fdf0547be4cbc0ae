"""Fetches a SmolLM model from the Hugging Face hub, and reads its tensors. Needs no PyTorch."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
Floats = NDArray[np.float32]


def download(repository: str, weights: Sequence[str] = ("model.safetensors",)) -> Path:
    paths = [hf_hub_download(repository, name) for name in (*_FILES, *weights)]  # with progress bars
    return Path(paths[0]).parent


def read_tensors(source: Path) -> dict[str, Callable[[], Floats]]:
    """Maps each tensor's name to a function that reads it as float32, since NumPy has no bfloat16."""
    tensors: dict[str, Callable[[], Floats]] = {}
    for path in sorted(source.glob("model*.safetensors")):
        with path.open("rb") as file:
            index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            index.pop("__metadata__", None)
            tensors |= {name: partial(_read, path, file.tell(), entry) for name, entry in index.items()}
    return tensors


def _read(path: Path, start: int, entry: dict[str, Any]) -> Floats:
    if entry["dtype"] != "BF16":
        raise ValueError(f"Expected bfloat16 weights, and found {entry['dtype']}.")
    begin, end = entry["data_offsets"]
    upper_halves = np.fromfile(path, "<u2", count=(end - begin) // 2, offset=start + begin)
    whole: NDArray[np.uint32] = np.left_shift(upper_halves, 16, dtype=np.uint32)
    return whole.view(np.float32).reshape(entry["shape"])
