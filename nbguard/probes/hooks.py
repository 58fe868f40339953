"""What a hook may use of its probe, and the import hook that installs it as soon as its library has loaded."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, Protocol

from ..errors import contained
from ..trace.spool import Spool
from .patches import Patches, hide_frame, skipped_by_warnings
from .reach import Scope
from .sampler import Sampler


class TrainerStop:
    """A request for a Trainer to checkpoint and stop at its next step. It is met once."""

    def __init__(self) -> None:
        self._state = "unasked"

    def ask(self) -> None:
        self._state = "asked" if self._state == "unasked" else self._state

    def take(self) -> bool:
        asked = self._state == "asked"
        self._state = "met" if asked else self._state
        return asked

    def reset(self) -> None:
        self._state = "unasked"


class Patching(Protocol):
    """A probe, awake or dormant."""

    spool: Spool
    patches: Patches


class Hooked(Patching, Protocol):
    sampler: Sampler
    trainer_stop: TrainerStop
    was_forked: bool
    is_asleep: bool
    is_introduced: bool
    role: str | None
    failures: int

    def write(self, kind: str, **fields: object) -> None: ...
    def note(self, settings: Mapping[str, object]) -> bool: ...
    def note_holders(self, namespace: Mapping[str, object]) -> None: ...
    def note_compile(self, compiler: str) -> None: ...
    def expect(self, scopes: Iterable[Scope], trace: bool = True) -> None: ...


class ImportWatcher:
    """Stands just before Python's own path finder, and changes nothing about what that finds."""

    def __init__(self, wanted: Collection[str], on_import: Callable[[], None]) -> None:
        self._wanted, self._on_import = wanted, on_import

    def install(self) -> None:
        finders: list[Any] = sys.meta_path
        finders.insert(next((place for place, finder in enumerate(finders) if finder is PathFinder), 0), self)

    def remove(self) -> None:
        self._wanted = ()
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self._wanted else None
        if spec and type(spec.loader) is SourceFileLoader:  # made for this module alone
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        @skipped_by_warnings
        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            try:
                loader.exec_module(module)
            except BaseException as error:
                hide_frame(error)
                raise
            with contained("hook a library"):
                self._on_import()

        loader.exec_module = exec_module
