"""What to run: a case, given as keywords or as a Python file."""

import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeGuard

from twinrun._errors import UsageError, suggest, user_traceback
from twinrun._function import Function, checked
from twinrun._messages import Message, Note

_ARGUMENTS = {
    "model": (),
    "batch": ("step",),
    "loss": ("output", "target"),
    "optimizer": ("params",),
    "optimizers": ("model",),
    "scheduler": ("optimizer",),
    "step": ("model", "batch", "optimizers"),
    "save": ("folder", "model", "optimizers"),
    "load": ("folder", "model", "optimizers"),
}
_NETWORK_FILES = (".nnp", ".nntxt")
_LARGEST_FILE = 16 << 20
_imports = itertools.count()


@dataclass(frozen=True, kw_only=True)
class Case:
    """How to build, feed and train one network. Only `model` and `batch` are required.

    Args:
        model: Builds the model.
        batch: Takes a step's number, and gives `(inputs, target)`.
        loss: Takes the model's output and the target. Without it or `step`, only forward runs.
        optimizer: Takes the model's parameters, and gives an optimizer.
        optimizers: Takes the model, and gives several, in place of `optimizer`.
        scheduler: Takes an optimizer, and gives its scheduler.
        step: Takes the model, the batch and the optimizers, and runs a whole training step.
        save: Takes a folder, the model and the optimizers, and writes a checkpoint there.
        load: Takes the same, and reads that checkpoint.
        mode: "train" or "eval".
        precision: "float16" or "bfloat16", if `model` gives a black box that works in that type.
    """

    model: Callable[[], Any]
    batch: Callable[[int], Any]
    loss: Callable[[Any, Any], Any] | None = None
    optimizer: Callable[[Any], Any] | None = None
    optimizers: Callable[[Any], Any] | None = None
    scheduler: Callable[[Any], Any] | None = None
    step: Callable[[Any, Any, Any], Any] | None = None
    save: Callable[..., Any] | None = None
    load: Callable[..., Any] | None = None
    mode: str | None = None
    precision: str | None = None

    def __post_init__(self) -> None:
        for name in _ARGUMENTS:
            if getattr(self, name) is not None or name in ("model", "batch"):
                _check_function(name, getattr(self, name))
        if self.mode not in (None, "train", "eval"):
            raise UsageError(
                f'mode is {self.mode!r}. Set it to "train" or "eval", or leave it out.'
            )
        if self.optimizer and self.optimizers:
            raise UsageError("both optimizer(params) and optimizers(model) are defined. Keep one.")
        optimizes = self.optimizer or self.optimizers
        if self.scheduler and not optimizes:
            raise UsageError("there is a scheduler but no optimizer. Add optimizer(params).")
        if optimizes and not has_backward(self):
            raise UsageError(
                "there is an optimizer but nothing to optimize. "
                "Add loss(output, target) or step(model, batch, optimizers)."
            )

    @classmethod
    def from_function(
        cls,
        function: Callable[..., Any],
        /,
        *inputs: Any,
        outputs: int | str | Iterable[int | str] | None = None,
        pinned: int | Iterable[int] = (),
        backward: bool = True,
    ) -> "Case":
        """A case of one operator. A seeded random cotangent drives its backward pass.

        Args:
            function: Written in PyTorch or in NumPy, or a module. It may work in place.
            inputs: Its arguments. Those with `requires_grad` get gradients, or else every float.
            outputs: Which of its outputs to check, by position or name. By default all.
            pinned: Positions of inputs whose device, type and layout no variant may change.
            backward: False checks the forward pass alone.
        """
        given = checked(function, inputs, outputs, pinned, backward)
        return cls(model=given, batch=given.batch)


def function_of(case: object) -> Function | None:
    return case.model if isinstance(case, Case) and isinstance(case.model, Function) else None


def has_backward(case: Case) -> bool:
    return case.loss is not None or case.step is not None


def _signature(name: str) -> str:
    return f"{name}({', '.join(_ARGUMENTS[name])})"


def _check_function(name: str, function: object) -> None:
    built = name == "model" and not isinstance(function, type) and hasattr(function, "parameters")
    if built or not callable(function):
        raise UsageError(
            f"{name} is a {type(function).__name__}, not a function. "
            f"Define {_signature(name)} and have it return the value."
        )
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return  # a builtin that does not tell
    try:
        signature.bind(*_ARGUMENTS[name])
    except TypeError:
        plain = ", ".join(signature.parameters)
        raise UsageError(
            f"{name}({plain}) takes the wrong arguments. Define it as {_signature(name)}."
        ) from None


def import_case(path: Path) -> tuple[Case, list[Message], dict[str, Any]]:
    """Run a case file. Also gives notes on names in it that look misspelt, and all its names."""
    check_file(path)
    source = _source(path)
    module = types.ModuleType(f"_twinrun_case_{next(_imports)}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module  # dataclasses and pickle look their classes up here
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"{path} does not import. Mend it so that `python {path}` runs, and keep any script "
            f'part under `if __name__ == "__main__":`.\n{user_traceback(error)}'
        ) from None
    finally:
        sys.argv = arguments
    return *_case_in(path, vars(module)), vars(module)


def is_model_file(case: object) -> TypeGuard[Path]:
    return isinstance(case, Path) and case.suffix.lower() == ".onnx"


def is_engine_file(case: object) -> TypeGuard[Path]:
    """A model that only OpenVINO or llama.cpp runs. It can be a candidate, and no case."""
    return isinstance(case, Path) and case.suffix.lower() in (".xml", ".gguf")


def is_network_file(case: object) -> TypeGuard[Path]:
    """A model that its own framework runs like a Python case."""
    return isinstance(case, Path) and case.suffix.lower() in _NETWORK_FILES


def check_file(path: Path) -> None:
    """Say why a file cannot be a case, before anything runs."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name the case's .py file, or a model file.")
    if not path.exists():
        others = (other.name for other in path.parent.glob("*") if other.suffix == path.suffix)
        raise UsageError(f"{path}: no such file.{suggest(path.name, others) or ' Check the path.'}")
    if not (is_model_file(path) or is_network_file(path) or is_engine_file(path)):
        _source(path)


def _source(path: Path) -> bytes:
    if path.suffix.lower() != ".py":
        raise UsageError(
            f"{path} is not a Python file or a model. A case is a .py file that defines "
            "model() and batch(step), or an .onnx, .nnp or .nntxt file."
        )
    if path.stat().st_size > _LARGEST_FILE:
        raise UsageError(
            f"{path} is over {_LARGEST_FILE >> 20} MB, the limit for a case file. "
            "Load large data from a file of its own."
        )
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    if b"\0" in source:
        raise UsageError(f"{path} is binary or UTF-16, which Python cannot run. Save it as UTF-8.")
    return source


def _case_in(path: Path, names: dict[str, Any]) -> tuple[Case, list[Message]]:
    known = [field.name for field in fields(Case)]
    given = {name: names[name] for name in known if names.get(name) is not None}
    for name in ("save", "load"):
        # `from json import load` is not the case's checkpoint code.
        if getattr(given.get(name), "__module__", None) != names["__name__"]:
            given.pop(name, None)
    ready = [value for value in names.values() if isinstance(value, Case)]
    if len(ready) == 1 and not {"model", "batch"} <= given.keys():
        return ready[0], []

    functions = [
        name
        for name, value in names.items()
        if inspect.isfunction(value) and value.__module__ == names["__name__"] and name not in known
    ]
    for name in ("model", "batch"):
        if name not in given:
            near = _look_alike(name, functions)
            fix = f"Rename {near}() to {name}(), or add one." if near else "Add one."
            raise UsageError(f"{path} has no function {_signature(name)}. {fix}")
    try:
        case = Case(**given)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    absent = [] if has_backward(case) else ["loss", "step"]
    absent += [] if case.optimizer or case.optimizers else ["optimizer"]
    absent += [] if case.scheduler else ["scheduler"]
    notes = [
        Note.CASE_ADVICE(
            f"{path} defines {near}(), which twinrun does not call; the name it looks for is {name}"
        )
        for name in absent
        if (near := _look_alike(name, functions))
    ]
    return case, notes


def _look_alike(name: str, others: list[str]) -> str | None:
    return next((o for o in others if name in o.lower().split("_") or suggest(o, [name])), None)
