"""The Sandbox: a Python session and a terminal behind one boundary."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack, cast, overload

from . import backends, interrupts, placement
from .approval import Approver
from .backends.jail import Launcher
from .core import Core
from .errors import SessionNotFound
from .host import helpers, history, mutations, one_off, sharing
from .host.callers import LocalCaller, OnOutput, OnStream
from .host.functions import by_name
from .host.installed import missing_programs
from .host.sharing import HostPath
from .job import Job, list_jobs
from .limits import Limits, input_bytes
from .lists import as_list
from .mark import Mark
from .options import SandboxOptions
from .plan import make_plan
from .policy import Policy
from .result import Completed, FileStat, Result
from .text import printable
from .wire import messages as wire

if TYPE_CHECKING:
    from .host.saved import Blocks, SavedState
    from .network.secrets import Secret
    from .port import Port
    from .state.at_server import SessionAtServer
    from .state.named import NamedSession
    from .state.store import Store
    from .twins import Source


class Sandbox:
    """Starts when it is made. Safe to share between threads: its calls run one at a time.

    It belongs to the process that made it. In a fork of that, every use raises, and `close` does nothing.

    Args:
        backend: "docker", "bubblewrap", "restricted", or "auto" for the first of them that starts.
        files: host files and folders to copy into the workspace. Well-known secrets in a folder stay out.
        project: a folder whose files git tracks or would track are copied to the top of the workspace. What
            it declares is installed, it is imported from that copy, and its tests are allowed.
        exclude: patterns, as in a .gitignore, for what stays out of every shared folder.
        mounts: host files and folders to show there read-only, whatever their size.
        limits: the time, memory, processes, disk and output that the sandbox may use.
        policy: which programs may run, and which programs and host functions need a person's yes.
        image: the Docker image, which needs python3 and bash. It is never pulled.
        runtime: the Docker runtime, such as "runsc".
        imports: modules that the restricted backend allows beyond its own list.
        packages: libraries to fetch on the host and show read-only, such as "polars>=1".
        network: the only hosts that code may connect to, such as "api.example.com", "*.example.org" or
            "db.internal:5432". One with no port means 80 and 443. With none, there is no network.
        secrets: environment variables that hold a placeholder, for which the host puts in a `Secret`'s value.
        audit: a file that gets one JSON line for each call.
        functions: host functions or LangChain tools, which snippets call by name.
        approve: asked about what needs a yes; answers True, False or an edited input.
        approve_all: ask about every call.
        url: a `sandcell serve` to run at, whose policy, limits and packages are ceilings. Or SANDCELL_URL.
        token: that server's. Or SANDCELL_TOKEN.
        launcher: makes the jail. With one, SANDCELL_URL is not looked at.
        name: the session to open, or to make. Each change to it is saved behind the caller.
        store: the folder or `Store` that keeps it. With none, the server does, and clients can share it.
        create: whether to make the named session if there is none.

    Attributes:
        core: what this class wraps. It is for Sandcell's own code, and may change in any release.

    Raises:
        SandboxBusy: the named session is open elsewhere; at a server, only if with other options.
        SessionNotFound: there is no session of that name, and `create` is false.
        StateDamaged: its latest state cannot be read.
        CannotStart: no backend works, or the packages cannot be fetched.
        BadShare: a path cannot be shared.
        AuditFailed: the audit log cannot be written.
        ServerError: the server refuses, or is out of reach.
        TypeError, ValueError: an argument is wrong.
    """

    def __init__(
        self,
        backend: str = "auto",
        *,
        files: HostPath | Iterable[HostPath] = (),
        project: HostPath | None = None,
        exclude: str | Iterable[str] = (),
        mounts: HostPath | Iterable[HostPath] = (),
        limits: Limits | None = None,
        policy: Policy | None = None,
        image: str | None = None,
        runtime: str | None = None,
        imports: Iterable[str] = (),
        packages: Iterable[str] = (),
        network: Iterable[str] | None = None,
        secrets: "Mapping[str, Secret] | None" = None,
        audit: HostPath | None = None,
        functions: Iterable[Any] = (),
        approve: Approver | None = None,
        approve_all: bool = False,
        url: str | None = None,
        token: str | None = None,
        launcher: Launcher | None = None,
        name: str | None = None,
        store: "Store | HostPath | None" = None,
        create: bool = True,
    ) -> None:
        options = SandboxOptions(
            backend=backend,
            files=files,
            project=project,
            exclude=exclude,
            mounts=mounts,
            limits=limits,
            policy=policy,
            image=image,
            runtime=runtime,
            imports=imports,
            packages=packages,
            network=network,
            secrets=secrets,
            audit=audit,
            functions=functions,
            approve=approve,
            approve_all=approve_all,
            url=url,
            token=token,
            launcher=launcher,
        )
        if not create and name is None:
            raise ValueError("create=False needs the name= of a session to open.")
        plan = make_plan(options)
        self._named: NamedSession | None = None
        self._at_server: SessionAtServer | None = None
        name_at_server = name if plan.address and store is None and isinstance(name, str) else None
        try:
            with interrupts.held_back(interrupts.BRIEFLY):  # until there is something to close
                if name_at_server is None and (name is not None or store is not None):
                    from .state import named

                    self._named = named.NamedSession(name, store)
                    if not (create or self._named.existed):
                        raise SessionNotFound(f"{self._named.store.folder} has no session named {name!r}.")
                    plan = self._named.with_installed(plan)
                self.core = Core(plan, name_at_server, create)
                if self._named:
                    self.core.on_close.append(self._named.release)
            self.backend = self.core.backend
            self.limits = self.core.limits
            self.policy = self.core.rules.policy
            if plan.project and plan.share.items:  # a fork has been told
                plan.project.warn_of_packages(self.core.connection, self.limits)
            if self._named:
                self._named.wake(self, plan.share)
            if name_at_server is None:
                self.core.files.copy_in(plan.share)
            else:
                from .state import at_server

                self._at_server = at_server.SessionAtServer(self.core)
                self._at_server.share(plan.share)
        except BaseException:
            if hasattr(self, "core"):
                self.close(save=False)
            elif self._named:
                self._named.release()
            raise

    @property
    def workspace(self) -> str:
        """The working directory's path, as code in the sandbox sees it."""
        return self.core.connection.workspace

    @property
    def closed(self) -> bool:
        return self.core.connection.closed

    @property
    def withheld(self) -> list[str]:
        """The files that were not shared: secrets, special files and links that lead out."""
        return self.core.connection.withheld

    @property
    def missing(self) -> dict[str, str]:
        """The variables that the last restore could not bring, and why."""
        return self.core.connection.missing

    @property
    def revision(self) -> int:
        """Changes with everything that the host does which may change the variables or the files."""
        return self.core.connection.revision

    @functools.cached_property
    def id(self) -> str:
        """A random name for the session. A stored one has the same each time that it is opened."""
        stored = self._named or self._at_server
        return stored.id if stored else os.urandom(16).hex()

    @property
    def restarts(self) -> int:
        """How often the sandbox has ended and been started anew."""
        return self.core.connection.restarts

    def python(
        self,
        code: str,
        *,
        stdin: str | bytes | None = None,
        timeout: float | None = None,
        cpu_seconds: float | None = None,
        on_output: OnOutput | None = None,
        on_stream: OnStream | None = None,
        approve: Approver | None = None,
        cancel: threading.Event | None = None,
        functions: Iterable[Any] = (),
    ) -> Result:
        """Runs a snippet in the session. Ctrl-C, or setting `cancel`, stops it and keeps the session.

        Args:
            stdin: what the snippet and its child processes read from descriptor 0, in this call only.
            timeout: the limit of real time, in place of the sandbox's.
            cpu_seconds: a limit of processor time, beside that.
            functions: host functions for this snippet alone, beside the sandbox's.

        Raises:
            SandboxClosed, SessionLost: the sandbox is closed, or ended and could not be started again.
        """
        caller = LocalCaller(approve, on_output, on_stream)
        return self.core.call(
            "python",
            code,
            caller,
            timeout=timeout,
            cancel=cancel,
            stdin=input_bytes(stdin),
            cpu_seconds=cpu_seconds,
            functions=by_name(as_list("functions", functions)) if functions else None,
        )

    def shell(
        self,
        command: str,
        *,
        stdin: str | bytes | None = None,
        timeout: float | None = None,
        cpu_seconds: float | None = None,
        on_output: OnOutput | None = None,
        on_stream: OnStream | None = None,
        approve: Approver | None = None,
        cancel: threading.Event | None = None,
    ) -> Result:
        """Runs a command as far as the policy allows. Otherwise like `python`."""
        caller = LocalCaller(approve, on_output, on_stream)
        return self.core.call(
            "terminal",
            command,
            caller,
            timeout=timeout,
            cancel=cancel,
            stdin=input_bytes(stdin),
            cpu_seconds=cpu_seconds,
        )

    def run(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: str | bytes | None = None,
        timeout: float | None = None,
        approve: Approver | None = None,
        cancel: threading.Event | None = None,
    ) -> Completed:
        """Runs one command for a program, as `subprocess.run` does, as far as the policy allows.

        It neither sees nor changes the terminal's folder and variables, and its output comes whole, as bytes.

        Args:
            command: bash text, or a program and its arguments, which no shell expands.
            cwd: the folder to start in, in place of the workspace. The policy judges it as a `cd`.
            env: more variables. The policy judges each as an `export`.
        """
        text = one_off.text_of(command, cwd, env or {}, self.workspace)
        return self.core.run_one_off(text, LocalCaller(approve), timeout, cancel, input_bytes(stdin))

    async def apython(self, code: str, **options: Any) -> Result:
        """Like `python`. Calls run in the order made; cancelling one stops it and keeps the session."""
        return await self.core.call_on_worker(self.python, code, options)

    async def ashell(self, command: str, **options: Any) -> Result:
        return await self.core.call_on_worker(self.shell, command, options)

    def start(self, command: str, *, approve: Approver | None = None) -> Job:
        """Starts a command as far as the policy allows, and leaves it running beside later calls.

        For words that are only known as it runs, `approve` is called later, on another thread.

        Raises:
            JobNotStarted: it was refused, or there is no room for it.
        """
        return self.core.start_job(command, LocalCaller(approve))

    def jobs(self) -> list[Job]:
        """The jobs that are running and those that have ended lately, the oldest first."""
        return list_jobs(self.core.connection, self.limits)

    def forward(self, port: int) -> "Port":
        """Shows a server that listens on that port of the sandbox on this machine's loopback, until closed.

        A page that it serves is the sandbox's code, running in your browser.

        Raises:
            UsageError: the backend has no sockets.
        """
        return self.core.forward(port)

    def interrupt(self) -> None:
        """Stops the call in progress, from any thread."""
        self.core.interrupt()

    def reset(self) -> None:
        """Drops the variables and ends every process and job. Files stay."""
        self.core.reset()

    def write_file(self, path: HostPath, data: bytes | str, *, follow_links: bool = False) -> None:
        """Writes all of the file, or else leaves it as it was.

        Raises:
            OSError: the path is outside the workspace, too long or an unfollowed link, or there is no room.
        """
        files = self.core.tree if follow_links else self.core.files
        files.write(path, data.encode() if isinstance(data, str) else data)

    def read_file(self, path: HostPath, *, head: int | None = None, follow_links: bool = False) -> bytes:
        """The file, or its first `head` bytes. Raises OSError unless it is a regular file of the sandbox.

        With `follow_links`, it reads whatever a command could, outside the workspace too.
        """
        if head is not None and head < 0:
            raise ValueError(f"head must not be negative, and is {head}")
        return (self.core.tree if follow_links else self.core.files).read(path, head)

    def stat(self, path: HostPath) -> FileStat:
        """Says what a path leads to. Like the methods below, it follows links, and raises OSError."""
        return self.core.tree.stat(path)

    def exists(self, path: HostPath) -> bool:
        """Says whether a path leads to anything."""
        return self.core.tree.exists(path)

    def list_dir(self, path: HostPath = ".") -> list[FileStat]:
        """Returns a folder's entries, in the order of their names."""
        return self.core.tree.list_dir(path)

    def realpath(self, path: HostPath) -> str:
        """Returns the absolute path with no link in it. Its end need not exist."""
        return self.core.tree.realpath(path)

    def make_dir(self, path: HostPath) -> None:
        """Makes a folder and those above it, unless it is there."""
        self.core.tree.make_dir(path)

    def remove(self, path: HostPath) -> None:
        """Removes a file, a link itself, or a folder with all in it. The workspace is a ValueError."""
        self.core.tree.remove(path)

    def move(self, source: HostPath, target: HostPath) -> None:
        """Moves a file, a link itself or a folder to the path `target`, where it replaces a file or a link.

        Raises:
            IsADirectoryError: `target` is a folder.
            ValueError: `source` is or holds `target` or the workspace.
        """
        self.core.tree.put(source, target, keeps_source=False)

    def copy(self, source: HostPath, target: HostPath) -> None:
        """Like `move`, but `source` stays. The copy has its modes, times and links."""
        self.core.tree.put(source, target, keeps_source=True)

    def add(self, *paths: HostPath, replace: bool = False) -> list[str]:
        """Copies in more files or folders, like `files=`, and returns their names.

        Adding a source again refreshes its copy. Anything else in the way is only replaced with `replace`.

        Raises:
            BadShare: a path cannot be shared, or the sandbox has a different file of that name.
        """
        return self.core.files.add(sharing.as_paths(paths, "add"), replace)

    def list_files(self) -> dict[str, int]:
        """The size of each file in the workspace and the mounts, up to 100,000 of them."""
        return self.core.files.sizes()

    def take_written(self) -> list[str]:
        """Every file that code has made or changed since this was last asked, caches aside."""
        self.core.connection.require_own()
        self.core.files.collect_written()
        return self.core.files.written.take()

    def save_files(self, paths: HostPath | Iterable[HostPath], folder: HostPath) -> list[Path]:
        """Copies files out, numbering any name that is taken. Files that are gone are passed over."""
        wanted = as_list("paths", paths, str, os.PathLike)
        return self.core.files.copy_out(wanted, Path(folder).expanduser())

    def install(self, *packages: str | Iterable[str]) -> dict[str, str]:
        """Adds libraries, like `packages=`, to the running session. No rewind, restore or restart undoes it.

        Variables, threads and marks stay. But if another version is there already, or the files would take
        over a quarter of `disk_mb`, the session moves as for `fork`. It returns why any variable was lost.

        Raises:
            PackageError, ServerError: they cannot be fetched, or the server refuses. Nothing has changed.
            ValueError: one is not a package's name.
        """
        return self.core.install([name for given in packages for name in as_list("packages", given, str)])

    def packages(self) -> list[str]:
        """The libraries that a snippet can import: the well-known ones, and those of `packages=`."""
        return list(self.versions())

    def versions(self) -> dict[str, str]:
        """The same libraries, each with its version, or "" if that is not known."""
        with self.core.connection.look():
            found = self.core.connection.ask_retrying(wire.ListLibraries(), wire.Libraries).versions
        found = {**found, **self.core.connection.live_packages.versions()}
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
        return helpers.run_helper(self.core.connection, self.limits, function, arguments, in_session=False)

    def call_in_session(self, function: Callable[..., object], *arguments: object) -> Any:
        """Like `call_isolated`, but beside the variables, which are in `sys.modules["__main__"]`.

        A snippet may have changed the modules that it uses, so its result is only the session's word.
        """
        return helpers.run_helper(self.core.connection, self.limits, function, arguments, in_session=True)

    def checkpoint(self) -> Mark:
        """Marks the variables and the files as they are now, exactly.

        Raises:
            CheckpointFailed: there are 32 marks already, or the limits leave no room for another.
        """
        with self.core.connection.turn():
            return history.checkpoint(self.core.connection, self.limits)

    def rewind(self, mark: Mark) -> None:
        """Goes back, or forward, to a mark, which can be used again. Threads, processes and jobs end.

        Raises:
            CheckpointFailed: the mark is gone, or its files do not fit beside the other marks' copies.
        """
        with self.core.connection.change(mutations.REWIND):
            history.rewind(self.core.connection, self.limits, mark)

    def save(self, path: HostPath) -> dict[str, str]:
        """Writes the session to one file, atomically. Returns why any variable is not in it.

        Raises:
            SaveFailed: the file cannot be written, or saving met a limit. An older file is then whole.
        """
        from .host import archive

        return dict(archive.write_atomically(Path(path).expanduser(), self.save_to).missing)

    @classmethod
    def load(cls, path: HostPath, backend: str = "auto", **options: Any) -> Self:
        """Makes a sandbox with a saved session in it. Its options come from here alone, never from the file.

        Raises:
            StateDamaged, NewerFormat, LimitExceeded: the file is damaged, too new, or too large.
        """
        from . import twins
        from .host import archive, saved

        if options.get("name") and options.get("store"):
            from .state import named

            named.require_free(options["name"], options["store"])
        with archive.opened(Path(path).expanduser()) as (state, blocks):
            if isinstance(limits := options.get("limits") or Limits(), Limits):
                saved.require_room(state, limits)
            chosen = cast(SandboxOptions, options | {"backend": backend})
            with twins.read_ahead(state, blocks, chosen) as source:
                return cls._from_state(state.libraries, source, chosen)

    @overload
    def fork(self, *, count: None = None, **options: Unpack[SandboxOptions]) -> Self: ...

    @overload
    def fork(self, *, count: int, **options: Unpack[SandboxOptions]) -> list[Self]: ...

    def fork(self, *, count: int | None = None, **options: Unpack[SandboxOptions]) -> Self | list[Self]:
        """Makes an independent sandbox from this state, with this one's options but for `options`.

        With `count`, it returns a list of that many. In each of those, the random generators that nobody
        seeded are seeded afresh. Without it, the one twin draws the same numbers as this sandbox.

        Raises:
            SandboxError: as for `save` and for a new Sandbox. No twin is then left.
        """
        from . import twins

        if count is not None:
            twins.check_count(count, options)
        options = placement.options_for_fork(self.core.options, options)
        with twins.state_of(self.core) as saved:
            start = functools.partial(
                self._from_state, saved[0].libraries, lambda: saved, options, bool(count)
            )
            made = twins.start_all(start, count) if count else [start()]
        for twin in made:
            twin.core.connection.shared[:0] = self.core.connection.shared
        return made if count else made[0]

    def save_to(self, blocks: "Blocks") -> "SavedState":
        """Like `save`, for a store of many states. Only blocks that it lacks are put in."""
        return self.core.save(blocks)

    def restore(self, state: "SavedState", blocks: "Blocks") -> dict[str, str]:
        """Replaces every variable and file with what `save_to` kept. Returns why any variable is missing.

        Raises:
            StateDamaged: a block is missing or changed. The session is as it was.
        """
        self.core.restore(state, blocks)
        return self.missing

    def flush(self) -> None:
        """Waits until every change so far is in the store.

        Raises:
            SaveFailed: it is not. The session is still live, and is tried again.
        """
        (self._at_server or self.core).flush()

    def take_notes(self) -> list[str]:
        """Gives what the next result would say of a restart or a restore. That result then does not."""
        with self.core.connection.look():
            return [printable(note) for note in self.core.connection.take_pending().in_words()]

    def describe_terminal(self) -> str:
        """The policy in words for a model, without the programs that this sandbox lacks. Raises OSError."""
        missing = self.call_isolated(missing_programs, self.policy.programs())
        return self.policy.describe(missing if isinstance(missing, list) else ())

    def describe_network(self) -> str:
        """Returns the hosts that code may reach and the secrets that it may use, in words for a model."""
        return self.core.network.describe()

    def describe_functions(self) -> str:
        """Lists the host functions for a model, with any that a server offers."""
        ours = [function.describe() for function in self.core.rules.functions.values()]
        return "\n".join(ours + (self.core.server.functions if self.core.server else []))

    def close(self, *, save: bool = True) -> None:
        """Stops any call, and removes the sandbox with all its files. A stored session is saved first.

        Raises:
            SaveFailed: it could not be saved, and is still open. `save=False` closes it anyway.
        """
        if save and self._at_server:
            self._at_server.save_before_closing()
        self.core.close(save)

    def delete(self) -> None:
        """Closes the sandbox, and removes its session from the store, if it has one."""
        self.core.connection.require_own()
        if persistence := self.core.connection.persistence:
            persistence.delete()
        elif self._named:
            self._named.store.delete(self._named.name)
        elif self._at_server:
            self.close(save=False)
            self._at_server.delete()
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @classmethod
    def _from_state(
        cls, libraries: Sequence[str], source: "Source", options: SandboxOptions, reseeds: bool = False
    ) -> Self:
        from . import twins

        box = cls(**twins.with_libraries(options, libraries))
        try:
            if not box.core.server:  # its own forks will have libraries of their own
                box.core.options["launcher"] = options.get("launcher") or backends.launch
            if (stored := box._named or box._at_server) and stored.had_a_state:
                raise stored.taken()
            box.core.load(*source(), reseeds)
        except BaseException:
            box.close(save=False)
            raise
        return box
