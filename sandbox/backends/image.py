"""Building the docker backend's image."""

import io
from collections.abc import Callable
from importlib import resources

from ..errors import SandboxError
from ..text import printable
from . import engine


def build_image(
    tag: str | None = None,
    base_image: str | None = None,
    network: str | None = None,
    progress: Callable[[str], object] = lambda line: None,
) -> str:
    """Builds Dockerfile.sandbox, with no context, and returns the tag. Raises SandboxError."""
    tag = tag or engine.DEFAULT_IMAGE
    dockerfile = resources.files(__package__).joinpath("Dockerfile.sandbox").read_bytes()
    with engine.connect(seconds=60).api as api, engine.explained("build the image"):
        events = api.build(
            fileobj=io.BytesIO(dockerfile),
            tag=tag,
            buildargs={"BASE_IMAGE": base_image} if base_image else {},
            network_mode=network,
            rm=True,
            forcerm=True,
            decode=True,
        )
        for event in events:
            if "error" in event:
                raise SandboxError(
                    f"The image did not build: {printable(event['error'].strip())}. "
                    "With no access to a registry or no bridge network, see --base-image and --network."
                )
            text = event.get("stream") or ("" if event.get("progress") else event.get("status", ""))
            for line in filter(str.strip, text.splitlines()):
                progress(printable(line))
    return tag
