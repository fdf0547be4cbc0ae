"""Turns what a notebook would show into a file in the workspace. Loaded when there is something to show."""

import os
import sys
from binascii import a2b_base64
from typing import Any

_FORMS = {"png": "image/png", "jpeg": "image/jpeg", "svg": "image/svg+xml", "html": "text/html"}
# Their text says all that their HTML does, and they end every other snippet.
_PLAIN_ENOUGH = ("pandas.DataFrame", "pandas.Series", "pandas.core.", "polars.", "sklearn.")
_WORKSPACE = os.environ["SANDCELL_WORKSPACE"]


def free_path(ending: str) -> str:
    stem = "output" if ending == "html" else "figure"
    number = 1
    while os.path.lexists(path := f"{_WORKSPACE}/{stem}-{number}.{ending}"):
        number += 1
    return path


def display(*values: Any, **options: object) -> None:
    """Shows values, as a notebook's `display` does. Its `options` are ignored."""
    for value in values:
        text = value if isinstance(value, str) else repr(value)
        if text.startswith("<") and hasattr(type(value), "_repr_markdown_"):
            text = _without_metadata(value._repr_markdown_()) or text
        if not keep(value) or _is_plain_enough(value) or not (text.startswith("<") or len(text) > 1000):
            print(text)


def keep_last(value: object) -> None:
    if not _is_plain_enough(value):
        keep(value)


def keep(value: Any) -> bool:
    """Saves a value's rich form. Returns whether it has one. A failure is told, and is not the snippet's."""
    try:
        return _save(value)
    except Exception as error:
        print(f"This {type(value).__name__} could not be saved as a file: {error!r}", file=sys.stderr)
        return False


def _save(value: Any) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    if "matplotlib" in packages and hasattr(value, "savefig"):
        if value.stale or not getattr(value, "has_png", False):
            value.savefig(free_path("png"), bbox_inches="tight")
        return True
    if "plotly" in packages and hasattr(value, "to_html"):
        return _write("html", value.to_html(include_plotlyjs=True))  # so that it opens with no network
    for ending in _FORMS:
        if hasattr(type(value), method := f"_repr_{ending}_") and _write(ending, getattr(value, method)()):
            return True
    if hasattr(type(value), "_repr_mimebundle_"):
        bundle = _without_metadata(value._repr_mimebundle_(include=None, exclude=None)) or {}
        return any(_write(ending, bundle.get(kind)) for ending, kind in _FORMS.items())
    return False


def _write(ending: str, form: Any) -> bool:
    if not (form := _without_metadata(form)) or not isinstance(form, str | bytes):
        return False
    if isinstance(form, str) and ending in ("png", "jpeg"):
        form = a2b_base64(form)
    elif isinstance(form, str):
        if ending == "html" and "<html" not in form[:1000].lower():  # only a part of a page
            form = '<!DOCTYPE html><meta charset="utf-8">\n' + form
        form = form.encode(errors="replace")
    with open(free_path(ending), "xb") as file:
        file.write(form)
    return True


def _without_metadata(form: Any) -> Any:
    return form[0] if isinstance(form, tuple) and form else form


def _is_plain_enough(value: object) -> bool:
    return any(f"{kind.__module__}.{kind.__name__}".startswith(_PLAIN_ENOUGH) for kind in type(value).__mro__)


def fit_pillow(image: Any) -> None:
    def show(picture: object, title: object = None) -> None:
        keep(picture)

    image.Image.show = show


def fit_plotly(io: Any) -> None:
    def show(figure: object, *args: object, **kwargs: object) -> None:
        _write("html", io.to_html(figure, include_plotlyjs=True))

    io.show = show


def fit_ipython(module: Any) -> None:
    module.display = display
