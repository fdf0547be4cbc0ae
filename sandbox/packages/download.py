"""Downloads one source archive, unopened. uv cannot do that without also building it.

It is a program of its own, as importing unearth changes the HTTP library for the whole process. It reads a
JSON request, and prints the archive's version, or nothing if there is none.
"""

import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit


def _download(request: dict[str, Any]) -> None:
    from unearth import PackageFinder, TargetPython
    from unearth.auth import MultiDomainBasicAuth
    from unearth.fetchers import PyPIClient

    places = [place for _, place in request["sources"]]
    plain = [urlsplit(place).netloc.rpartition("@")[2] for place in places if place.startswith("http:")]
    trusted = [*os.environ.get("UV_INSECURE_HOST", "").split(), *plain]
    with PyPIClient(trusted_hosts=trusted, cert=os.environ.get("SSL_CLIENT_CERT"), timeout=60) as session:
        session.auth = MultiDomainBasicAuth(prompting=False, index_urls=places)
        finder = PackageFinder(
            session,  # type: ignore[arg-type]
            target_python=TargetPython(tuple(request["python"])),
            no_binary=[":all:"],
            respect_source_order=True,
        )
        finder.sources = [{"type": kind, "url": place} for kind, place in request["sources"]]
        matches = (each for wanted in request["choices"] for each in finder.find_matches(wanted))
        if not (found := next((each for each in matches if not each.link.is_vcs), None)):
            return
        response = session.get(found.link.normalized, follow_redirects=True)
        data = response.raise_for_status().content
    for algorithm, digests in (found.link.hash_option or {}).items():
        if hashlib.new(algorithm, data).hexdigest() not in digests:
            sys.exit(f"{found.link.filename} does not have the hash that the index gives")
    Path(request["path"]).write_bytes(data)
    print(found.version)


if __name__ == "__main__":
    _download(json.load(sys.stdin))
