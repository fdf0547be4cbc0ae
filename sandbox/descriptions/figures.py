"""Pictures at a size that any model takes. Only the sandbox decodes one; the host reads just its header."""

import base64
import contextlib
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ..box import Sandbox
from .names import quoted

MAX_CHARS = 900_000  # of base64 in one result, which some clients cut off at 1 MB
_MAX_SIDE = 2000  # Anthropic's limit once a request has over 20 pictures, and the lowest that is documented
_REFUSED_SIDE = 8000  # its limit for any request
_BYTES_A_PIXEL = 16  # while one is scaled, with room for the session beside it
_KINDS = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg"}
# GIF, WebP, BMP and TIFF, which are only ever shown as a copy.
_is_of_another_kind = re.compile(rb"GIF8[79]a|RIFF.{4}WEBP|BM.{4}\0{4}|II[*+]\0|MM\0[*+]", re.DOTALL).match
_FORMATS = ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF"]  # as Pillow names them
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class Picture(NamedTuple):
    kind: str
    base64: str


def picture_of(data: bytes) -> Picture | None:
    kind = next((kind for magic, kind in _KINDS.items() if data.startswith(magic)), None)
    return Picture(kind, base64.b64encode(data).decode()) if kind else None


def stored(figure: str) -> Picture | None:
    """A figure of a conversation's, unless it is too large to send. Earlier releases kept them unscaled."""
    start = base64.b64decode(figure[:32])
    picture = picture_of(start)
    if max(_sides(start) or (0,)) > _REFUSED_SIDE:
        return None
    return Picture(picture.kind if picture else "image/png", figure)


def is_oversized(box: Sandbox, path: str, data: bytes) -> bool:
    """Whether the file, which starts with `data`, is a GIF, WebP, BMP or TIFF too large to send as it is."""
    if not _is_of_another_kind(data):
        return False
    if len(data) > MAX_CHARS // 4 * 3:
        return True
    with contextlib.suppress(OSError):
        return box.call_isolated(_has_longer_side, path, _FORMATS, _MAX_SIDE) is True
    return False


def fitted(
    box: Sandbox, paths: Sequence[str], room: int = MAX_CHARS, *, only_sound: bool = False
) -> tuple[list[Picture], list[str]]:
    """The pictures in these files, within `room` characters in all, and a note on each that is not as it was.

    `only_sound` also has those decoded that fit as they are, for a client that cannot take a bad one back.
    """
    files = {path: data for path in paths if (data := _start_of(box, path, room))}
    shares = {}
    left = max(room, 0) // 4 * 3
    for done, path in enumerate(sorted(files, key=lambda path: len(files[path]))):
        shares[path] = left // (len(files) - done) // 3 * 3  # what a small one leaves goes to the larger
        left -= -(-len(files[path]) // 3) * 3 if _fits(files[path], shares[path]) else shares[path]
    pictures = []
    notes = []
    for path, data in files.items():
        fits = _fits(data, shares[path])
        try:
            shown = data if fits and not only_sound else _decoded(box, path, None if fits else shares[path])
        except OSError as error:
            notes.append(f"[sandcell] {quoted(path)} is not shown: {error}")
            continue
        shown = shown or data
        if not (_fits(shown, shares[path]) and (picture := picture_of(shown))):
            notes.append(f"[sandcell] {quoted(path)} is too large to show, and could not be scaled.")
            continue
        pictures.append(picture)
        if not fits and (sides := _sides(shown)):
            notes.append(f"[sandcell] {quoted(path)} is shown as a smaller copy, {sides[0]} by {sides[1]}.")
    return pictures, notes


def _start_of(box: Sandbox, path: str, room: int) -> bytes | None:
    """Reads the whole picture, or just more than fits. Returns None if the file is gone or is no picture."""
    try:
        data = box.read_file(path, head=max(room, 16))
    except (OSError, ValueError):
        return None
    return data if data.startswith(tuple(_KINDS)) or _is_of_another_kind(data) else None


def _fits(data: bytes, max_bytes: int) -> bool:
    is_light = len(data) <= max_bytes
    return is_light and data.startswith(tuple(_KINDS)) and max(_sides(data) or (0,)) <= _MAX_SIDE


def _sides(data: bytes) -> tuple[int, int] | None:
    """The width and height that a PNG's or JPEG's header gives."""
    if data[12:16] == b"IHDR" and len(data) >= 24:
        width, height = struct.unpack_from(">II", data, 16)
        return width, height
    at = 2
    while data.startswith(b"\xff\xd8") and at + 9 <= len(data) and data[at] == 0xFF:
        marker, length, height, width = struct.unpack_from(">xBHxHH", data, at)
        if marker in _JPEG_FRAMES:
            return width, height
        at += 1 if marker == 0xFF else 2 + length  # a marker may be padded
    return None


def _decoded(box: Sandbox, path: str, max_bytes: int | None) -> bytes:
    """What `_scale` makes of the file. Raises OSError."""
    max_pixels = (box.limits.memory_mb << 20) // _BYTES_A_PIXEL
    answer = box.call_isolated(_scale, path, _FORMATS, max_bytes, _MAX_SIDE, max_pixels)
    try:
        return base64.b64decode(answer)
    except (ValueError, TypeError):
        raise OSError("the sandbox gave no picture") from None


def _has_longer_side(path: str, formats: list[str], side: int) -> bool:
    """Runs in the sandbox."""
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None
    with Image.open(path, formats=formats) as file:
        return max(file.size) > side


def _scale(path: str, formats: list[str], max_bytes: int | None, side: int, max_pixels: int) -> str:
    """Runs in the sandbox, and gives a copy in base64. With no `max_bytes`, it only decodes the file.

    It gives nothing if the sandbox lacks Pillow, which comes with Matplotlib.
    """
    import base64
    import io
    import typing

    try:
        from PIL import Image, ImageOps
    except ImportError:
        return ""

    Image.MAX_IMAGE_PIXELS = None
    with Image.open(path, formats=formats) as file:
        file.draft(None, (side, side))  # a JPEG can be decoded at a fraction of its size
        if file.width * file.height > max_pixels:
            raise OSError(f"{file.width} by {file.height} pixels are too many to scale")
        picture: Image.Image = ImageOps.exif_transpose(file)
    if max_bytes is None:
        return ""
    if file.format == "TIFF" and picture.mode in ("I", "F"):  # measurements, on no fixed scale
        low, high = typing.cast(tuple[float, float], picture.getextrema())
        picture = picture.point(lambda value: (value - low) * (255 / (high - low or 1)))
    elif picture.mode.startswith("I"):  # of 16 bits, which a conversion would clip to white
        picture = picture.convert("I").point(lambda value: value / 256)
    picture = picture.convert("RGBA")
    while side >= 64:
        picture.thumbnail((side, side))
        opaque = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
        for kind, form in ("PNG", picture), ("JPEG", opaque):
            form.save(copy := io.BytesIO(), kind, quality=85)
            if copy.tell() <= max_bytes:
                return base64.b64encode(copy.getvalue()).decode()
        side = max(picture.size) * 2 // 3
    return ""
