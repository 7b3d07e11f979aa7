"""The usual ways to save a job's training, each as its library's manual has it."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model, save_model

from twinrun._backends.torch import flags, sharding
from twinrun._backends.torch.job import Job
from twinrun._backends.torch.script.team import Team


@dataclass(frozen=True)
class Format:
    words: str
    save: Callable[[Path, Job], object]
    load: Callable[[Path, Job], object]


def _read(path: Path) -> Any:
    return torch.load(path, weights_only=False)  # this check wrote it a moment ago


def _save_optimizers(folder: Path, job: Job) -> None:
    for optimizer in job.optimizers.values():
        getattr(optimizer, "consolidate_state_dict", lambda: None)()
    if not Team().rank:
        states = {name: optimizer.state_dict() for name, optimizer in job.optimizers.items()}
        torch.save(states, folder / "optim.pt")


def _saves_model(job: Job) -> bool:
    if any(map(sharding.is_sharded, job.model.parameters())):
        raise ValueError("a sharded model needs format=dcp, or the case's own save() and load()")
    return not Team().rank


def _load_optimizers(folder: Path, job: Job) -> None:
    for name, state in _read(folder / "optim.pt").items():
        job.optimizers[name].load_state_dict(state)


def _save_torch(folder: Path, job: Job) -> None:
    if _saves_model(job):
        torch.save(job.model.state_dict(), folder / "model.pt")
    _save_optimizers(folder, job)


def _load_torch(folder: Path, job: Job) -> None:
    job.model.load_state_dict(_read(folder / "model.pt"))
    _load_optimizers(folder, job)


def _save_safetensors(folder: Path, job: Job) -> None:
    if _saves_model(job):
        save_model(job.model, str(folder / "model.safetensors"))
    _save_optimizers(folder, job)


def _load_safetensors(folder: Path, job: Job) -> None:
    load_model(job.model, folder / "model.safetensors")
    _load_optimizers(folder, job)


def _distributed(folder: Path, job: Job, loading: bool) -> None:
    from torch.distributed.checkpoint import state_dict, state_dict_loader, state_dict_saver

    optimizers = [*job.optimizers.values()]
    if any(sharding.worker_of(optimizer) is not optimizer for optimizer in optimizers):
        raise ValueError("ZeroRedundancyOptimizer needs format=torch or format=safetensors")
    model, optimizer = state_dict.get_state_dict(job.model, optimizers)
    state: dict[str, Any] = {"model": model, "optimizer": optimizer}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it runs in one process
        run: Any = state_dict_loader.load if loading else state_dict_saver.save
        run(state, checkpoint_id=folder / "dcp")
    if loading:
        state_dict.set_state_dict(
            job.model,
            optimizers,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )


def _own(name: str) -> Callable[[Path, Job], object]:
    return lambda folder, job: getattr(job.case, name)(folder, job.model, dict(job.optimizers))


FORMATS = {
    "torch": Format("torch.save", _save_torch, _load_torch),
    "safetensors": Format("safetensors", _save_safetensors, _load_safetensors),
    "dcp": Format(
        "torch.distributed.checkpoint",
        lambda folder, job: _distributed(folder, job, loading=False),
        lambda folder, job: _distributed(folder, job, loading=True),
    ),
    "own": Format("the case's own save() and load()", _own("save"), _own("load")),
}


def _rest(folder: Path, rank: int) -> Path:
    return folder / f"training-{rank}.pt"


def save_rest(folder: Path, helpers: Sequence[Any]) -> None:
    """Schedulers, gradient scalers and the global generators."""
    states = [helper.state_dict() for helper in helpers]
    torch.save(
        {"helpers": states, "generators": flags.generator_states()}, _rest(folder, Team().rank)
    )


def load_rest(folder: Path, helpers: Sequence[Any], generators_only: bool = False) -> None:
    path = _rest(folder, Team().rank)
    rest = _read(path if path.exists() else _rest(folder, 0))
    for helper, state in () if generators_only else zip(helpers, rest["helpers"], strict=False):
        helper.load_state_dict(state)
    flags.set_generator_states(rest["generators"])
