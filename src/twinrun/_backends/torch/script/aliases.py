"""Modules that give back their input, or a view of it, as Identity and Flatten do.

A hook hides from autograd that two tensors share memory, so a later in-place change to one would
leave the other with a stale history. Such an output is made again as the caller's tensor, or a
true view of it, and no gradient is hooked at that call.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from twinrun._backends.torch import arrays, private
from twinrun._backends.torch.script.sums import Sums
from twinrun._judge import limits
from twinrun._judge.distance import is_near

# The tensors that a call was handed in place of its caller's, by identity: each, and the caller's.
Handed = Mapping[int, tuple[Tensor, Tensor]]


def is_as_it_came(output: Tensor, passed: Tensor, original: Tensor) -> bool:
    """Whether an output may be the caller's tensor, being the handed one unchanged.

    `passed` is what the hook has made of it.
    """
    if private.has_hooks(output):
        return False
    if output.requires_grad != original.requires_grad and torch.is_grad_enabled():
        return False
    if passed.untyped_storage() is not output.untyped_storage():
        return False  # the trace's module does more than pass it on
    if original.untyped_storage() is output.untyped_storage():
        return True
    return is_near(arrays.to_array(original), arrays.to_array(output), limits.SAME_TENSOR_UNITS)


def true_view(output: Tensor, handed: Handed, sums: Sums) -> tuple[Tensor, int] | None:
    """The view, and which input it is of. None if the module does more than pass it on."""
    base = output if id(output) in handed else private.base_of(output)
    if base is None or id(base) not in handed or not output.requires_grad:
        return None
    alias, original = handed[id(base)]
    if alias.untyped_storage() is not original.untyped_storage() or not original.requires_grad:
        return None
    if private.version(alias) or private.has_hooks(alias) or private.has_hooks(output):
        return None
    node, bare = output.grad_fn, True
    while node is not alias.grad_fn:
        # A Function may return a view and still change its gradient.
        if node is None or isinstance(node, torch.autograd.function.FunctionCtx):
            return None
        bare &= node.name() == "AliasBackward0"
        node = node.next_functions[0][0]
    if not bare:
        return private.same_view(output, original), id(base)
    view: Tensor = torch.ops.aten.alias(original)
    sums.see_through(view.grad_fn)
    return view, id(base)
