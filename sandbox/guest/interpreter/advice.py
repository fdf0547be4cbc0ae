"""What to tell a snippet that wants a library which is not here, or takes this for a notebook."""

from .. import libraries

_INSTALLERS = {"pip", "pip3", "conda", "mamba", "micromamba", "uv", "apt", "apt-get", "poetry"}


def hint_for(error: BaseException) -> str:
    """Returns a hint for an error that comes of such a habit, or ""."""
    for each in (error, error.__cause__):
        if isinstance(each, ModuleNotFoundError):
            if (each.name or "").partition(".")[0] == "IPython":
                return "display() needs no import here."
            present = ", ".join(["the standard library", *libraries.versions()])
            return f"{libraries.CANNOT_INSTALL} Available: {present}."
    line = (error.text or "").strip() if isinstance(error, SyntaxError) else ""
    words = line.lstrip("!%").split()
    if "install" in words and not _INSTALLERS.isdisjoint(words):
        return libraries.CANNOT_INSTALL
    return "This is plain Python, not a notebook: no ! or % lines." if line[:1] in ("!", "%") else ""
