"""`sandcell serve`: from flags to a listening server."""

import contextlib
import dataclasses
import ipaddress
import logging
import os
import re
import secrets
import signal
import socket
import ssl
import sys
import threading
from argparse import Namespace
from urllib.parse import urlsplit

from sandbox import Limits, Store
from sandbox.extras import require
from sandbox.server.quotas import Quotas
from sandbox.server.tokens import DEFAULT_NAME, TokenList, Tokens

from .report import CommandError, note
from .workspace import sandbox_options

_LEAST_PUBLIC_TOKEN = 16


def serve(arguments: Namespace) -> int:
    if sys.platform != "linux":
        raise CommandError("the server needs Linux; its clients run anywhere")
    for module in "starlette", "uvicorn", "prometheus_client", "mcp":
        require(module, extra="serve")
    from sandbox.server import open_files
    from sandbox.server.guard import AccessRules
    from sandbox.server.listening import SandcellServer, bind
    from sandbox.server.manager import Manager
    from sandbox.server.token_watcher import TokenWatcher

    if arguments.allow_projects and arguments.project is not None:
        raise CommandError(
            "give either --project, for every session, or --allow-projects, for each client's own"
        )
    if arguments.allow_projects and arguments.shell != "all":
        raise CommandError("--allow-projects needs --shell all, as a project's build may start any program")
    given = os.environ.pop("SANDCELL_TOKEN", None)  # no program that the server starts may inherit it
    made = None if given or arguments.tokens else secrets.token_urlsafe(32)
    watcher = TokenWatcher(arguments.tokens) if arguments.tokens else None
    tokens = watcher.tokens if watcher else Tokens(TokenList({DEFAULT_NAME: given or made or ""}))
    tls = _tls(arguments)
    links_hosts = [] if arguments.file_links is None else [_host_of_links(arguments.file_links)]
    try:
        listener = bind(arguments.host, arguments.port)
    except OSError as error:
        raise CommandError(f"cannot listen on {arguments.host}:{arguments.port}: {error.strerror}") from None
    with listener:
        address, port = listener.getsockname()[:2]
        if is_public := not ipaddress.ip_address(address).is_loopback:
            _check_public(arguments, tokens)
        hosts = [*arguments.allow_host, *([arguments.host, socket.gethostname()] if is_public else [])]
        origins = [origin.lower().rstrip("/") for origin in arguments.allow_origin]
        access = AccessRules(
            tokens,
            [host.lower() for host in (*hosts, *links_hosts)],
            origins,
            any_address=is_public,
            links_url=arguments.file_links and arguments.file_links.rstrip("/"),
        )
        _prepare_process(has_tokens_file=bool(watcher))
        file_limit = open_files.raise_limit()
        flags = [field.name for field in dataclasses.fields(Quotas) if not field.kw_only]
        quotas = Quotas(**{name: getattr(arguments, name) for name in flags})
        store = Store(arguments.store) if arguments.store else Store.temporary()
        store.max_mb = arguments.store_mb
        store.keeps_latest = True  # or one client could push out another's
        options = sandbox_options(arguments)
        options["limits"] = dataclasses.replace(
            options["limits"] or Limits(), function_calls=arguments.function_calls
        )
        manager = Manager(options, quotas, store, tokens, arguments.allow_projects)
        dialled = file_limit // 10 if manager.factory.hosts else 0
        manager.factory.connection_places = threading.Semaphore(dialled)
        manager.quotas = quotas = open_files.fit_quotas(
            quotas, file_limit, manager.factory.backend, bool(options.get("audit")), dialled
        )

        def announce() -> None:
            url = f"{'https' if tls else 'http'}://{f'[{address}]' if ':' in address else address}:{port}"
            most = (
                f"; sessions awake are capped at {quotas.session_limit_name}"
                if quotas.is_short_of_files
                else ""
            )
            note(f"serving {manager.factory.backend} sandboxes at {url}{most}")
            print(f"SANDCELL_URL={url}", *([f"SANDCELL_TOKEN={made}"] if made else []), sep="\n", flush=True)

        SandcellServer(manager, access, tls, announce, watcher).run([listener])
    return 0 if manager.all_saved else 1


def _host_of_links(url: str) -> str:
    with contextlib.suppress(ValueError):
        if re.fullmatch(r"https?://[^\s?#@]+", url) and (host := urlsplit(url).hostname):
            return host
    raise CommandError(
        "--file-links needs the server's address as a browser reaches it, like https://box.example"
    )


def _tls(arguments: Namespace) -> tuple[str, str | None] | None:
    if not arguments.tls_cert:
        if arguments.tls_key:
            raise CommandError("--tls-key needs --tls-cert")
        return None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(arguments.tls_cert, arguments.tls_key)
    except OSError as error:
        raise CommandError(
            f"--tls-cert and --tls-key need a certificate and its key, as PEM: {error}"
        ) from None
    return arguments.tls_cert, arguments.tls_key


def _check_public(arguments: Namespace, tokens: Tokens) -> None:
    if not (arguments.tls_cert or arguments.behind_proxy):
        raise CommandError(
            f"on {arguments.host}, tokens and files would cross the network in the clear; "
            "give --tls-cert and --tls-key, or --behind-proxy if a proxy provides TLS"
        )
    tokens.require_length(_LEAST_PUBLIC_TOKEN)


def _prepare_process(has_tokens_file: bool) -> None:
    from sandbox.server.workers import share_one_heap

    share_one_heap()
    if has_tokens_file:  # a reload may come before it listens. Sandboxes would inherit SIG_IGN
        signal.signal(signal.SIGHUP, lambda number, frame: None)
    logging.getLogger("sandcell").propagate = False  # a library may give the root logger a handler
