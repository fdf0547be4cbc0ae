"""Turns a shown or open matplotlib figure into a PNG in the workspace. Loaded when pyplot is imported."""

import itertools
import logging
import os
import re
import sys
import warnings
from typing import Any

from matplotlib._pylab_helpers import Gcf
from matplotlib.figure import Figure
from matplotlib.font_manager import FontManager, FontProperties, fontManager
from matplotlib.text import Text

_WORKSPACE = os.environ["SANDCELL_WORKSPACE"]
_CJK_FONTS = ("WenQuanYi", "Noto Sans CJK", "Source Han Sans", "Droid Sans Fallback")
_FALLBACK = sorted({font.name for font in fontManager.ttflist if font.name.startswith(_CJK_FONTS)})[:1]
_CJK_TEXT = re.compile("[\u3040-\u9fff\uac00-\ud7af]")
_savefig = Figure.savefig


def install(pyplot: Any) -> None:
    """Patches, because snippets so often pick a backend, a style or a font (SimHei) of their own."""
    find_fonts = FontManager._find_fonts_by_props

    def find_fonts_and_fallback(manager: FontManager, *args: Any, **kwargs: Any) -> Any:
        fallback = [manager.findfont(FontProperties(family=[name])) for name in _FALLBACK]
        return [*find_fonts(manager, *args, **kwargs), *fallback]

    shown: list[Figure] = []
    save_current = pyplot.savefig

    def show(*args: object, **kwargs: object) -> None:
        save_changed()
        shown[:] = [pyplot.gcf()] if pyplot.get_fignums() else shown
        pyplot.close("all")

    def savefig(*args: Any, **kwargs: Any) -> None:
        """In a script with no screen, `savefig` after `show` writes the picture, not a blank one."""
        (shown[0].savefig if shown and not pyplot.get_fignums() else save_current)(*args, **kwargs)

    FontManager._find_fonts_by_props = find_fonts_and_fallback  # type: ignore[method-assign,assignment]
    Figure.savefig = _save_and_remember  # type: ignore[method-assign,assignment]
    Figure.show = lambda *args, **kwargs: save_changed()  # type: ignore[method-assign]
    pyplot.show, pyplot.savefig = show, savefig
    # One line for each label or glyph would fill the whole observation.
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"Glyph \d+ .*(CJK|HIRAGANA|KATAKANA|HANGUL)")


def _save_and_remember(figure: Any, fname: Any, **options: Any) -> None:
    had_png = _is_saved(figure)
    _savefig(figure, fname, **options)
    if not _FALLBACK and any(_CJK_TEXT.search(text.get_text()) for text in figure.findobj(Text)):
        print("No CJK font is installed here, so such labels show as boxes. Use English.", file=sys.stderr)
    path = os.path.abspath(fname) if isinstance(fname, str | os.PathLike) else ""
    figure.has_png = had_png or (path.startswith(f"{_WORKSPACE}/") and path.lower().endswith(".png"))
    figure.stale = False


def _is_saved(figure: Figure) -> bool:
    return getattr(figure, "has_png", False) and not figure.stale


def save_changed() -> None:
    """Figures stay open, as in CPython, so that the next snippet can add to one or save it."""
    for manager in Gcf.get_all_fig_managers():
        if not _is_saved(figure := manager.canvas.figure):
            paths = (os.path.join(_WORKSPACE, f"figure-{number}.png") for number in itertools.count(1))
            try:
                figure.savefig(next(path for path in paths if not os.path.lexists(path)), bbox_inches="tight")
            except Exception as error:
                print(f"Figure {manager.num} could not be drawn: {error!r}", file=sys.stderr)
                Gcf.destroy(manager)
