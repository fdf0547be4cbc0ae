"""The server that the guide installs is started by hand, with the tokens file in the guide's folder."""

from pathlib import Path

from serving import Served


def prepare(request):
    (tokens := Path("tokens").absolute()).write_text(
        "ops ops-0123456789abcdef admin\nshop shop-0123456789abcdef\n"
    )
    flags = "--backend", request.getfixturevalue("any_backend"), "--tokens", tokens
    with Served(*flags, tokens=None, constants={"token_watcher._LOOK_SECONDS": 0.02}) as server:
        request.getfixturevalue("monkeypatch").setenv("SANDCELL_URL", server.url)
        yield
