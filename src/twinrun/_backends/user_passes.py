"""A user's own list of passes: functions that take a graph, and change it or return a new one."""

import importlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from twinrun._backends.settings import Settings
from twinrun._errors import NoEffect, UsageError, suggest, user_traceback
from twinrun._graph import Pass
from twinrun._report import some

G = TypeVar("G")


class PassesSettings(Settings):
    usage = "passes[:LIST]"
    summary = "through your own list of functions on an FX graph or an ONNX model"
    hooked, opaque = False, True
    options = ("off",)

    def functions(self, names: Mapping[str, Any], folder: str = "") -> Sequence[Any]:
        """The list that was handed over, or one among the case file's `names`, or in a module."""
        if self.spec.functions is not None:
            return self.spec.functions
        module, _, name = (self.spec.argument or "passes").rpartition(".")
        names = vars(self._import(module, folder)) if module else names
        if name not in names:
            raise UsageError(
                f"{self.text!r}: {module or 'the case'} has no list "
                f"{name!r}.{suggest(name, names)} "
                "Write passes:LIST for a list in the case file, or passes:MODULE.LIST."
            )
        found = names[name]
        if not isinstance(found, list | tuple) or not all(map(callable, found)):
            raise UsageError(f"{self.text!r}: {name} is not a list of functions. Make it one.")
        return found

    def _import(self, module: str, folder: str) -> Any:
        path = list(sys.path)
        sys.path[:0] = [os.getcwd(), os.path.abspath(folder)]
        try:
            return importlib.import_module(module)
        except Exception as error:
            raise UsageError(
                f"{self.text!r}: {module} does not import.\n{user_traceback(error)}"
            ) from None
        finally:
            sys.path[:] = path


class UserPasses(Generic[G]):
    """`accept` turns what a pass returned into a graph. `summary` is equal for equal graphs."""

    def __init__(
        self,
        functions: Iterable[Callable[[G], Any]],
        accept: Callable[[Any], G | None],
        summary: Callable[[G], object],
    ) -> None:
        self._accept, self._summary = accept, summary
        self._functions: dict[str, Callable[[G], Any]] = {}
        self._fired: set[str] = set()
        self._left_out: set[str] = set()
        seen: Counter[str] = Counter()
        for function in functions:
            inner = getattr(function, "func", function)
            name = getattr(inner, "__name__", type(inner).__name__)
            seen[name] += 1
            self._functions[name if seen[name] == 1 else f"{name}#{seen[name]}"] = function

    @property
    def names(self) -> list[str]:
        return list(self._functions)

    def apply(self, graph: G, off: Collection[str]) -> G:
        """Changes `graph`."""
        for name, function in self._functions.items():
            if name in off:
                self._left_out.add(name)
                continue
            before, returned = self._summary(graph), function(graph)
            # None, or a flag or a count of changes, means that the pass worked in place.
            made = self._accept(graph if isinstance(returned, int | None) else returned)
            if made is None:
                raise UsageError(
                    f"The pass {name} returned a {type(returned).__name__}. "
                    "Return the graph that it was given, a new one, or None."
                )
            graph = made
            if self._summary(graph) != before:
                self._fired.add(name)
        return graph

    def passes(self) -> list[Pass]:
        return [Pass(name, name in self._fired, "your own") for name in self._functions]

    def evidence(self) -> str:
        if not self._fired and self._left_out:
            return f"the list ran without {some(sorted(self._left_out))}"
        if not self._fired:
            raise NoEffect("no pass of the list changed the graph")
        return f"the graph was changed by {some(n for n in self._functions if n in self._fired)}"

    def advice(self, passes: Sequence[str]) -> list[str]:
        user_names = [name for name in passes if name in self._functions]
        if not user_names:
            return []
        noun = "pass" if len(user_names) == 1 else "passes"
        return [f"without your {noun} {' and '.join(user_names)}, the two agree"]


def check_known(text: str, off: Iterable[str], known: Collection[str]) -> None:
    for name in off:
        if name not in known:
            raise UsageError(
                f"{text!r}: there is no pass {name!r}.{suggest(name, known)} "
                "`twinrun passes CASE VARIANT` lists them."
            )
