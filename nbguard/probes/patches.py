"""Changes to other code that can all be taken back, and that never let a probe's fault through."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self.active = True
        self._made: list[tuple[Any, str, object, object]] = []

    def replace(self, owner: Any, name: str, value: object) -> None:
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self._made.append((owner, name, original, value))

    def observe(self, owner: Any, name: str, observer: Callable[..., object], after: bool = False) -> None:
        """Call `observer` with the arguments of each call of `owner.name`, before or after it."""
        original = getattr(owner, name)

        def tell(*args: Any, **kwargs: Any) -> None:
            if self.active:
                with suppress(Exception):
                    observer(*args, **kwargs)

        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            if not after:
                tell(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            if after:
                tell(*args, **kwargs)
            return result

        if isinstance(owner, ModuleType):  # so that it pickles by name, as the original does
            observed.__module__ = owner.__name__
        static = isinstance(vars(owner).get(name), staticmethod)
        self.replace(owner, name, staticmethod(observed) if static else observed)

    def undo(self) -> None:
        """What somebody has since wrapped in turn stays in place, and only passes calls on."""
        self.active = False
        while self._made:
            owner, name, original, value = self._made.pop()
            if vars(owner).get(name) is value:
                delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)


def hide_frame(error: BaseException) -> None:
    """Before a bare `raise`: leave the calling wrapper out of the traceback."""
    if error.__traceback__ and error.__traceback__.tb_next:
        error.__traceback__ = error.__traceback__.tb_next
