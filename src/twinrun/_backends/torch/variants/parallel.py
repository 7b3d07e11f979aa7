"""Data parallelism: DDP, ZeRO and FSDP2."""

import copy
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from twinrun._backends.shared.parts import Parts
from twinrun._backends.torch import sharding, splitting, versions
from twinrun._backends.torch.job import Job
from twinrun._backends.torch.script.team import Team
from twinrun._backends.torch.variants.on_ranks import WHOLE_AXIS, OnRanks, callable_parts
from twinrun._case import has_backward
from twinrun._errors import CannotRun, NoEffect, Unavailable
from twinrun._messages import Reason
from twinrun._report import count, some
from twinrun._spec import Spec

_MISFIT = re.compile(r"shape|size of|batch_size|for all \d+ classes|broadcast")
_LISTS = nn.Sequential, nn.ModuleList, nn.ModuleDict


class Parallel(OnRanks):
    """Each rank takes its own rows of the batch."""

    options = ("reduction", "axis", "timeout")
    format = "torch"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._parts = Parts(
            number=self.ranks,
            axis=self.number(spec.options.get("axis", "0"), 0, 8),
            summed=self.choice(spec.options.get("reduction", "mean"), ("mean", "sum")) == "sum",
        )
        self._units: list[nn.Module] = []
        self._cut: list[str] = []
        self._called, self._turns = False, itertools.count()

    @property
    def _group(self) -> Any:
        return None if self.mesh is None else self.mesh.get_group(self.mesh_axis)

    def prepare(self, job: Job) -> None:
        # What is said of the batch or the loss to this or to `accumulate` holds for both.
        axis, summed = self._parts.axis or job.parts.axis, self._parts.summed or job.parts.summed
        self._parts, job.parts = (Parts(p.number, axis, summed) for p in (self._parts, job.parts))
        if self._parts.summed and (loss := job.case.loss) and not job.case.step:
            job.case = replace(job.case, loss=lambda *given: loss(*given) * self.ranks)
        self._units = [unit for part in job.stage or [job.model] for unit in callable_parts(part)]
        try:
            for unit in self._units:
                self._wrap(unit, job)
        except (RuntimeError, ValueError, NotImplementedError, AssertionError) as error:
            raise CannotRun(f"{self.engine} says: {error}") from None
        for unit in self._units:
            unit.register_forward_pre_hook(self._note_call)

    def _note_call(self, module: nn.Module, args: Any) -> None:
        self._called = True

    def _wrap(self, unit: nn.Module, job: Job) -> None:
        raise NotImplementedError

    def prepare_optimizers(self, job: Job) -> None:
        """Weights that no wrapper holds, such as a loss's own, are averaged one by one."""
        wrapped = {id(weight) for unit in self._units for weight in unit.parameters()}
        for weight in job.weights().values():
            if id(weight) not in wrapped and weight.requires_grad:
                weight.register_post_accumulate_grad_hook(self._average)

    def _average(self, weight: Tensor) -> None:
        assert weight.grad is not None
        distributed.all_reduce(sharding.local(weight.grad).div_(self.ranks), group=self._group)

    def compiled_parts(self, job: Job) -> list[nn.Module]:
        return self._units

    def own_rows(self, job: Job, batch: Any) -> Any:
        axis = self._parts.axis
        if (size := splitting.batch_size(batch, axis)) % self.ranks or not size:
            other = f", or name the batch's axis, as in {self.name()}:{self.ranks},axis=1"
            raise Unavailable(
                Reason.BATCH_NOT_SPLITTABLE(
                    f"a batch of {size} cannot be split evenly among {count(self.ranks, 'rank')}. "
                    f"Have batch(step) give a multiple of {self.ranks} rows{other * (not axis)}"
                )
            )
        self._cut = splitting.cut_slots(batch, axis)
        parts = [part for part, _ in splitting.split(batch, self._parts)]
        return parts[distributed.get_rank(self._group)]

    def check_step(self) -> None:
        if self._units and not self._called:
            raise CannotRun(
                f"the step never calls the model itself, which {self.engine} "
                "wraps. Call model(...), or return its parts in an nn.ModuleDict"
            )

    def check_failure(self, error: BaseException) -> None:
        """A mask, or a weight for each class, may be as long as the batch by chance."""
        if len(self._cut) > 2 and self.ranks > 1 and _MISFIT.search(str(error)):
            raise Unavailable(
                Reason.BATCH_NOT_SPLITTABLE(
                    f"the batch cannot be split: with {some(self._cut)} cut, the case raises "
                    f"{error!r}\nIf one of those has no rows, give the batch another length."
                )
            ) from None


class DDP(Parallel):
    usage = "ddp:N"
    summary = "on N ranks under DistributedDataParallel, with the gradients all-reduced"
    sweep = "ddp:2"
    engine = "DistributedDataParallel"

    def _wrap(self, unit: nn.Module, job: Job) -> None:
        if not any(weight.requires_grad for weight in unit.parameters()):
            return
        if self.mesh is not None:
            # DistributedDataParallel takes no DTensors, so this is FSDP2 with shards of one rank.
            from torch.distributed.fsdp import fully_shard

            fully_shard(unit, mesh=self.mesh[self.mesh_axis, WHOLE_AXIS])
            job.unsynchronised.append(partial(_without_sync, unit))
            return
        wrapper = nn.parallel.DistributedDataParallel(
            unit, broadcast_buffers=False, find_unused_parameters=has_backward(job.case)
        )
        job.unsynchronised.append(wrapper.no_sync)
        _route(unit, wrapper)

    def between_steps(self, job: Job) -> None:
        with torch.no_grad():
            for buffer in job.model.buffers():
                first = 0 if self.mesh is None else distributed.get_global_rank(self._group, 0)
                distributed.broadcast(contiguous := buffer.contiguous(), first, self._group)
                buffer.copy_(contiguous)


def _route(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Send a model's calls through its wrapper, so that the case keeps its model and its names."""
    kind, inside = type(module), list[bool]()

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if inside or self is not module:
            return kind.__call__(self, *args, **kwargs)
        inside.append(True)
        try:
            return wrapper(*args, **kwargs)
        finally:
            inside.clear()

    names = {"__call__": call, "__module__": kind.__module__}
    module.__class__ = type(kind.__name__, (kind,), names)


class Zero(DDP):
    usage = "zero:N"
    summary = "as ddp:N, but each rank keeps the state of its share of the weights, and updates it"
    sweep = "zero:2"
    engine = "DistributedDataParallel and ZeroRedundancyOptimizer"

    def prepare(self, job: Job) -> None:
        if not (job.case.optimizer or job.case.optimizers):
            raise NoEffect("the case has no optimizer to share out")
        super().prepare(job)

    def wrap_optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        if isinstance(optimizer, torch.optim.LBFGS):
            raise CannotRun("LBFGS needs all the weights at once")
        groups: Any = [dict(group) for group in optimizer.param_groups]
        make: Any = partial(_for_some_weights, optimizer)
        try:
            shared = ZeroRedundancyOptimizer(groups, make, **optimizer.defaults)
        except (ValueError, TypeError) as error:
            raise CannotRun(f"ZeRO says: {error}") from None
        optimizer.param_groups = []  # it is retired, and must not be taken for one of the script's
        return shared


def _for_some_weights(
    optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]], **defaults: Any
) -> torch.optim.Optimizer:
    """A class need not take its own defaults as arguments, so the case's optimizer is copied."""
    wrapped = object.__new__(type(optimizer))
    vars(wrapped).update(vars(optimizer))
    torch.optim.Optimizer.__init__(wrapped, groups, defaults)
    for weight in (weight for group in groups for weight in group["params"]):
        if weight in optimizer.state:
            wrapped.state[weight] = copy.copy(optimizer.state[weight])
    return wrapped


class FSDP(Parallel):
    usage = "fsdp:N"
    summary = "on N ranks under FSDP2, with weights, gradients and the optimizer's state sharded"
    sweep = "fsdp:2"
    engine = "FSDP2"
    format = "dcp"

    def _wrap(self, unit: nn.Module, job: Job) -> None:
        from torch.distributed.fsdp import fully_shard

        if job.device.type == "cpu" and not versions.shards_on_cpu():
            raise CannotRun("FSDP2 needs a GPU before torch 2.7")
        mesh = self.own_mesh(job)
        names = {id(module): path for path, module in job.model.named_modules()}
        for block in (*_blocks(unit), unit):
            fully_shard(block, mesh=mesh)
            block.register_forward_pre_hook(partial(self._in_turn, names[id(block)]), prepend=True)
        unit.register_forward_hook(partial(self._in_turn, "no more blocks"), prepend=True)
        job.unsynchronised.append(partial(_without_sync, unit))

    def _in_turn(self, name: str, *_: Any) -> None:
        """Ranks that call other blocks would silently gather each other's weights."""
        group = 0 if self.mesh is None else distributed.get_global_rank(self._group, 0)
        first = Team().first_offer(f"block {group} {next(self._turns)}", name or "the model")
        if first != (name or "the model"):
            raise CannotRun(
                f"one rank calls {first} where another calls {name}, and FSDP2 "
                "needs them to call the same blocks"
            )

    def compiled_parts(self, job: Job) -> list[nn.Module]:
        """List the blocks to compile, each by itself: the compiler cannot follow FSDP2's hooks."""
        inner = [[m for m in unit.modules() if sharding.is_unit(m)] for unit in self._units]
        return [block for blocks in inner for block in blocks[1:] or blocks]


@contextmanager
def _without_sync(unit: Any) -> Iterator[None]:
    with ExitStack() as stack:
        unit.set_requires_gradient_sync(False)
        stack.callback(unit.set_requires_gradient_sync, True)
        yield


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The items of the outermost lists, less those that share a weight with another module."""

    def items(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_item = isinstance(module, _LISTS) and not isinstance(child, _LISTS[1:])
            yield from callable_parts(child) if is_item else items(child)

    def uses(module: nn.Module) -> list[int]:
        return [id(weight) for _, weight in module.named_parameters(remove_duplicate=False)]

    every = Counter(uses(model))
    counted = ((block, Counter(uses(block))) for block in items(model))
    return [block for block, found in counted if all(every[key] == n for key, n in found.items())]
