"""A matplotlib backend on which a shown or open figure becomes a PNG in the workspace."""

import itertools
import os
import sys
from typing import Any

import matplotlib
from matplotlib._pylab_helpers import Gcf
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.font_manager import fontManager
from matplotlib.text import Text

_WORKSPACE = os.environ["SANDCELL_WORKSPACE"]
_CJK = ("WenQuanYi", "Noto Sans CJK", "Source Han Sans", "Droid Sans Fallback")
_FALLBACK = sorted({font.name for font in fontManager.ttflist if font.name.startswith(_CJK)})[:1]
matplotlib.rcParams["font.family"] = [*matplotlib.rcParams["font.family"], *_FALLBACK]


class Manager(FigureManagerBase):
    def show(self) -> None:
        save_changed()

    @classmethod
    def pyplot_show(cls, *, block: bool | None = None) -> None:
        save_changed()
        Gcf.destroy_all()


class FigureCanvas(FigureCanvasAgg):
    manager_class = Manager
    saved = False

    def draw_idle(self, *args: Any, **kwargs: Any) -> None:
        """There is no window to refresh, and a drawn figure would pass for a saved one."""

    def draw(self) -> None:
        super().draw()  # type: ignore[no-untyped-call]
        self.saved = False

    def print_figure(self, filename: Any, *args: Any, **kwargs: Any) -> Any:
        for text in self.figure.findobj(Text):  # a style, or a font that is not here, drops the fallback
            if _FALLBACK and _FALLBACK[0] not in text.get_fontfamily():
                text.set_fontfamily([*text.get_fontfamily(), "DejaVu Sans", *_FALLBACK])
        result = super().print_figure(filename, *args, **kwargs)
        if isinstance(filename, str | os.PathLike) and os.path.abspath(filename).startswith(_WORKSPACE):
            self.saved, self.figure.stale = str(filename).lower().endswith(".png"), False
        return result


def save_changed() -> None:
    """Figures stay open, as in CPython, so that the next snippet can add to one or save it."""
    for manager in Gcf.get_all_fig_managers():
        figure = manager.canvas.figure
        if figure.stale or not getattr(manager.canvas, "saved", True):
            paths = (os.path.join(_WORKSPACE, f"figure-{number}.png") for number in itertools.count(1))
            try:
                figure.savefig(next(path for path in paths if not os.path.lexists(path)), bbox_inches="tight")
            except Exception as error:
                print(f"Figure {manager.num} could not be drawn: {error!r}", file=sys.stderr)
                Gcf.destroy(manager)
