"""The embedded model: SmolLM2 on ONNX Runtime, in this process, with no key and no server."""

from collections.abc import Callable

from sandbox.extras import require

from ..errors import ModelError
from .cache import converted
from .chat import ChatLocal

REPOSITORY = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def load_local(notify: Callable[[str], object], repository: str = REPOSITORY) -> ChatLocal:
    name = repository.rpartition("/")[2]
    remedy = "It needs 6 GB of disk and, once, the Hugging Face Hub or a mirror in HF_ENDPOINT."
    try:
        tokenizers = require("tokenizers", extra="local")
        decoders = require(f"{__name__}.decoder", extra="local")
        notify(
            f"Using {name}, a small model that often errs. For a better one, use --model ollama:qwen3 "
            "or set OPENAI_API_KEY and OPENAI_MODEL_NAME."
        )
        folder = converted(repository, notify)
        remedy = f"If its files are damaged, delete {folder}, and they are made again."
        decoder = decoders.Decoder(folder)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except ImportError as error:
        raise ModelError(
            f"No model is set (--model, OPENAI_API_KEY), and the embedded one cannot run: {error}"
        ) from None
    except Exception as error:  # the hub's client, the disk and the runtime each have their own kinds
        cause = " ".join(str(error).split())[:200]
        raise ModelError(f"Cannot load {repository}. {remedy} {type(error).__name__}: {cause}") from error
    tokenizer.encode_special_tokens = True  # so that a file which holds "<|im_end|>" cannot end a message
    return ChatLocal(
        model_name=name,
        decoder=decoder,
        tokenizer=tokenizer,
        profile={"tool_calling": False, "max_input_tokens": decoder.context},
    )
