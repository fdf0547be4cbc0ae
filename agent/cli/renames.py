"""Tells which new files are deleted ones under another name."""

import posixpath
from collections import Counter
from collections.abc import Mapping

_LEAST_SIMILARITY = 0.5  # as in git
_MAX_COMPARISONS = 10_000


def find_renames(deleted: Mapping[str, bytes], new: Mapping[str, bytes]) -> dict[str, str]:
    """Maps the path of each renamed file to the one that it had. Empty files are all alike, and are none."""
    by_content: dict[bytes, list[str]] = {}
    for path, content in deleted.items():
        by_content.setdefault(content, []).append(path)
    renames = {}
    for path, content in new.items():
        if content and (candidates := by_content.get(content)):
            namesakes = (each for each in candidates if posixpath.basename(each) == posixpath.basename(path))
            renames[path] = next(namesakes, candidates[0])
            candidates.remove(renames[path])

    sources = [path for content, paths in by_content.items() if content for path in paths]
    targets = [path for path, content in new.items() if content and path not in renames]
    if not 0 < len(sources) * len(targets) <= _MAX_COMPARISONS:
        return renames
    before = {path: Counter(deleted[path].splitlines(keepends=True)) for path in sources}
    scored = []
    for target in targets:
        lines = Counter(new[target].splitlines(keepends=True))
        for source in sources:
            common = sum(len(line) * count for line, count in (lines & before[source]).items())
            scored.append((common / max(len(new[target]), len(deleted[source])), target, source))
    for similarity, target, source in sorted(scored, reverse=True):
        if similarity >= _LEAST_SIMILARITY and target not in renames and source in before:
            renames[target] = source
            del before[source]
    return renames
