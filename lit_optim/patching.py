"""Wrapping an object's methods for a while, where Lightning has no hook."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class _Wrapper:
    inner: Callable[..., Any]
    around: Callable[..., Any] | None
    shadows_class: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.inner(*args, **kwargs)
        return self.around(self.inner, *args, **kwargs)


class Patches:
    """One callback's wrappers. Callbacks may wrap the same method, and undo in any order."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, _Wrapper]] = []

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`owner.name(...)` becomes `around(original, ...)`."""
        wrapper = _Wrapper(getattr(owner, name), around, name not in vars(owner))
        setattr(owner, name, wrapper)
        self._made.append((owner, name, wrapper))

    def notify(
        self,
        owner: Any,
        name: str,
        before: Callable[[], Any] = lambda: None,
        after: Callable[[], Any] = lambda: None,
    ) -> None:
        def around(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            before()
            result = inner(*args, **kwargs)
            after()
            return result

        self.wrap(owner, name, around)

    def undo(self) -> None:
        while self._made:
            owner, name, wrapper = self._made.pop()
            wrapper.around = None
            while isinstance(top := vars(owner).get(name), _Wrapper) and top.around is None:
                if top.shadows_class:
                    delattr(owner, name)
                else:
                    setattr(owner, name, top.inner)
