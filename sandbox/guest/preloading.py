"""Imports modules in a template, and gives each new interpreter random state of its own.

The promise that siblings share no random state rests on this file. It runs before any snippet does.
"""

import contextlib
import gc
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

from ..wire.messages import TemplateConfig
from .interpreter import hooks
from .linux import descriptors, mappings, procfs

_NO_ALLOCATOR_THREAD = "JE_ARROW_MALLOC_CONF"  # a fork loses that thread of pyarrow's anyway


class Unforkable(Exception):
    """A module failed to import, or left a thread, a descriptor or memory that forks must not share."""

    def __init__(self, name: str) -> None:
        self.name = name


class Preloaded:
    """Imports the template's modules, and notes the random generators that they made. Raises Unforkable."""

    def __init__(self, config: TemplateConfig) -> None:
        hooks.set_environment(config)
        sys.argv = [""]
        sys.dont_write_bytecode = True
        os.environ[_NO_ALLOCATOR_THREAD] = "background_thread:false"
        self._generators: list[random.Random] = []
        with hooks.late_bound_os(), self._watching_entropy() as drawn:
            for name in config.preload:
                _import(name)
        del os.environ[_NO_ALLOCATOR_THREAD]
        self._bit_generators = _bit_generators_seeded_from(drawn)
        hooks.load_ahead()
        gc.collect()
        mappings.gather_into_huge_pages()

    def reseed(self) -> None:
        """Seeds the generators anew, but for those that their module gave a fixed seed."""
        for generator in self._generators:
            generator.seed()
        for bits in self._bit_generators:
            bits.__init__()
        if tempfile := sys.modules.get("tempfile"):
            vars(tempfile).update(tempdir=None, _name_sequence=None)

    @contextlib.contextmanager
    def _watching_entropy(self) -> Iterator[set[int]]:
        """Notes each generator that is seeded from the system, and yields the seeds that numpy draws."""
        drawn: set[int] = set()
        seed = random.Random.seed
        draw = os.urandom

        def watched_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._generators = [each for each in self._generators if each is not generator]
            if a is None:
                self._generators.append(generator)
            seed(generator, a, version)

        def watched_draw(size: int) -> bytes:
            drawn.add(int.from_bytes(data := draw(size)))
            return data

        random.Random.seed = watched_seed  # type: ignore[method-assign,assignment]
        vars(random)["_urandom"] = watched_draw  # numpy draws its seeds through `secrets`, which calls this
        try:
            yield drawn
        finally:
            random.Random.seed = seed  # type: ignore[method-assign]
            vars(random)["_urandom"] = draw


def _import(name: str) -> None:
    """Imports a module, and checks that a fork would share nothing of it. Raises Unforkable."""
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
