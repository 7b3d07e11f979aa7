"""Pipeline parallelism, on torch.distributed.pipelining.

Every stage runs the model's own forward pass, so that masks and positions reach its blocks as they
always do. The other stages' blocks are stood in for. Weights outside the blocks are on every stage,
and their gradients are added up, which is right for tied weights too.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from twinrun._backends.shared.patching import patched
from twinrun._backends.torch import flags, sharding, splitting, trees
from twinrun._backends.torch.job import Job
from twinrun._backends.torch.stepping import call_model
from twinrun._backends.torch.variants.on_ranks import OnRanks
from twinrun._errors import CannotRun
from twinrun._spec import Spec

_SCHEDULES = {"gpipe": "ScheduleGPipe", "1f1b": "Schedule1F1B"}
_NO_CHAIN = "its blocks do not hand one float tensor from each to the next, and to nothing else"


class _Leaves(BaseException):
    """Ends a forward pass where the next stage takes over."""


class _Elsewhere(nn.Module):
    """Stands in for a block of another stage, and is never hooked."""

    def __init__(self, block: nn.Module, instead: Callable[[Any], Any]) -> None:
        super().__init__()
        vars(self).update({k: v for k, v in vars(block).items() if isinstance(v, str | int)})
        self._instead = instead

    def __call__(self, hidden: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._instead(hidden)


class _Stage(nn.Module):
    def __init__(self, model: nn.Module, forward: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.forward = model, forward


class Pipeline(OnRanks):
    usage = "pp:N"
    summary = "on N ranks as a pipeline, each with a stretch of the model's longest list of blocks"
    options = ("schedule", "reduction", "timeout")
    sweep = "pp:2"
    engine = "torch.distributed.pipelining"
    mesh_axis = "pp"
    needs_nccl = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._schedule = _SCHEDULES[self.choice(spec.options.get("schedule", "gpipe"), _SCHEDULES)]
        self._summed = self.choice(spec.options.get("reduction", "mean"), ("mean", "sum")) == "sum"
        self._received: Tensor | None = None

    def prepare(self, job: Job) -> None:
        if job.case.step or not job.case.loss:
            raise CannotRun(
                "a pipeline trains by its own schedule, so it needs a loss and no step()"
            )
        mesh = self.own_mesh(job)
        self._group, self._index = mesh.get_group(), mesh.get_local_rank()
        holder = self._longest_list(job.model)
        names = [*holder._modules]
        heavy = [number for number, block in enumerate(holder) if [*block.parameters()]]
        starts = [heavy[len(heavy) * stage // self.ranks] for stage in range(1, self.ranks)]
        self._hidden = self._probe(job, holder, starts)
        first, end = [0, *starts, len(names)][self._index : self._index + 2]
        job.stage = [holder[number] for number in range(first, end)]
        for number, name in enumerate(names):
            if not first <= number < end:
                holder._modules[name] = _Elsewhere(holder[number], self._instead(number, first))
        job.parts = replace(job.parts, summed=job.parts.summed or self._summed)
        job.schedule = partial(self._step, job)

    def _longest_list(self, model: nn.Module) -> Any:
        lists = [
            module
            for module in model.modules()
            if isinstance(module, nn.ModuleList | nn.Sequential)
            if sum(bool([*block.parameters()]) for block in module) >= self.ranks
        ]
        if not lists:
            raise CannotRun(f"the model has no list of {self.ranks} blocks with weights")
        return max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()))

    def _instead(self, number: int, first: int) -> Callable[[Any], Any]:
        def leave(hidden: Any) -> Any:
            raise _Leaves(hidden)

        return (
            leave
            if number > first
            else lambda hidden: self._received if number == first - 1 else hidden
        )

    def _probe(self, job: Job, holder: Any, starts: list[int]) -> list[Tensor]:
        """Give what enters each later stage, once it is known that nothing else does."""
        entered: dict[int, list[Any]] = {start: [] for start in starts}
        with _trial(job) as run:
            with ExitStack() as stack:
                for start, found in entered.items():
                    note = partial(lambda found, _, args: found.extend(args[:1]), found)
                    stack.enter_context(holder[start].register_forward_pre_hook(note))
                whole = run()
            for start, found in entered.items():
                if len(found) != 1 or not (
                    torch.is_tensor(found[0]) and found[0].is_floating_point()
                ):
                    raise CannotRun(_NO_CHAIN)
                self._received = found[0]
                blocks = dict(holder._modules)
                for number, name in enumerate([*blocks][:start]):
                    blocks[name] = _Elsewhere(blocks[name], self._instead(number, start))
                with patched(holder, "_modules", blocks):
                    try:
                        is_same = all(map(torch.equal, whole, run()))
                    except Exception:
                        is_same = False
                if not is_same:
                    raise CannotRun(_NO_CHAIN)
        return [found[0] for found in entered.values()]

    def _step(self, job: Job, batch: Any) -> list[Tensor]:
        from torch.distributed import pipelining

        count = job.parts.number if job.parts.number > 1 else self.ranks
        size = splitting.batch_size(batch, 0)
        if size % count or job.parts.axis:
            raise CannotRun(
                f"a batch of {size} rows cannot be split into {count} equal microbatches"
            )
        parts = (part for part, _ in splitting.split(batch, replace(job.parts, number=count)))
        index, is_last = self._index, self._index == self.ranks - 1
        hidden = (h.new_empty(size // count, *h.shape[1:]).requires_grad_() for h in self._hidden)
        signal = torch.zeros(1, device=job.device)  # the first stage takes its rows by itself
        between = [signal, *hidden, signal.clone().requires_grad_()]

        def forward(received: Tensor) -> Tensor:
            self._received, (inputs, target) = received, next(parts)
            try:
                output = (job.call or call_model)(job.model, inputs)
            except _Leaves as leaving:
                result: Tensor = leaving.args[0]
                if result.shape != between[index + 1].shape:
                    raise CannotRun(
                        "a pipeline needs batches of one shape, with rows first"
                    ) from None
                return result.contiguous()
            assert job.case.loss
            loss: Tensor = job.case.loss(output, target)
            return loss.float().reshape(1)

        stage = pipelining.PipelineStage(
            _Stage(job.model, forward),
            index,
            self.ranks,
            job.device,
            between[index],
            between[index + 1],
            group=self._group,
        )
        schedule = getattr(pipelining, self._schedule)(
            stage, count, lambda loss, _: loss.sum(), scale_grads=not job.parts.summed
        )
        losses: list[Tensor] = []
        signals = signal.repeat(count)
        schedule.step(
            *[signals][: not index], **{"target": signals, "losses": losses} if is_last else {}
        )
        self._add_up_gradients(job)
        return [loss.detach() for loss in losses]

    def _add_up_gradients(self, job: Job) -> None:
        staged = {id(weight) for block in job.stage for weight in block.parameters()}
        shared = [w for w in job.weights().values() if id(w) not in staged and w.requires_grad]
        learns = torch.tensor([w.grad is not None for w in shared], device=job.device).int()
        distributed.all_reduce(learns, group=self._group)
        for weight in (w for w, stages in zip(shared, learns.tolist(), strict=True) if stages):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            distributed.all_reduce(sharding.local(weight.grad), group=self._group)


@contextmanager
def _trial(job: Job) -> Iterator[Callable[[], list[Tensor]]]:
    """Give a function that runs the whole model on a batch, and leaves no trace."""
    modes = {module: module.training for module in job.model.modules()}
    with flags.generators_kept(), torch.no_grad():
        batch = job.case.batch(0)
        inputs = trees.copied(batch[0], {id(t): job.converted(t) for t in trees.tensors(batch[0])})
        job.model.eval()
        try:
            yield lambda: [t for _, t, _ in trees.leaves(call_model(job.model, inputs))]
        finally:
            for module, training in modes.items():
                module.training = training
