"""The embedded model: SmolLM2 on ONNX Runtime, in this process, with no key and no server."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from sandbox.extras import require

from ..errors import ModelError
from .chat import ChatLocal

REPOSITORY = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def load_local(notify: Callable[[str], object], repository: str = REPOSITORY) -> ChatLocal:
    name = repository.rpartition("/")[2]
    try:
        tokenizers = require("tokenizers", extra="local")
        decoders = require(f"{__name__}.decoder", extra="local")
        notify(
            f"Using {name}, a small model that often errs. For a better one, use --model ollama:qwen3 "
            "or set OPENAI_API_KEY and OPENAI_MODEL_NAME."
        )
        folder = converted(repository, notify)
        decoder = decoders.Decoder(folder)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except ImportError as error:
        raise ModelError(
            f"No model is set (--model, OPENAI_API_KEY), and the embedded one cannot run: {error}"
        ) from None
    except Exception as error:  # the hub's client, the disk and the runtime each have their own kinds
        cause = " ".join(str(error).split())[:200]
        raise ModelError(
            f"Cannot load {repository}. It needs 6 GB of disk and, once, huggingface.co or a mirror in "
            f"HF_ENDPOINT. {type(error).__name__}: {cause}"
        ) from error
    tokenizer.encode_special_tokens = True  # so that a file which holds "<|im_end|>" cannot end a message
    return ChatLocal(
        model_name=name,
        decoder=decoder,
        tokenizer=tokenizer,
        profile={"tool_calling": False, "max_input_tokens": decoder.context},
    )


def converted(repository: str, notify: Callable[[str], object]) -> Path:
    """Returns the folder of the converted model in the Hugging Face cache, and makes it at first use."""
    assets = Path(require("huggingface_hub.constants", extra="local").HF_ASSETS_CACHE)
    target = assets / "sandcell" / f"{repository.replace('/', '--')}-onnx-1"
    if not target.exists():
        conversion = require(f"{__name__}.conversion", extra="local")
        notify(f"First use: fetching {repository} and converting it, into {target.parent}.")
        target.parent.mkdir(parents=True, exist_ok=True)
        # Renamed when whole, so an interrupted run leaves no half of a model.
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            (draft := Path(scratch, "model")).mkdir()
            conversion.convert(repository, draft)
            if not target.exists():  # another process may have been quicker
                draft.rename(target)
    return target
