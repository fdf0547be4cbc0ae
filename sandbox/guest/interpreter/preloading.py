"""Imports modules in a template, and makes each interpreter as if it had imported them itself."""

import contextlib
import gc
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ...wire.messages import TemplateConfig
from ..linux import descriptors, mappings, procfs
from . import hooks
from .commands import programs
from .rollback import standby

_NO_ALLOCATOR_THREAD = "JE_ARROW_MALLOC_CONF"  # a fork loses that thread of pyarrow's anyway


class Unforkable(Exception):
    def __init__(self, name: str) -> None:
        self.name = name


class Renewal:
    """Making one imports the modules. Raises Unforkable."""

    def __init__(self, config: TemplateConfig) -> None:
        hooks.set_environment(config)
        sys.argv, sys.dont_write_bytecode = [""], True
        os.environ[_NO_ALLOCATOR_THREAD] = "background_thread:false"
        self._generators: list[random.Random] = []
        with _late_bound(*programs.REPLACED, *standby.WAITS), self._watching_entropy() as drawn:
            for name in config.preload:
                _import(name)
        del os.environ[_NO_ALLOCATOR_THREAD]
        self._bit_generators = _bit_generators_seeded_from(drawn)
        hooks.load_ahead()
        gc.collect()
        mappings.gather_into_huge_pages()

    def run(self) -> None:
        """A generator that its module seeded with a number of its own keeps that seed."""
        for generator in self._generators:
            generator.seed()
        for bits in self._bit_generators:
            bits.__init__()
        if tempfile := sys.modules.get("tempfile"):
            vars(tempfile).update(tempdir=None, _name_sequence=None)

    @contextlib.contextmanager
    def _watching_entropy(self) -> Iterator[set[int]]:
        drawn: set[int] = set()
        seed, draw = random.Random.seed, os.urandom

        def watched_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._generators = [each for each in self._generators if each is not generator]
            self._generators += [generator] * (a is None)
            seed(generator, a, version)

        def watched_draw(size: int) -> bytes:
            drawn.add(int.from_bytes(data := draw(size)))
            return data

        # numpy draws its seeds through `secrets`, and so through this name.
        random.Random.seed, random._urandom = watched_seed, watched_draw  # type: ignore[method-assign,assignment,attr-defined]
        try:
            yield drawn
        finally:
            random.Random.seed, random._urandom = seed, draw  # type: ignore[method-assign,attr-defined]


def _import(name: str) -> None:
    before = _open_descriptors()
    try:
        __import__(name)
    except BaseException:  # each sandbox tries again, and can tell why
        raise Unforkable(name) from None
    if not (pid := os.fork()):  # at which OpenBLAS, for one, puts its threads away until it needs them
        os._exit(0)
    os.waitpid(pid, 0)
    gc.collect()
    has_threads = len(os.listdir(f"{procfs.root}/self/task")) > 1
    shares_memory = any(region.writable for region in mappings.shared_regions(os.getpid()))
    if has_threads or shares_memory or _open_descriptors() != before:
        raise Unforkable(name)


def _open_descriptors() -> list[int]:
    return descriptors.Scanner(3).scan()


def _bit_generators_seeded_from(drawn: set[int]) -> list[Any]:
    if not (module := sys.modules.get("numpy.random")):
        return []
    found: list[Any] = [each for each in gc.get_objects() if issubclass(type(each), module.BitGenerator)]
    entropies = (getattr(each.seed_seq, "entropy", None) for each in found)
    return [
        each
        for each, entropy in zip(found, entropies, strict=True)
        if type(entropy) is int and entropy in drawn
    ]


@contextlib.contextmanager
def _late_bound(*names: str) -> Iterator[None]:
    """An interpreter replaces these functions of `os`. A module that keeps one must get the replacement."""

    def following(name: str) -> Callable[..., Any]:
        def call(*arguments: object, **options: object) -> Any:
            now = getattr(os, name)
            return (real[name] if now is call else now)(*arguments, **options)

        return call

    real = {name: getattr(os, name) for name in names}
    vars(os).update({name: following(name) for name in names})
    try:
        yield
    finally:
        vars(os).update(real)
