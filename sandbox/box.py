"""The Sandbox: a Python session and a terminal behind one boundary."""

import contextvars
import dataclasses
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from . import backends, interrupts
from .approval import Approver
from .backends import remote
from .backends.jail import Launcher, Spec
from .errors import SandboxError
from .host import helpers, history, sharing
from .host.audit import AuditLog
from .host.call import MOST_WRITTEN, Call
from .host.connection import Change, Connection
from .host.decision import Rules
from .host.functions import by_name
from .host.installed import missing_programs
from .host.losses import Untold, label_of
from .host.observation import is_plain_path
from .host.sharing import HostPath
from .host.transfer import Reply
from .limits import Limits, checked_timeout
from .lists import as_list, module_names
from .mark import Mark
from .options import SandboxOptions
from .policy import Policy
from .result import Result
from .text import printable
from .wire import messages as wire

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

    from .backends.remote.address import Address
    from .host.contents import Contents
    from .host.remote import Remote
    from .host.saved import Blocks, SavedState
    from .state.named import NamedSession
    from .state.store import Store

OnOutput = Callable[[str], object]
OnStream = Callable[[wire.Stream, str], object]
_MOST_STDIN = 32 << 20  # it travels in one frame


class Sandbox:
    """Starts when it is made. Safe to share between threads: its calls run one at a time.

    It belongs to the process that made it. In a fork of that, every use raises, and `close` does nothing.

    Args:
        backend: "docker", "bubblewrap", "restricted", or "auto" for the first of them that starts.
        files: host files and folders to copy into the workspace. Well-known secrets in a folder stay out.
        mounts: host files and folders to show there read-only, whatever their size.
        limits: the time, memory, processes, disk and output that the sandbox may use.
        policy: which programs may run, and which programs and host functions need a person's yes.
        image: the Docker image, which needs python3 and bash. It is never pulled.
        runtime: the Docker runtime, such as "runsc".
        imports: modules that the restricted backend allows beyond its own list.
        packages: libraries to fetch on the host and show read-only, such as "polars>=1".
        audit: a file that gets one JSON line for each call.
        functions: host functions or LangChain tools, which snippets call by name.
        approve: asked about what needs a yes; answers True, False or an edited input.
        approve_all: ask about every call.
        url: a `sandcell serve` to run at, whose policy, limits and packages are ceilings. Or SANDCELL_URL.
        token: that server's. Or SANDCELL_TOKEN.
        launcher: makes the jail. With one, SANDCELL_URL is not looked at.
        name: with `store`, the session to open, or to make. Each change to it is saved behind the caller.
        store: the folder or `Store` that keeps it.

    Raises:
        SandboxBusy: the named session is open elsewhere.
        StateDamaged: its latest state cannot be read.
        SandboxError: no backend works, a path cannot be shared, or the audit log cannot be written.
        TypeError, ValueError: an argument is wrong.
    """

    def __init__(
        self,
        backend: str = "auto",
        *,
        files: HostPath | Iterable[HostPath] = (),
        mounts: HostPath | Iterable[HostPath] = (),
        limits: Limits | None = None,
        policy: Policy | None = None,
        image: str | None = None,
        runtime: str | None = None,
        imports: Iterable[str] = (),
        packages: Iterable[str] = (),
        audit: HostPath | None = None,
        functions: Iterable[Any] = (),
        approve: Approver | None = None,
        approve_all: bool = False,
        url: str | None = None,
        token: str | None = None,
        launcher: Launcher | None = None,
        name: str | None = None,
        store: "Store | HostPath | None" = None,
    ) -> None:
        if not isinstance(limits, Limits | None) or not isinstance(policy, Policy | None):
            raise TypeError("limits takes Limits(...), and policy Policy(...) or Policy.from_file(path).")
        self.limits = limits or Limits()
        self.policy = policy or Policy()
        self._written: dict[str, None] = {}
        self._approve = approve
        self._contents: Contents | None = None
        self._about_to_run: threading.Event | None = None  # stops a call that is waiting for a save
        self._after_close: list[Callable[[], object]] = []
        self._worker: ThreadPoolExecutor | None = None

        functions = as_list("functions", functions)
        imports = module_names("imports", imports)
        wanted = as_list("packages", packages, str)
        mounts = sharing.as_paths(mounts, "mounts")
        address = remote.address_for(
            backend=backend,
            url=url,
            token=token,
            mounts=mounts,
            image=image,
            runtime=runtime,
            launcher=launcher,
        )
        host_functions, log = by_name(functions), AuditLog(audit)
        mounted = sharing.plan_mounts(mounts)
        share = sharing.plan_copy(
            sharing.as_paths(files), self.limits.disk_mb, (mount.name for mount in mounted)
        )
        docs = {name: function.doc for name, function in host_functions.items()}
        spec = Spec(self.limits, mounted, image, runtime, list(imports), docs, wanted)
        self._mounted = [mount.name for mount in mounted]
        self._remote: Remote | None = None
        self._named: NamedSession | None = None
        self._options = SandboxOptions(
            mounts=[path.absolute() for path in mounts],
            limits=limits,
            policy=policy,
            image=image,
            runtime=runtime,
            imports=imports,
            packages=wanted,
            audit=log.path,
            functions=functions,
            approve=approve,
            approve_all=approve_all,
            url=address.url if address else None,
            token=address.token if address else None,
            launcher=None if address else launcher or backends.launch,
        )
        try:
            with interrupts.held_back(interrupts.BRIEFLY):  # until there is something to close
                self._hold_name(name, store)
                self._guest = self._connect(address, spec) if address else self._launch(backend, spec)
            self.backend = self._options["backend"] = self._guest.backend
            self._rules = Rules(
                self.backend, self.limits, self.policy, log, host_functions, approve_all, bool(address)
            )
            asked_for = mounted[: len(mounts)]  # the rest are what git needs
            share.withheld += [f"{mount.name}/{path}" for mount in asked_for for path in mount.hidden]
            if self._named:
                self._wake(self._named, share)
            self._copy_in(share)
        except BaseException:
            if hasattr(self, "_guest"):
                self.close(save=False)
            self._finish_closing()
            raise

    @property
    def workspace(self) -> str:
        """The working directory's path, as code in the sandbox sees it."""
        return self._guest.workspace

    @property
    def closed(self) -> bool:
        return self._guest.closed

    @property
    def withheld(self) -> list[str]:
        """The files that were not shared: secrets, special files and links that lead out."""
        return self._guest.withheld

    @property
    def missing(self) -> dict[str, str]:
        """The variables that the last restore could not bring, and why."""
        return self._guest.missing

    @property
    def revision(self) -> int:
        """Changes with everything that the host does which may change the variables or the files."""
        return self._guest.revision

    @functools.cached_property
    def id(self) -> str:
        """A random name for the session. A stored one has the same each time that it is opened."""
        return self._named.id if self._named else os.urandom(16).hex()

    @property
    def restarts(self) -> int:
        """How often the sandbox has ended and been started anew."""
        return self._guest.restarts

    def python(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        on_stream: OnStream | None = None,
        approve: Approver | None = None,
        cancel: threading.Event | None = None,
    ) -> Result:
        """Runs a snippet in the session. Ctrl-C, or setting `cancel`, stops it and keeps the session.

        Raises:
            SandboxError: the sandbox is closed, or ended and could not be started again.
        """
        return self._call("python", code, timeout, on_output, on_stream, approve, cancel)

    def shell(
        self,
        command: str,
        *,
        stdin: str | bytes | None = None,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        on_stream: OnStream | None = None,
        approve: Approver | None = None,
        cancel: threading.Event | None = None,
    ) -> Result:
        """Runs a command as far as the policy allows, with `stdin` as input. Otherwise like `python`."""
        if not isinstance(stdin, str | bytes | None):
            raise TypeError(f"stdin must be text or bytes, not {type(stdin).__name__}.")
        data = stdin.encode(errors="surrogateescape") if isinstance(stdin, str) else stdin or b""
        if len(data) > _MOST_STDIN:
            raise ValueError(f"stdin holds at most {_MOST_STDIN >> 20} MB. Use write_file, and `< file`.")
        return self._call("terminal", command, timeout, on_output, on_stream, approve, cancel, data)

    async def apython(self, code: str, **options: Any) -> Result:
        """Like `python`. Calls run in the order made; cancelling one stops it and keeps the session."""
        return await self._on_worker(self.python, code, options)

    async def ashell(self, command: str, **options: Any) -> Result:
        return await self._on_worker(self.shell, command, options)

    def interrupt(self) -> None:
        """Stops the call in progress, from any thread."""
        self._guest.require_own()
        if running := self._guest.running or self._about_to_run:
            running.set()

    def reset(self) -> None:
        """Drops the variables and ends every process. Files stay."""
        with self._guest.change(Change("a reset")):
            self._ask(wire.Reset(), wire.Done)
            self._guest.untold.missing.clear()

    def write_file(self, path: HostPath, data: bytes | str) -> None:
        """Writes all of the file, or else leaves it as it was.

        Raises:
            OSError: the path is outside the workspace, too long or a link, or there is no room.
        """
        content = data.encode() if isinstance(data, str) else data
        with self._guest.writing(Change(label_of("the writing of", str(path)))):
            self._guest.persist(lambda: self._guest.files.write(_inside(path), content))

    def read_file(self, path: HostPath, *, head: int | None = None) -> bytes:
        """The file, or its first `head` bytes. Raises OSError unless it is a regular file of the sandbox."""
        if head is not None and head < 0:
            raise ValueError(f"head must not be negative, and is {head}")
        with self._guest.look():
            return self._guest.persist(lambda: self._guest.files.read_whole(_inside(path), head))

    def add(self, *paths: HostPath, replace: bool = False) -> list[str]:
        """Copies in more files or folders, like `files=`, and returns their names.

        Adding a source again refreshes its copy. Anything else in the way is only replaced with `replace`.

        Raises:
            SandboxError: a path cannot be shared, or the sandbox has a different file of that name.
        """
        from .host import replacing

        share = sharing.plan_copy(sharing.as_paths(paths, "add"), self.limits.disk_mb, self._mounted)
        with self._guest.loan.writing() as is_lent:
            if is_lent and (replace or not any(map(self._has, share.names))):
                return self._copy_in(share)  # comparing with what is there would need a turn
        with self._guest.turn():
            if not replace:
                replacing.refuse_losses(
                    share.items,
                    lambda names: replacing.look_up(self.call_isolated, self.limits.disk_mb, names),
                    replacing.unchanged_copies(self._guest.shared),
                    "Rename one of them, or pass replace=True.",
                )
            replacing.await_a_later_time(share.items)
            return self._copy_in(share)

    def list_files(self) -> dict[str, int]:
        """The size of each file in the workspace and the mounts, up to 100,000 of them."""
        with self._guest.look():
            sizes = self._ask(wire.ListFiles(), wire.FileList).sizes
        return {path: size for path, size in sizes.items() if is_plain_path(path)}

    def take_written(self) -> list[str]:
        """Every file that code has made or changed since this was last asked, caches aside."""
        self._guest.require_own()
        while not self.closed and len(self._written) < MOST_WRITTEN:
            with self._guest.turn():
                page = self._ask(wire.TakeUnreported(), wire.Unreported)
                self._written.update(dict.fromkeys(filter(is_plain_path, page.paths)))
            if not (page.more and page.paths):
                break
        paths = list(self._written)
        for path in paths:  # one by one, as a call on another thread may be adding to them
            self._written.pop(path, None)
        return paths

    def save_files(self, paths: HostPath | Iterable[HostPath], folder: HostPath) -> list[Path]:
        """Copies files out, numbering any name that is taken. Files that are gone are passed over."""
        wanted = [_inside(path) for path in as_list("paths", paths, str, os.PathLike)]
        with self._guest.loan.writing() as is_lent:
            if is_lent:
                return self._guest.files.save(wanted, Path(folder).expanduser())
        with self._guest.turn():
            self._ask(wire.Ping(), wire.Done)  # a death after this raises, as some files would be missing
            return self._guest.files.save(wanted, Path(folder).expanduser())

    def packages(self) -> list[str]:
        """The libraries that a snippet can import: the well-known ones, and those of `packages=`."""
        return list(self.versions())

    def versions(self) -> dict[str, str]:
        """The same libraries, each with its version, or "" if that is not known."""
        with self._guest.look():
            found = self._ask(wire.ListLibraries(), wire.Libraries).versions
        names = sorted(name for name in found if name.isidentifier() and len(name) <= 60)
        return {name: printable(found[name][:40]) for name in names[:100]}

    def variables(self) -> dict[str, str]:
        """The name of each variable in the session, and of its type. Raises OSError if that fails."""
        found = self.call_in_session(helpers.name_variables)
        pairs = found.items() if isinstance(found, dict) else ()
        return {printable(name): printable(str(kind)) for name, kind in pairs}

    def call_isolated(self, function: Callable[..., object], *arguments: object) -> Any:
        """Runs a function of yours in the sandbox, in a new process that no snippet has touched.

        It travels as source, so it imports what it needs, and takes and gives JSON values. It can run no
        host function, and nobody is asked.

        Raises:
            OSError: it failed or met a limit. An OSError of its own keeps its `errno`.
        """
        return helpers.run_helper(self._guest, self.limits, function, arguments, in_session=False)

    def call_in_session(self, function: Callable[..., object], *arguments: object) -> Any:
        """Like `call_isolated`, but beside the variables, which are in `sys.modules["__main__"]`.

        A snippet may have changed the modules that it uses, so its result is only the session's word.
        """
        return helpers.run_helper(self._guest, self.limits, function, arguments, in_session=True)

    def checkpoint(self) -> Mark:
        """Marks the variables and the files as they are now, exactly.

        Raises:
            SandboxError: there are 32 marks already, or the limits leave no room for another.
        """
        with self._guest.turn():
            return history.checkpoint(self._guest, self.limits)

    def rewind(self, mark: Mark) -> None:
        """Goes back, or forward, to a mark, which can be used again. Threads and processes end.

        Raises:
            SandboxError: the mark is gone, or its files do not fit beside the other marks' copies.
        """
        with self._guest.change(Change("a rewind")):
            history.rewind(self._guest, self.limits, mark)

    def save(self, path: HostPath) -> dict[str, str]:
        """Writes the session to one file, atomically. Returns why any variable is not in it.

        Raises:
            SandboxError: the file cannot be written, or saving met a limit. An older file is then whole.
        """
        from .host import archive

        return dict(archive.write_atomically(Path(path).expanduser(), self.save_to).missing)

    @classmethod
    def load(cls, path: HostPath, backend: str = "auto", **options: Any) -> Self:
        """A new sandbox with a saved session in it. Its options come from here alone, never from the file.

        Raises:
            SandboxError: the file is damaged, of a newer format, or larger than the limits.
        """
        from .host import archive, saved

        if options.get("name") and options.get("store"):
            from .state import named

            named.require_free(options["name"], options["store"])
        with archive.opened(Path(path).expanduser()) as (state, blocks):
            if isinstance(limits := options.get("limits") or Limits(), Limits):
                saved.require_room(state, limits)
            return cls(backend, **options)._filled(state, blocks)

    def fork(self, **options: Unpack[SandboxOptions]) -> Self:
        """An independent sandbox that starts from this state, with this one's options but for `options`.

        Raises:
            SandboxError: as for `save` and for a new Sandbox.
        """
        import tempfile

        from .host import archive

        own = self._options.copy()
        if options.keys() & {"backend", "url"}:  # another place, so nothing of this one's comes along
            own |= {"backend": "auto", "url": None, "token": None} if self._remote else {}
            own |= {"backend": "auto", "launcher": None} if options.get("url") else {}
        with tempfile.TemporaryFile() as file:
            archive.write(file, self.save_to)
            with archive.opened(file) as (state, blocks):
                twin = type(self)(**own | options)._filled(state, blocks)
        twin._guest.shared[:0] = self._guest.shared
        return twin

    def save_to(self, blocks: "Blocks") -> "SavedState":
        """Like `save`, for a store of many states. Only blocks that it lacks are put in."""
        with self._guest.turn():
            self._require_no_untold_loss()
            state = self._get_contents().save(blocks)
            self._require_no_untold_loss()  # a server tells of one only now
            return state

    def restore(self, state: "SavedState", blocks: "Blocks") -> dict[str, str]:
        """Replaces every variable and file with what `save_to` kept. Returns why any variable is missing.

        Raises:
            StateDamaged: a block is missing or changed. The session is as it was.
        """
        contents = self._get_contents()
        contents.check(state, blocks)
        with self._guest.turn():
            if keeper := self._guest.keeper:
                keeper.flush()
            with self._guest.change(Change("a restore")):
                try:
                    contents.restore(state, blocks)
                except BaseException:
                    self._guest.is_down = bool(keeper)  # the half of a state must not be stored
                    raise
        return self.missing

    def flush(self) -> None:
        """Waits until every change so far is in the store.

        Raises:
            StoreFull, SandboxError: it is not. The session is still live, and is tried again.
        """
        with self._guest.turn():
            if not self._guest.keeper:
                raise SandboxError("This sandbox has no store. Make it with name= and store=, or use save.")
            self._guest.keeper.flush()

    def take_notes(self) -> list[str]:
        """Gives what the next result would say of a restart or a restore. That result then does not."""
        with self._guest.look():
            return [printable(note) for note in self._guest.take_untold().in_words()]

    def describe_terminal(self) -> str:
        """The policy in words for a model, without the programs that this sandbox lacks. Raises OSError."""
        missing = self.call_isolated(missing_programs, self.policy.programs())
        return self.policy.describe(missing if isinstance(missing, list) else ())

    def describe_functions(self) -> str:
        return "\n".join(f"{f.name}{f.signature}: {f.doc}" for f in self._rules.functions.values())

    def close(self, *, save: bool = True) -> None:
        """Stops any call, and removes the sandbox with all its files. A stored session is saved first.

        Raises:
            StoreFull, SandboxError: it could not be saved, and is still open. `save=False` closes it anyway.
        """
        if self._guest.is_inherited:
            return
        if keeper := self._guest.keeper:
            keeper.close(save)
        self._guest.close()
        self._finish_closing()

    def delete(self) -> None:
        """Closes the sandbox, and removes its session from the store, if it has one."""
        self._guest.require_own()
        if keeper := self._guest.keeper:
            keeper.delete()
        elif self._named:
            self._named.store.delete(self._named.name)
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _hold_name(self, name: str | None, store: "Store | HostPath | None") -> None:
        if name is not None or store is not None:
            from .state import named

            self._named = named.NamedSession(name, store)
            self._after_close.append(self._named.release)

    def _launch(self, backend: str, spec: Spec) -> Connection:
        launcher = self._options["launcher"]
        assert launcher
        return backends.choose(backend, spec, lambda name: Connection(name, spec, launcher))

    def _connect(self, address: "Address", spec: Spec) -> Connection:
        from .host import remote as dealings

        self._remote = server = dealings.Remote(address, spec, self.policy)
        self.limits, self.policy = server.limits, server.policy
        guest = Connection(remote.NAME, dataclasses.replace(spec, limits=self.limits), server.launch)
        guest.withheld = server.withheld
        return guest

    def _wake(self, named: "NamedSession", share: sharing.Share) -> None:
        """Brings the named session back, and leaves in `share` only the files that are new to it."""
        from .state.session import StoredSession

        def write_record() -> None:
            named.write_record(self.restarts)

        StoredSession[Sandbox](named.stored, falls_back=False, after_save=write_record).wake(self)
        if share.items and (changed := named.narrow(share, self.list_files())):
            note = "These have changed on the host since they were shared: " + ", ".join(changed)
            self._guest.untold.add(Untold(notes=[note[:1000]]))

    def _finish_closing(self) -> None:
        if self._worker:
            self._worker.shutdown(wait=False)
        while self._after_close:
            self._after_close.pop()()

    def _get_contents(self) -> "Contents":
        from .host.contents import Contents

        self._contents = self._contents or Contents(self._guest, self.limits)
        return self._contents

    def _require_no_untold_loss(self) -> None:
        """An empty or older session must not replace a good one unnoticed."""
        if self._guest.untold.loss != "none":
            raise SandboxError("The sandbox ended, with its variables and files, since the last call.")

    def _filled(self, state: "SavedState", blocks: "Blocks") -> Self:
        try:
            if self._named and self._named.had_a_state:
                raise self._named.taken()
            with self._guest.change(Change("the loading of a saved session")):
                self._get_contents().restore(state, blocks, keep_files=True)
        except BaseException:
            self.close(save=False)
            raise
        return self

    def _ask(self, request: wire.Message, expected: type[Reply]) -> Reply:
        return self._guest.persist(lambda: self._guest.ask(request, expected))

    def _has(self, path: str) -> bool:
        try:
            self.read_file(path, head=0)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True

    def _copy_in(self, share: sharing.Share) -> list[str]:
        if share.items:
            with self._guest.writing(Change(label_of("the sharing of", ", ".join(share.names)))):
                self._guest.persist(lambda: self._guest.files.copy_in(share.items))
                self._guest.shared += share.items
                if self._named:
                    self._named.note_shared(share, self.restarts)
        self._guest.withheld = sorted({*self.withheld, *share.withheld} - {item.name for item in share.items})
        if left_out := sorted(share.withheld):
            names = printable(", ".join(left_out[:10])) + (
                f" and {len(left_out) - 10} more" * (len(left_out) > 10)
            )
            logging.getLogger("sandcell").warning("Not shared (secrets, special files, links out): %s", names)
        return share.names

    def _call(
        self,
        tool: str,
        text: str,
        timeout: float | None,
        on_output: OnOutput | None,
        on_stream: OnStream | None,
        approve: Approver | None,
        cancel: threading.Event | None,
        stdin: bytes = b"",
    ) -> Result:
        if not isinstance(text, str):
            raise TypeError(f"The input must be text, not {type(text).__name__}.")
        seconds = self.limits.timeout if timeout is None else checked_timeout(timeout)
        if self._remote:
            seconds = min(seconds, self._remote.most_seconds)
        stop = threading.Event()
        cancels, approve = [stop, cancel or stop], approve or self._approve
        call = Call(self._rules, seconds, on_output, approve, cancels, self._written, stdin, on_stream)
        self._about_to_run = self._about_to_run or stop
        try:
            with self._guest.change(Change(label_of(tool, text), "call")):
                try:
                    self._guest.running = stop
                    return call.run(self._guest, tool, text)
                finally:
                    self._guest.running = None
        finally:
            if self._about_to_run is stop:
                self._about_to_run = None

    async def _on_worker(self, method: Callable[..., Result], text: str, options: dict[str, Any]) -> Result:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        self._guest.require_open()
        self._guest.require_no_host_function()  # the one worker may be running its call
        self._worker = self._worker or ThreadPoolExecutor(1, "sandcell")  # one thread keeps the order
        cancel = options["cancel"] = options.get("cancel") or threading.Event()
        context = contextvars.copy_context()
        try:
            return await asyncio.wrap_future(
                self._worker.submit(lambda: context.run(method, text, **options))
            )
        except asyncio.CancelledError:
            cancel.set()
            raise


def _inside(path: HostPath) -> str:
    text = path if isinstance(path, str) else Path(path).as_posix()
    if "\0" in text or len(text) > 4096:
        raise ValueError("The path is too long, or holds a NUL character.")
    return text
