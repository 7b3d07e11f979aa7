"""Compare what operators give with what their meta or fake kernels declare.

A compiler plans its memory by the declaration. PyTorch's own operators answer only for the results
that leave the function: on the CPU some of their helper outputs are known to differ. Nor do they
answer where a length depends on the values: torch.compile leaves such an operator uncompiled, and
its fake kernel may be a mere placeholder, as that of `pack_padded_sequence` is.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from twinrun._backends.torch import arrays, private, trees
from twinrun._backends.torch.context import RunContext
from twinrun._backends.torch.operators import Arguments, Facts, Keywords
from twinrun._errors import user_traceback
from twinrun._report import Phase
from twinrun._side import Failure

_BUILT_IN = ("aten", "mkldnn", "mkl", "onednn", "quantized")
_ADVICE = "a compiler trusts that declaration: mend the fake kernel, or the real one"


@dataclass(frozen=True)
class _Call:
    operator: private.Operator
    name: str
    args: Arguments
    kwargs: Keywords
    result: Any
    phase: Phase
    path: str | None


class Declared:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._calls: list[_Call] = []
        self.undeclared: list[str] = []

    def add(
        self,
        operator: private.Operator,
        known: Facts,
        args: Arguments,
        kwargs: Keywords,
        result: Any,
    ) -> None:
        call, is_own = self._context.call, operator.namespace == "aten"
        if call and not (is_own and (known.written or not known.computes or private.in_backward())):
            # Aliases, since a later operator may change a tensor's shape in place.
            with private.unobserved():
                found = trees.leaves((args, kwargs, result))
                args, kwargs, result = trees.swap(
                    (args, kwargs, result), {id(t): t.data for _, t, _ in found}
                )
            self._calls.append(
                _Call(operator, known.name, args, kwargs, result, self._context.phase, call.path)
            )

    def flaws(self) -> tuple[Failure, ...]:
        found = []
        for call in self._calls:
            real = trees.leaves(call.result)
            is_own = call.operator.namespace == "aten"
            judged = [
                leaf
                for leaf in real
                if leaf.replaceable
                and (not is_own or arrays.place(leaf.value) in self._context.results)
            ]
            if not judged:
                continue
            try:
                made = private.faked(call.operator, call.args, call.kwargs)
            except Exception as error:
                if not (is_own or private.lacks_fake_kernel(error)):
                    why = user_traceback(error, (private.TORCH_FOLDER,))
                    fails = f"the fake kernel of {call.name} fails where the real one runs: {why}"
                    found.append(Failure(call.phase, call.path, fails))
                elif not is_own:
                    self.undeclared.append(call.name)
                continue
            fake = {slot: tensor for slot, tensor, _ in trees.leaves(made)}
            if is_own and any(not isinstance(n, int) for t in fake.values() for n in t.shape):
                continue
            # PyTorch's compiler knows the layouts of the kernels that come with it.
            with_strides = call.operator.namespace not in _BUILT_IN
            for slot, tensor, _ in judged:
                if text := _mismatch(tensor, fake.get(slot), with_strides):
                    what = f"output {slot} of {call.name}" if slot else f"the output of {call.name}"
                    found.append(Failure(call.phase, call.path, f"{what} {text}\n{_ADVICE}"))
        return tuple(found)


def _mismatch(real: Tensor, fake: Tensor | None, with_strides: bool) -> str | None:
    if fake is None:
        return "is missing from what its fake kernel declares"
    # A length that depends on the values is declared as a symbol.
    lengths = zip(real.shape, fake.shape, strict=False)
    if real.ndim != fake.ndim or any(isinstance(b, int) and a != b for a, b in lengths):
        return f"has shape {list(real.shape)}, and its fake kernel declares {list(fake.shape)}"
    if real.dtype != fake.dtype:
        types = arrays.type_name(real.dtype), arrays.type_name(fake.dtype)
        return f"is {types[0]}, and its fake kernel declares {types[1]}"
    strides = zip(real.shape, real.stride(), fake.stride(), strict=True)
    moved = any(n > 1 and isinstance(b, int) and a != b for n, a, b in strides)
    if with_strides and moved and real.numel():
        return f"has strides {[*real.stride()]}, and its fake kernel declares {[*fake.stride()]}"
    return None
