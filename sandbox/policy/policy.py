"""What a user allows. The parser and the rules load on first use, so making a Policy costs nothing."""

import os
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .verdict import JOBS, Verdict

if TYPE_CHECKING:
    from .checker import Checker

FILE_VERSION = 1
EVERYTHING = "*"


class PolicyError(ValueError):
    """A policy, or its file, is mistaken. The message names the key."""


@dataclass(frozen=True, init=False)
class Policy:
    """Which programs the terminal, and snippets' subprocesses, may run. By default: read-only inspection.

    An entry is a program (`"git"`), a program and its first words (`"git log"`), or either with a last
    `*` (`"sed *"`), which lifts the built-in rule for that program's options.

    allow: exactly these, in place of the default list. `["*"]` hands everything to bash, unchecked.
    also: these as well.
    ask: these only after a person's yes. It wins over the other two. It may name host functions too.
    writes: allow `> file` and options that write, and add mkdir, cp, rm and the like to the default list.
    """

    allow: tuple[str, ...] | None
    also: tuple[str, ...]
    ask: tuple[str, ...]
    writes: bool

    def __init__(
        self,
        allow: Iterable[str] | None = None,
        also: Iterable[str] = (),
        ask: Iterable[str] = (),
        writes: bool = False,
    ) -> None:
        if not isinstance(writes, bool):
            raise PolicyError(f"`writes` must be true or false, not {writes!r}")
        object.__setattr__(self, "allow", None if allow is None else _entries("allow", allow))
        object.__setattr__(self, "also", _entries("also", also))
        object.__setattr__(self, "ask", _entries("ask", ask))
        object.__setattr__(self, "writes", writes)
        if EVERYTHING in (self.allow or ()) and self.ask:
            raise PolicyError(
                f'`ask` holds {self.ask[0]!r}, which cannot be enforced when `allow` is ["*"]: nothing is '
                "checked then. Leave one out; approve_all (--approve) asks about every call."
            )

    def asks_about_function(self, name: str) -> bool:
        """Says whether a call of that host function needs a person's yes."""
        return name in self.ask

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Policy":
        """Reads a TOML file whose keys are this class's arguments, and `version`. Raises PolicyError."""
        import tomllib

        try:
            with open(path, encoding="utf-8-sig") as file:
                settings = tomllib.loads(file.read())
            version = settings.pop("version", FILE_VERSION)
            if type(version) is not int or version != FILE_VERSION:
                raise PolicyError(f"`version` is {version!r}, but this release reads version {FILE_VERSION}")
            for key in settings:
                if key not in ("allow", "also", "ask", "writes"):
                    raise PolicyError(
                        f"unknown key {key!r}; the keys are version, allow, also, ask and writes"
                    )
            return cls(**settings)
        except OSError as error:
            raise PolicyError(f"Cannot read the policy file {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise PolicyError(f"The policy file {path} is not UTF-8. Save it as UTF-8.") from None
        except (PolicyError, tomllib.TOMLDecodeError) as error:
            raise PolicyError(f"In the policy file {path}: {error}") from None

    def check(self, command: str) -> Verdict:
        """Judges a bash command line. If any part is refused, all of it is.

        Words that only come when it runs, from a variable or a substitution, are judged then.
        """
        from .judge import judge

        return judge(command, self._checker())

    def check_argv(self, argv: Sequence[str]) -> Verdict:
        """Judges a program and its arguments, which no shell will read."""
        from .judge import judge

        return judge(list(argv), self._checker())

    def programs(self) -> list[str]:
        """The name of each listed program, whether it needs a person's yes or not."""
        entries = checker.entries if (checker := self._checker()) else ()
        return list(dict.fromkeys(entry.split()[0] for entry in (*entries, *self.ask)))

    def describe(self, missing: Container[str] = ()) -> str:
        """What a model needs to know of this policy, which leaves out the programs that are `missing`.

        It has no braces, which prompt templates would read.
        """
        if checker := self._checker():
            return checker.describe(missing)
        return f"All of bash and every installed program work. cd and variables last. {JOBS}"

    def _checker(self) -> "Checker | None":
        from .checker import Checker

        if EVERYTHING in (self.allow or ()):
            return None
        return Checker(self.allow, self.also, self.ask, self.writes)


def _entries(key: str, given: Iterable[str]) -> tuple[str, ...]:
    if isinstance(given, str | dict) or not isinstance(given, Iterable):
        raise PolicyError(f'`{key}` must be a list such as ["ls", "git log"], not {given!r}')
    entries = []
    for entry in given:
        if key == "allow" and entry == EVERYTHING:
            entries.append(entry)
            continue
        words = entry.split() if isinstance(entry, str) else []
        fixed = words[:-1] if words[-1:] == ["*"] else words
        if not fixed or not all(char.isalnum() or char in "_-+./:=@[" for char in "".join(fixed)):
            raise PolicyError(f'`{key}` holds {entry!r}; an entry looks like "git", "git log" or "sed *"')
        if key == "ask" and any(word.startswith("-") for word in fixed):
            raise PolicyError(
                f"`ask` holds {entry!r}, but an option has other spellings that would slip past. "
                f"Name the program ({fixed[0]!r}) or a subcommand."
            )
        entries.append(" ".join(words))
    return tuple(entries)
