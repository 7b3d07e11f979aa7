"""One operator and its inputs, as `Case.from_function` was given them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from twinrun._errors import UsageError

Output = int | str

NO_TRAINING = "a function has no training to save, or to share between ranks"


@dataclass(frozen=True, eq=False)
class Function:
    """Stands as a case's `model`. A framework makes a model and a loss of it."""

    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    outputs: tuple[Output, ...] | None = None
    pinned: tuple[int, ...] = ()
    backward: bool = True
    borrowed: bool = False  # all but the function itself is the reference's

    def __call__(self) -> Callable[..., Any]:
        return self.function

    def batch(self, step: int) -> tuple[Any, None]:
        return self.inputs, None

    def lent_to(self, other: Callable[..., Any]) -> "Function":
        return replace(self, function=other, borrowed=True)


def checked(
    function: Any, inputs: tuple[Any, ...], outputs: Any, pinned: Any, backward: Any
) -> Function:
    if not callable(function):
        raise UsageError(
            f"The function is a {type(function).__name__}. Pass the function itself and then its "
            "inputs, as in Case.from_function(torch.add, x, y)."
        )
    chosen = None if outputs is None else _several(outputs)
    if chosen is not None and not (chosen and all(type(o) in (int, str) for o in chosen)):
        raise UsageError(f"outputs is {outputs!r}. Give positions or names, such as [0, 2].")
    places = _several(pinned)
    if not all(type(place) is int and -len(inputs) <= place < len(inputs) for place in places):
        raise UsageError(
            f"pinned is {pinned!r}. Give positions among the {len(inputs)} inputs, counted from 0."
        )
    if not isinstance(backward, bool):
        raise UsageError(f"backward is {backward!r}. Give True or False.")
    return Function(function, inputs, chosen, tuple(p % len(inputs) for p in places), backward)


def _several(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
