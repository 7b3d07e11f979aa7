"""Keep the bits of a script's backward pass, although it is hooked and watched.

A hook at a module's input first adds up the module's own uses of it: r + (a + b), where the plain
run has (r + a) + b. The last bits would differ, so the terms are kept and added in the old order.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from twinrun._backends.shared.patching import patched
from twinrun._backends.torch import arrays, private
from twinrun._backends.torch.operators import Arguments, Keywords

_ADDED = "twinrun"
_ADDS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)

# Of PyTorch's 540 differentiable sample operators, these take another formula under a mode.
_SHY = ("ProdBackward", "CumprodBackward", "MaskedFillBackward1")


def _run_unwatched(node: Any, results: Any, given: Any) -> None:
    # Checkpointing hands out a saved tensor only once, and then the watched result must do.
    with private.no_modes(), torch.no_grad(), suppress(CheckpointError):
        plain = node(*given)
        for result, exact in zip(
            results, plain if isinstance(plain, tuple) else [plain], strict=True
        ):
            if result is not None and exact is not None and result.shape == exact.shape:
                result.data.copy_(exact)


def is_hook(node: Any) -> bool:
    if node is None or hasattr(node, "on_gradient"):
        return node is not None
    return node.name() == "AliasBackward0" and _ADDED in node.metadata


def nodes_behind(roots: Iterable[Any]) -> set[Any]:
    """The backward graph from some tensors or gradient edges."""
    waiting = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    found = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [following for following, _ in node.next_functions]
    return found


class Sums:
    def __init__(self) -> None:
        self._terms: dict[Any, list[Tensor]] = defaultdict(list)  # of each hook still to run
        self._latest: tuple[Any, Tensor, list[Tensor]] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        plain = getattr(torch.autograd, private.RUN_BACKWARD)

        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                for node in nodes_behind(roots):
                    if type(node).__name__.startswith(_SHY):
                        stack.enter_context(node.register_hook(partial(_run_unwatched, node)))
                    edges = [
                        (i, to) for i, (to, _) in enumerate(node.next_functions) if is_hook(to)
                    ]
                    if edges:
                        stack.enter_context(node.register_hook(partial(self._gather, edges)))
                        for _, hook in edges:
                            stack.callback(self._terms.pop, hook, None)
                return plain(roots, *args, **kwargs)

        with patched(torch.autograd, private.RUN_BACKWARD, run_backward):
            yield

    def see_through(self, node: Any) -> None:
        """Another node that the plain run lacks, and that hands on its gradient as it is."""

        def leaving(gradients: Any, _: Any) -> None:
            with private.unobserved(), torch.no_grad():
                self.leaving(gradients[0], replaced=False)

        node.metadata[_ADDED] = True
        node.register_hook(leaving)

    def _gather(self, edges: list[tuple[int, Any]], gradients: Any, _: Any) -> None:
        for index, hook in edges:
            if gradients[index] is not None:
                self._terms[hook] += self._terms_of(gradients[index]) or [gradients[index]]

    def _terms_of(self, gradient: Any) -> list[Tensor]:
        node, total, terms = self._latest or (None, None, [])
        return terms if total is gradient and private.running_node() is node else []

    def leaving(self, gradient: Tensor | None, replaced: bool) -> None:
        """The running hook hands on this gradient."""
        node, self._latest = private.running_node(), None
        terms = self._terms.pop(node, [])
        if gradient is None or replaced or len(terms) < 2 or not all(map(arrays.is_plain, terms)):
            return
        # A hook of the script's may have changed the sum.
        if torch.equal(reduce(torch.add, terms), gradient):
            self._latest = node, gradient, terms

    def run(self, operator: private.Operator, args: Arguments, kwargs: Keywords) -> Any:
        if self._latest and operator in _ADDS and (terms := self._terms_of(args[1])):
            return reduce(operator, terms, args[0])
        return operator(*args, **kwargs)
