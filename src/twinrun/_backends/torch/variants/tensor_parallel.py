"""Tensor parallelism, on PyTorch's DTensor."""

from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from twinrun._backends.torch.job import Job
from twinrun._backends.torch.variants.on_ranks import OnRanks
from twinrun._errors import CannotRun, NoEffect, UsageError
from twinrun._messages import Note

_STYLES = ("colwise", "rowwise")
_READS_WEIGHTS = nn.MultiheadAttention, nn.TransformerEncoderLayer  # and may not call its layers


class TensorParallel(OnRanks):
    usage = "tp:N"
    summary = "on N ranks, with linear layers split by columns and rows as the model's tp_plan says"
    sweep = "tp:2"
    engine = "DTensor's tensor parallelism"
    mesh_axis = "tp"
    needs_nccl = True

    def prepare(self, job: Job) -> None:
        from torch.distributed.tensor.parallel import parallelize_module

        plan = self._own_plan(job.model)
        if not plan:
            plan = self._layer_by_layer(job.model)
            text = "no tp_plan fits, so each linear layer was split alone, with whole activations"
            job.notes.append(Note.CASE_ADVICE(text))
        if not plan:
            raise NoEffect(f"the model has no nn.Linear whose sizes divide by {self.ranks}")
        mesh = self.own_mesh(job)
        try:
            for path, style in plan.items():
                parallelize_module(job.model.get_submodule(path), mesh, style)
        except (RuntimeError, ValueError, NotImplementedError) as error:
            raise CannotRun(f"{self.engine} says: {error}") from None

    def prepare_optimizers(self, job: Job) -> None:
        """A GPU's default kernels take all weights at once, and refuse a mix with DTensors."""
        groups = (group for each in job.optimizers.values() for group in each.param_groups)
        for group in groups if job.device.type == "cuda" else ():
            if group.get("foreach", False) is None:
                group["foreach"] = False

    def _own_plan(self, model: nn.Module) -> dict[str, Any]:
        """Read a model's plan, from globs of paths to styles. A library's is used if it fits."""
        from torch.distributed.tensor import parallel

        written = getattr(model, "tp_plan", None)
        if not isinstance(written, Mapping):
            return {}
        plan = {
            path: style
            for path, module in model.named_modules()
            for glob, style in written.items()
            if fnmatchcase(path, glob) and path.count(".") == glob.count(".")
        }
        if heads := getattr(getattr(model, "config", None), "num_attention_heads", None):
            plan = {path: style for path, style in plan.items() if path.count(".") > 1}
            heads = getattr(model.config, "num_key_value_heads", None) or heads
            fits = all(
                s in _STYLES and type(model.get_submodule(p)) is nn.Linear for p, s in plan.items()
            )
            plan = plan if fits and heads % self.ranks == 0 else {}
        if wrong := [s for s in plan.values() if isinstance(s, str) and s not in _STYLES]:
            raise UsageError(
                f"tp_plan has the style {wrong[0]!r}. Give {' or '.join(_STYLES)}, or a "
                "ParallelStyle of torch.distributed.tensor.parallel."
            )
        made = {"colwise": parallel.ColwiseParallel, "rowwise": parallel.RowwiseParallel}
        return {path: made[s]() if isinstance(s, str) else s for path, s in plan.items()}

    def _layer_by_layer(self, model: nn.Module) -> dict[str, Any]:
        """Split each linear layer with its inputs and outputs whole, which suits any model."""
        from torch.distributed.tensor import Replicate, parallel

        uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        closed = {m for o in model.modules() if isinstance(o, _READS_WEIGHTS) for m in o.modules()}
        plan: dict[str, Any] = {}
        for path, layer in model.named_modules():
            if type(layer) is not nn.Linear or layer in closed or uses[id(layer.weight)] > 1:
                continue
            by_columns, by_rows = (size % self.ranks == 0 for size in layer.weight.shape)
            if by_rows and (len(plan) % 2 or not by_columns):
                plan[path] = parallel.RowwiseParallel(input_layouts=Replicate())
            elif by_columns:
                plan[path] = parallel.ColwiseParallel(output_layouts=Replicate())
        return plan
