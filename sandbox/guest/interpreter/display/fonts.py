"""Has matplotlib draw the scripts that its own font lacks. Loaded with its figures."""

import functools
import logging
import re
import sys
import warnings
from typing import Any

from matplotlib._mathtext import TruetypeFonts
from matplotlib.font_manager import FontManager, FontProperties, fontManager, get_font
from matplotlib.text import Text

# Each script's letters, and how the names of fonts for it start.
_SCRIPTS = {
    "CJK": (
        "\u3040-\u9fff\uac00-\ud7af",
        ("WenQuanYi", "Noto Sans CJK", "Source Han Sans", "Droid Sans Fallb"),
    ),
    "Thai": ("\u0e01-\u0e5b", ("Loma", "Noto Sans Thai", "Garuda", "Waree")),
    "Devanagari": ("\u0900-\u097f", ("Lohit Devanagari", "Noto Sans Devanagari")),
}
_is_foreign = re.compile(
    "[\u0900-\u097f\u0e01-\u0e5b\u2e80-\ud7af\uff00-\uffef]"
).fullmatch  # with their punctuation
_INSTALLED = sorted({font.name for font in fontManager.ttflist})
_FOUND = {
    script: next((name for name in _INSTALLED if name.startswith(starts)), "")
    for script, (_, starts) in _SCRIPTS.items()
}


def install(figure_module: Any) -> None:
    """Patches matplotlib's choice of fonts, as snippets so often pick a style or a font of their own."""
    find_fonts = FontManager._find_fonts_by_props
    get_info = TruetypeFonts._get_info

    def find_fonts_and_fallbacks(manager: FontManager, *args: Any, **kwargs: Any) -> Any:
        return [*find_fonts(manager, *args, **kwargs), *_fallbacks()]

    def get_info_or_fallback(fonts: Any, name: str, font_class: str, symbol: str, *size: Any) -> Any:
        """Finds a glyph for mathtext, which draws any label with `$...$` and knows only its own fonts."""
        if _is_foreign(symbol):
            for font in map(get_font, _fallbacks()):
                if font.get_char_index(ord(symbol)):
                    fonts._get_glyph = lambda *ignored, font=font: (font, ord(symbol), False)
                    try:
                        return get_info(fonts, name, font_class, symbol, *size)
                    finally:
                        del fonts._get_glyph
        return get_info(fonts, name, font_class, symbol, *size)

    FontManager._find_fonts_by_props = find_fonts_and_fallbacks  # type: ignore[method-assign,assignment]
    TruetypeFonts._get_info = get_info_or_fallback  # type: ignore[method-assign,assignment]
    # One line for each label or glyph would fill the whole observation.
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"Glyph \d+ .*(CJK|HIRAGANA|KATAKANA|HANGUL|THAI|DEVANAGARI)")


def tell_of_missing(figure: Any) -> None:
    lacking = {script: letters for script, (letters, _) in _SCRIPTS.items() if not _FOUND[script]}
    labels = "".join(text.get_text() for text in figure.findobj(Text)) if lacking else ""
    for script, letters in lacking.items():
        if re.search(f"[{letters}]", labels):
            print(
                f"No {script} font is installed here, so such labels show as boxes. Use English.",
                file=sys.stderr,
            )


@functools.cache
def _fallbacks() -> list[Any]:
    return [fontManager.findfont(FontProperties(family=[name])) for name in _FOUND.values() if name]
