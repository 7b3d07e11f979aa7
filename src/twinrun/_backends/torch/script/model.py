"""A script's model and optimizers, found among all that it has made."""

import os
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor, nn

from twinrun._backends.shared import watching
from twinrun._backends.shared.describing import by_class, schedule
from twinrun._backends.torch import arrays, describe, flags, sharding
from twinrun._backends.torch.job import Job, held_by, tensors_of
from twinrun._backends.torch.script import copies, together
from twinrun._backends.torch.script.object_registry import SCHEDULERS, ObjectRegistry
from twinrun._backends.torch.script.team import Team
from twinrun._backends.torch.script.unseeded import Unseeded
from twinrun._backends.torch.training import kind_of, with_state
from twinrun._case import Case
from twinrun._messages import Message
from twinrun._script import OPTIMIZER, SCALER, SCHEDULER, UNSEEDED, Program, Settings
from twinrun._side import BESIDE, Entry, Hook, Keep, ModelStructure, Plan, Run, Snapshot, Stored

_LIBRARIES = ["torch", "numpy", "transformers", "accelerate", "lightning", "pytorch_lightning"]
_LIBRARIES += ["timm", "peft", "diffusers", "torchvision", "triton"]
_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "MKL_CBWR", "ONEDNN_MAX_CPU_ISA")
# The script owns its step, and twinrun never calls these.
_OWN_STEP = Case(model=lambda: None, batch=lambda step: None, step=lambda *given: None)


def find(
    objects: ObjectRegistry, trains: bool, hooks_beside: bool, called: nn.Module
) -> "Found | None":
    """Find the model: in training what an optimizer works on, else all modules with weights."""
    roots, held = objects.roots(), objects.held()
    is_stage = trains and sharding.is_calling_a_stage() and not hasattr(called, "no_sync")
    if is_stage and held <= {*map(id, called.parameters())}:
        return Found(objects, [called], [], trains)  # the whole model may still be in memory
    chosen = [r for r in roots if not trains or any(id(w) in held for w in r.parameters())]
    others = [root for root in roots if not any(root is c for c in chosen)]
    return Found(objects, chosen, others, trains, hooks_beside) if chosen else None


def is_lazy(module: nn.Module) -> bool:
    """Whether its next call is yet to make some of its weights."""
    return any(map(nn.parameter.is_lazy, nn.Module.parameters(module)))


class _Several(nn.Module):
    """Holds a script's models by the names of their classes, unknown to the census."""

    def __init__(self, roots: list[nn.Module]) -> None:
        nn.Module.__init__.__wrapped__(self)  # type: ignore[attr-defined]
        self._modules.update(by_class(roots))
        self.training = any(root.training for root in roots)


class Found:
    team = Team()

    def __init__(
        self,
        objects: ObjectRegistry,
        roots: list[nn.Module],
        others: list[nn.Module] | None,
        trains: bool,
        hooks_beside: bool = False,
    ) -> None:
        """With None for `others`, nothing outside the model is looked at."""
        self._objects, self.trains = objects, trains
        model = roots[0] if len(roots) == 1 else _Several(roots)
        weights = {id(weight) for weight in model.parameters()}
        optimizers = [
            optimizer
            for optimizer in (objects.optimizers() if trains else ())
            if not weights.isdisjoint(held_by([optimizer]))
        ]
        made = (weight for weight in model.parameters() if not nn.parameter.is_lazy(weight))
        own_type = arrays.main_type(made) or torch.float32
        named = {str(number): optimizer for number, optimizer in enumerate(optimizers)}
        self.job = Job(_OWN_STEP, "the script", model, own_type, named)
        self._others = by_class(others or (), BESIDE)
        self._copies: dict[Entry, Tensor] | None = {} if others is None or not trains else None
        self.unseeded: Unseeded | None = None
        hookable = {
            path: root
            for path, root in self._others.items()
            if not is_lazy(root) and all(map(arrays.is_plain, root.parameters()))
        }
        self.job.beside = hookable if hooks_beside else {}
        self.paths = {id(module): path for path, module in self.job.named_modules().items()}
        self.notes: tuple[Message, ...] = ()

    def is_beside(self, module: nn.Module) -> bool:
        return self.paths.get(id(module), "").startswith(BESIDE)

    @cached_property
    def structure(self) -> ModelStructure:
        model, births = self.job.model, self._objects.births
        described = describe.structure(model, describe.sources(model, births), ())
        return describe.with_beside(described, self.job.beside, births)

    def environment(self) -> Mapping[str, str]:
        device = self.job.device
        found = watching.versions_of(_LIBRARIES)
        found["device"] = device.type
        if device.type == "cuda":
            found["gpu"] = torch.cuda.get_device_name(device)
            found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        found["cpu"] = torch.backends.cpu.get_cpu_capability()
        found |= {name: str(on) for name, on in flags.worth_listing().items()}
        return found | {name: os.environ[name] for name in _VARIABLES if name in os.environ}

    def tensors(self) -> dict[Entry, Tensor]:
        weights = self.job.weights()
        named = (*weights.items(), *self.job.model.named_buffers())
        found = {Entry(name): sharding.local(t) for name, t in named if not nn.parameter.is_lazy(t)}
        for optimizer in self.job.optimizers.values():
            for name, weight in weights.items():
                found |= {Entry(name, s): t for s, t in with_state(weight, optimizer).items() if s}
        return {entry: tensor for entry, tensor in found.items() if arrays.is_plain(tensor)}

    def beside(self) -> dict[Entry, Tensor]:
        """The tensors of the models that no optimizer holds."""
        found = tensors_of(self._others).items()
        return {Entry(name): tensor for name, tensor in found if arrays.is_plain(tensor)}

    def _with_others(self) -> dict[Entry, Tensor]:
        found = self.tensors() | self.beside()
        if self._copies is None:
            self._copies = copies.find(self.job.model, found.values())
        return found | self._copies

    def look_again(self) -> None:
        """The script may have made its lists anew."""
        self._copies = None if self._copies else self._copies

    def state(self, keep: Keep) -> Snapshot:
        return Snapshot({e: keep(arrays.to_array(t)) for e, t in self._with_others().items()})

    def helpers(self) -> Mapping[str, Settings]:
        optimizers = [*self.job.optimizers.values()]
        found: dict[str, Settings] = {OPTIMIZER: {"kind": " and ".join(map(kind_of, optimizers))}}
        groups = {id(group) for optimizer in optimizers for group in optimizer.param_groups}
        schedulers = [
            scheduler
            for scheduler in self._objects.every(SCHEDULERS)
            if any(id(g) in groups for g in getattr(scheduler.optimizer, "param_groups", ()))
        ]
        if schedulers:
            found[SCHEDULER] = schedule(schedulers)
        for scaler in self._objects.every(torch.amp.GradScaler):
            if state := scaler.state_dict():
                found[SCALER] = {name.lstrip("_"): value for name, value in state.items()}
        if self.unseeded and (drawn := self.unseeded.as_step_begins()):
            found[UNSEEDED] = drawn
        return found

    def adopt(self, values: Mapping[Entry, Stored]) -> None:
        tensors, weights = self._with_others(), self.job.weights()
        workers = map(sharding.worker_of, self.job.optimizers.values())
        holders = {key: worker for worker in workers for key in held_by([worker])}
        with torch.inference_mode(False), torch.no_grad():
            for entry, stored in values.items():
                if (tensor := tensors.get(entry)) is not None:
                    if stored.shape != tensor.shape and not tensor.is_complex():
                        continue  # an observer sizes its buffers at its first call
                    with torch.inference_mode(tensor.is_inference()):
                        arrays.write(stored.load(), tensor.data)
                elif (weight := weights.get(entry.name)) is not None and id(weight) in holders:
                    holder = holders[id(weight)]
                    holder.state[weight][entry.slot] = _state_like(stored, weight, holder)

    def stepped(self) -> tuple[set[str], set[str]]:
        optimizers, weights = self.job.optimizers.values(), self.job.weights().items()
        changed, kept = held_by(optimizers), held_by(map(sharding.worker_of, optimizers))
        return {n for n, w in weights if id(w) in changed}, {n for n, w in weights if id(w) in kept}

    def play(
        self, program: Program, state: Snapshot, plan: Plan, hook: Hook, ideal: bool = False
    ) -> Run:
        return together.play(program, state, plan, hook, ideal)


def _state_like(stored: Stored, weight: Tensor, optimizer: torch.optim.Optimizer) -> Tensor:
    values = arrays.new_tensor(stored.load())
    if values.shape == (shard := sharding.local(weight)).shape:
        values = torch.empty_like(shard, dtype=values.dtype, requires_grad=False).copy_(values)
        return sharding.sharded_like(weight, values)
    beside = values.ndim or any(optimizer.defaults.get(key) for key in ("fused", "capturable"))
    return values.to(weight.device) if beside else values
