"""Lists and packs installed distributions. This travels as source, and only ever runs in a sandbox."""


def list_distributions(live: str) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the version of each distribution that was added, and of each that the backend has itself."""
    import os
    import re
    import sys
    from importlib import metadata

    def versions(folders: list[str]) -> dict[str, str]:
        found = reversed(list(metadata.distributions(path=folders)))
        return {re.sub(r"[-_.]+", "-", each.name).lower(): each.version for each in found if each.name}

    own = [folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))]
    added = [f"{os.environ['TMPDIR']}/{live}", *(folder for folder in sys.path if folder not in own)]
    return versions(added), versions(own)


def read_notes(name: str) -> list[str]:
    """Returns the lines of the file of that name in the folder of fetched packages."""
    import os
    import sys

    for path in filter(os.path.isfile, (f"{folder}/{name}" for folder in sys.path)):
        with open(path, encoding="utf-8") as file:
            return file.read().splitlines()
    return []


def pack_distributions(names: list[str], listing: str, target: str, max_bytes: int) -> bool:
    """Zips these distributions, and the file named `listing`. Returns False if that would be too large."""
    import os
    import re
    import sys
    import zipfile
    from importlib import metadata

    paths = {listing: next(filter(os.path.isfile, (f"{folder}/{listing}" for folder in sys.path)), "")}
    for name in names:
        paths |= {file.as_posix(): str(file.locate()) for file in metadata.files(name) or ()}
    paths = {name: path for name, path in paths.items() if os.path.isfile(path) and "__pycache__" not in name}
    if sum(map(os.path.getsize, paths.values())) > max_bytes:
        return False
    with zipfile.ZipFile(target, "w") as archive:
        # The records come last, so that half a copy does not pass for an installed package.
        for name in sorted(paths, key=lambda name: ".dist-info/" in name):
            with open(paths[name], "rb") as file:
                content = file.read()
            if name.startswith("bin/"):  # a script names the Python that fetched it
                content = re.sub(
                    rb"\A#!(.*python.*|/bin/sh(?=\n'''exec'))", b"#!/usr/bin/env python3", content
                )
            archive.writestr(name, content)
    return True
