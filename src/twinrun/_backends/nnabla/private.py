"""All that twinrun uses of NNabla's insides."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import nnabla as nn
from nnabla import function_bases
from nnabla.core import graph_def
from nnabla.utils import load, load_function

from twinrun._backends.shared.patching import patched


@contextmanager
def factories_replaced(stand_in: object) -> Iterator[None]:
    """Every built-in function is made by `F.Kind(context, ...)` in one of these two modules."""
    with patched(function_bases, "F", stand_in), patched(load_function, "F", stand_in):
        yield


def function_of(entry: Any) -> Callable[..., Any]:
    """Build a function from its entry in a network file."""
    made: Callable[..., Any] = load_function._create_function_instance(
        nn.get_current_context(), entry
    )
    return made


def initializer_of(entry: Any, generator: Any) -> Any:
    return graph_def._create_initializer(entry, generator)


def optimizer_of(entry: Any) -> Any:
    """Build the `solver` and the `scheduler` that NNabla's own trainer would use."""
    return load._create_optimizer(nn.get_current_context(), entry, None)


def generator_of(entry: Any) -> Any:
    return load._get_generator(entry)


@contextmanager
def own_graph_builder() -> Iterator[None]:
    """Use a fresh graph builder: a module's call that fails leaves the global one unusable."""
    with patched(graph_def, "proto_graph_builder", graph_def.ProtoGraphBuilder()):
        yield
