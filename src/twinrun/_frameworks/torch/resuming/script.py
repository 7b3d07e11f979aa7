"""Run by `python -m`, under record or replay: ORDER, and `saves`, `loads` or `repeats`."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from twinrun._drivers.tapped.taps import Listener
from twinrun._errors import Unavailable, UsageError, user_traceback
from twinrun._frameworks.torch import flags, private, stepping, trees, variants
from twinrun._frameworks.torch.building import STEP_STREAM, Loaded, seed_for
from twinrun._frameworks.torch.resuming import formats, order
from twinrun._frameworks.torch.script.session import Session
from twinrun._frameworks.torch.watch import Watch
from twinrun._side import Failed, Plan
from twinrun._trace.store import glance

_SMALLEST_HALF = 2  # BatchNorm cannot train on one row


class _Run:
    def __init__(self, todo: order.Order, role: str) -> None:
        self._todo, self._role, self.messages = todo, role, dict[str, Any]()
        assert Session.current
        self._session = Session.current.paced()
        self._loaded = loaded = Loaded(todo.case, "the case", todo.seed)
        self._variants = [variants.make(spec) for spec in todo.specs]
        own = loaded.case.save, loaded.case.load
        name = todo.format or ("own" if any(own) else "torch")
        if name == "own" and not all(own):
            raise UsageError(
                f"{loaded.name} needs both save(folder, model, optimizers) and load(folder, model, "
                "optimizers). Define them, or choose another format, as with format=torch."
            )
        self._own, self._format = name == "own", formats.FORMATS[name]
        self.messages["format"] = self._format.words
        for variant in self._variants:
            variant.check_machine()
        loaded.seed += todo.reloads and role == "loads"
        self._job, _ = loaded.build(self._variants)
        loaded.seed = todo.seed
        self._folder = todo.folder / "checkpoint"

    def _helpers(self) -> list[Any]:
        schedulers = [s for s in self._job.schedulers if hasattr(s, "state_dict")]
        return [*schedulers, *self._session.scalers()]

    def run(self) -> None:
        todo = self._todo
        with self._loaded.surroundings.active():
            flags.seed_all(seed_for(todo.seed, STEP_STREAM, 0))
            if self._role == "loads":
                self._load()
            for step in range(todo.stop if self._role == "loads" else 0, todo.end):
                if step == todo.stop and self._role == "saves":
                    self._save()
                if todo.reloads and step > todo.stop:
                    self._smaller_step(step - 1)
                else:
                    self._step(self._batch(step))

    @contextmanager
    def _blamed(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            text = user_traceback(error, (private.TORCH_FOLDER,))
            if doing == "save" and not self._own:
                raise Unavailable(f"{self._format.words} cannot save this case\n{text}") from None
            self.messages["checkpoint fails"] = f"the checkpoint does not {doing}: {text}"
            raise SystemExit from None

    def _save(self) -> None:
        found = self._session.found(self._job.model)
        before = {entry: stored.digest for entry, stored in found.state(glance).arrays.items()}
        self._folder.mkdir()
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
        if not self._own or self._todo.reloads:
            formats.load_rest(self._todo.folder, self._helpers(), generators_only=self._own)

    def _batch(self, step: int) -> Any:
        with flags.generators_kept():
            batch = self._loaded.batch(step)
        made = {}
        for tensor in trees.tensors(batch):
            own = self._job.converted(tensor.detach().clone())
            made[id(tensor)] = own.requires_grad_(tensor.requires_grad)
        return trees.copied(batch, made)

    def _smaller_step(self, step: int) -> None:
        batch = self._batch(step)
        size = next((t.shape[0] for t in trees.tensors(batch[0]) if t.ndim), 0)
        half = size // 2 if size >= 2 * _SMALLEST_HALF else 2 * size
        rows = torch.arange(half) % max(size, 1)
        cut = {
            id(t): t.detach()[rows].requires_grad_(t.requires_grad) if t.shape[:1] == (size,) else t
            for t in trees.tensors(batch)
        }
        try:
            self._step(trees.copied(batch, cut))
        except Exception:
            if self._role == "loads":
                raise
        else:
            self.messages["batch size"] = half

    def _step(self, batch: Any) -> None:
        job, watch = self._job, Watch(Listener(), Plan())
        with ExitStack() as stack:
            for variant in self._variants:
                stack.enter_context(variant.running(job, wide=False))
            with self._session.step(job.model):
                if job.pruned:
                    with torch.no_grad():
                        stepping.call_model(job.model, batch[0])
                else:
                    stepping.take_step(job, batch, watch)


def main(path: Path, role: str) -> None:
    messages: dict[str, Any] = {}
    try:
        try:
            todo, switches = order.read(path)
        except Exception as error:
            raise Unavailable(
                f"it cannot run here: a fresh process cannot load the case ({error}). Write it as "
                "a file"
            ) from None
        with flags.using(switches):
            messages = (run := _Run(todo, role)).messages
            run.run()
    except UsageError as error:
        messages["usage"] = str(error)
    except Unavailable as error:
        messages["unavailable"] = str(error)
    except Failed as error:
        messages["fails"] = error.failure.text
    except Exception as error:
        messages["fails"] = user_traceback(error, (private.TORCH_FOLDER,))
    finally:
        path.with_name(f"{role}.json").write_text(json.dumps(messages), "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
