"""A public class's name means one thing in the whole source."""

import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_no_two_public_classes_have_one_name():
    files = defaultdict(list)
    for path in [*ROOT.glob("sandbox/**/*.py"), *ROOT.glob("agent/**/*.py")]:
        for name in re.findall(r"^class ([A-Z]\w*)[(:]", path.read_text(encoding="utf-8"), re.MULTILINE):
            files[name].append(path.relative_to(ROOT).as_posix())
    assert files["Sandbox"] == ["sandbox/box.py"]
    repeated = {name: paths for name, paths in files.items() if len(paths) > 1}
    assert not repeated, (
        f"Rename the newer of each, or start its name with _ if only its own file uses it: {repeated}. "
        "Keep a name that the manual shows, and that of an exception which a snippet can catch and save."
    )
