"""Run by `python -m`, under record or replay, with the file of an order and a role."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from twinrun._backends.shared.cases import STEP_STREAM, seed_for
from twinrun._backends.torch import flags, private, sharding, stepping, trees, variants
from twinrun._backends.torch.building import Loaded
from twinrun._backends.torch.case_script import formats, group, order
from twinrun._backends.torch.case_script.order import LOADS, SAVES
from twinrun._backends.torch.context import RunContext
from twinrun._backends.torch.script.session import Session
from twinrun._backends.torch.script.team import Team, has_group
from twinrun._backends.torch.variants.on_ranks import OnRanks
from twinrun._compare.lockstep.hooks import Listener
from twinrun._errors import CannotRun, Unavailable, UsageError, user_traceback
from twinrun._messages import Reason
from twinrun._side import Failed, Plan
from twinrun._trace.files import write_whole
from twinrun._trace.store import glance

_SMALLEST_HALF = 2  # BatchNorm cannot train on one row


class _Run:
    def __init__(self, todo: order.Order, role: str, messages: dict[str, Any]) -> None:
        self._todo, self._role, self.messages = todo, role, messages
        assert Session.current
        self._session, self._rank = Session.current.paced(), Team().rank
        self._reloads = bool(todo.saving and todo.saving.reloads)
        made = [variants.make(spec) for spec in todo.specs]
        ranked = (variant for variant in made if isinstance(variant, OnRanks))
        self._parallel = sorted(ranked, key=lambda variant: group.AXES.index(variant.mesh_axis))
        self._variants = [*(v for v in made if v not in self._parallel), *self._parallel]
        self._folder = todo.folder / "checkpoint"

    def build(self, folder: Path) -> None:
        todo = self._todo
        for variant in self._variants:
            variant.check_machine()
        if self._parallel:
            group.join(folder, self._variants)
            torch.set_num_threads(max(torch.get_num_threads() // Team().size, 1))
        as_written = todo.saving and not self._parallel  # compiling renames a model's weights
        note_call = partial(self.messages.update, compiles=True)
        with nullcontext() if as_written else group.without_own_compile(note_call):
            self._loaded = loaded = Loaded(todo.case, "the case", todo.seed, alone=True)
            if todo.saving:
                self._choose_format(todo.saving)
            loaded.seed += self._reloads and self._role == LOADS
            self._job, _ = loaded.build(self._variants)
            loaded.seed = todo.seed
        if self._parallel and todo.compiler:
            group.compile_parts(self._parallel[-1].compiled_parts(self._job), todo.compiler)

    def _choose_format(self, saving: order.Saving) -> None:
        loaded = self._loaded
        functions = loaded.case.save, loaded.case.load
        name = saving.format or ("own" if any(functions) else saving.fallback)
        if name == "own" and not all(functions):
            raise UsageError(
                f"{loaded.name} needs both save(folder, model, optimizers) and load(folder, model, "
                "optimizers). Define them, or choose another format, as with format=torch."
            )
        self._own, self._format = name == "own", formats.FORMATS[name]
        self.messages["format"] = self._format.words

    def _helpers(self) -> list[Any]:
        schedulers = [s for s in self._job.schedulers if hasattr(s, "state_dict")]
        return [*schedulers, *self._session.scalers()]

    def run(self) -> None:
        todo = self._todo
        with self._loaded.active(self._job.copied):
            flags.seed_all(seed_for(todo.seed, STEP_STREAM, 0) + self._rank)
            if self._role == LOADS:
                self._load()
            for step in range(todo.stop if self._role == LOADS else 0, todo.end):
                if step == todo.stop and self._role == SAVES:
                    self._save()
                if self._reloads and step > todo.stop:
                    self._smaller_step(step - 1)
                else:
                    self._step(self._batch(step))
        compiled = ["compiled"] if todo.compiler and private.graphs_compiled() else []
        self.messages.setdefault("compiles", self._loaded.compiles)
        self.messages["observed"] = sorted(
            {*self._session.observed, *self._job.observed, *compiled}
        )
        if self._parallel:
            distributed.barrier()

    def check_failure(self, error: Exception) -> None:
        """Raise `Unavailable` if a failure is nobody's bug."""
        if isinstance(error.__cause__, Unavailable):  # a pipeline wraps what its stage raises
            raise error.__cause__
        if any(variant.explains(error) for variant in self._variants):
            text = user_traceback(error, (private.TORCH_FOLDER,))
            raise CannotRun(f"{text}") from None
        for variant in self._parallel:
            variant.check_failure(error)

    @contextmanager
    def _blamed(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            text = user_traceback(error, (private.TORCH_FOLDER,))
            if doing == "save" and not self._own:
                raise Unavailable(
                    Reason.CANNOT_RUN(f"{self._format.words} cannot save this case\n{text}")
                ) from None
            self.messages["checkpoint fails"] = f"the checkpoint does not {doing}: {text}"
            raise SystemExit(1) from None

    def _save(self) -> None:
        sharding.reshard(self._job.model)
        found = self._session.found(self._job.model)
        before = {entry: stored.digest for entry, stored in found.state(glance).arrays.items()}
        self._folder.mkdir(exist_ok=True)
        with self._blamed("save"), flags.generators_kept():
            self._format.save(self._folder, self._job)
        formats.save_rest(self._todo.folder, [] if self._own else self._helpers())
        for entry, stored in found.state(glance).arrays.items():
            if before.get(entry, stored.digest) != stored.digest:
                self.messages.setdefault("saving changed", entry)

    def _load(self) -> None:
        with self._blamed("load"):
            self._format.load(self._folder, self._job)
        # A reload is about the model, so it does not ask the case's own code for the generators.
        if not self._own or self._reloads:
            formats.load_rest(self._todo.folder, self._helpers(), generators_only=self._own)

    def _batch(self, step: int) -> Any:
        with flags.generators_kept():
            batch = self._loaded.batch(step)
        made = {}
        for tensor in trees.tensors(batch):
            converted = self._job.converted(tensor.detach().clone())
            made[id(tensor)] = converted.requires_grad_(tensor.requires_grad)
        return trees.copied(batch, made)

    def _smaller_step(self, step: int) -> None:
        batch = self._batch(step)
        size = next((t.shape[0] for t in trees.tensors(batch[0]) if t.ndim), 0)
        halves = size >= 2 * _SMALLEST_HALF and not has_group()
        half = size // 2 if halves else 2 * size
        rows = torch.arange(half) % max(size, 1)
        cut = {
            id(t): t.detach()[rows].requires_grad_(t.requires_grad) if t.shape[:1] == (size,) else t
            for t in trees.tensors(batch)
        }
        try:
            self._step(trees.copied(batch, cut))
        except Exception:
            if self._role == LOADS or self._parallel:
                raise
        else:
            self.messages["batch size"] = half

    def _step(self, batch: Any) -> None:
        job, context = self._job, RunContext(Listener(), Plan())
        for axis in self._parallel:
            batch = axis.own_rows(job, batch)
            axis.between_steps(job)
        with ExitStack() as stack:
            for variant in self._variants:
                stack.enter_context(variant.running(job, wide=False))
            with self._session.step(job.model):
                if job.pruned:
                    with torch.no_grad():
                        stepping.call_model(job.model, batch[0])
                else:
                    stepping.take_step(job, batch, context)
        for axis in self._parallel:
            axis.check_step()


def _main(path: Path, role: str, messages: dict[str, Any]) -> None:
    try:
        todo, switches = order.read(path)
    except Exception as error:
        raise CannotRun(
            f"a fresh process cannot load the case ({error}). Write it as a file"
        ) from None
    with flags.using(switches):
        run = _Run(todo, role, messages)
        try:
            run.build(path.parent)
            run.run()
        except Exception as error:
            if not isinstance(error, Unavailable | UsageError):
                run.check_failure(error)
            raise


def main(path: Path, role: str) -> None:
    messages: dict[str, Any] = {}
    mine = path.with_name(f"{Team().rank:06}.json")
    try:
        _main(path, role, messages)
    except Exception as error:
        if isinstance(error, Unavailable):
            messages["unavailable"] = asdict(error.message)
        elif isinstance(error, UsageError | Failed):
            messages["usage" if isinstance(error, UsageError) else "fails"] = str(error)
        else:
            messages["fails"] = user_traceback(error, (private.TORCH_FOLDER,))
        raise
    finally:
        write_whole(mine, json.dumps(messages).encode())


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
