"""Recognises the paths that git would take for its own folder. A file there can make git run a program."""

# macOS passes over these in a name.
_INVISIBLE = dict.fromkeys([*range(0x200C, 0x2010), *range(0x202A, 0x202F), *range(0x206A, 0x2070), 0xFEFF])


def is_in_git(path: str) -> bool:
    """Whether the path is a `.git` or lies in one, in any spelling that a file system takes for that."""
    plain = path.lower() if path.isascii() else path.lower().translate(_INVISIBLE)
    if "git" not in plain:
        return False
    # Windows drops a stream's name and the dots and spaces at the end, and knows short names.
    steps = (step.partition(":")[0].rstrip(". ") for step in plain.split("/"))
    return any(step == ".git" or (step[:4] == "git~" and step[4:].isdigit()) for step in steps)
