"""Which ranks show a fault, and which of parallel training's usual mistakes would make it."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from twinrun._compare.lockstep.faults import Fault
from twinrun._compare.ranks.batch import Batch
from twinrun._compare.ranks.copies import unequal
from twinrun._compare.ranks.joined import Joined
from twinrun._judge import limits
from twinrun._judge.distance import blocks
from twinrun._report import Phase, rank_names
from twinrun._side import Role, rank_of
from twinrun._trace import pieces

# A factor explains a rank's gradients if it leaves this share of their error. It only picks words.
_RESIDUE = 0.05

_UNSYNCED = (
    "they were not synchronised: look for a call that bypasses the DDP wrapper, no_sync() around "
    "the last backward pass, a layer added after wrapping, or an all-reduce that is not waited for"
)
_ONE_SHARD = (
    "a norm was taken over one shard, or before the gradients met: clip by the norm of the whole "
    "gradient, as clip_grad_norm_ does for FSDP's DTensors"
)


@dataclass(frozen=True)
class Causes:
    candidate: Joined
    batch: Batch | None
    is_split: bool  # the two sides share out the rows in other ways

    def ranks(self, fault: Fault) -> set[int]:
        found: set[int] = set()
        # An optimizer's other settings condemn all its tensors, also those that are equal.
        changed = [t.comparison.key for t in fault.tensors if not t.comparison.identical]
        for key in changed or [fault.tensors[0].comparison.key]:
            if key.site not in self.candidate.parties:
                found.add(rank_of(key.site.number))
            elif key.site.role is Role.TOTAL_LOSS:
                found.update(self.candidate.parties[key.site])
            else:
                errors = self.candidate.errors(key)
                least = limits.RANK_SHARE * max(errors.values())
                found.update(rank for rank, error in errors.items() if error >= least)
        return found

    def clues(self, fault: Fault) -> list[str]:
        key = fault.tensors[0].comparison.key
        if fault.phase is Phase.LOSS:
            return self._of_loss(fault)
        if key.site.role is Role.APPLIED_GRADIENT:
            return self._of_gradients(fault)
        if fault.phase is Phase.UPDATE and (pair := self._unequal(fault)):
            return [f"{rank_names(pair)} should now hold equal values, and do not"]
        if not self.is_split or fault.trial.module_settings(fault.owner):
            return []
        if fault.phase is Phase.STATE:
            return ["each rank keeps these statistics for its own rows: all-reduce them"]
        return self._of_rows(fault) if fault.phase is Phase.FORWARD else []

    def _of_rows(self, fault: Fault) -> list[str]:
        info = fault.trial.structure.modules.get(fault.owner or "")
        if info and "batchnorm" in info.kind.lower():
            return [
                "BatchNorm takes its statistics from each rank's own rows, so they depend on how "
                "the batch is split",
                "use nn.SyncBatchNorm, or split the reference alike, as with --reference ddp:N",
            ]
        if fault.owner is not None and len(self.ranks(fault)) == len(self.candidate.steps):
            return ["the batch is split: does this module's result for a row depend on other rows?"]
        return []

    def _of_loss(self, fault: Fault) -> list[str]:
        ranks, error = len(self.candidate.steps), fault.tensors[0].ruling.error or 0
        if ranks > 1 and math.isclose(error, ranks - 1, rel_tol=_RESIDUE / 5):
            return [
                f"each rank's loss is multiplied by the number of ranks, {ranks}: take that out"
            ]
        if self.batch and self.batch.is_uneven:
            return [
                f"the batches are uneven ({self.batch.sizes()}), so the mean of the ranks' means "
                "is not the batch's mean: weigh each loss by its share of the rows"
            ]
        text = (
            "the ranks' losses do not make up the batch's: look for a mean over a count of tokens "
            "that varies, a term that needs other ranks' rows, or targets that are split otherwise"
        )
        return [text] if self.is_split else []

    def _unequal(self, fault: Fault) -> list[int]:
        joined, keys = self.candidate, (tensor.comparison.key for tensor in fault.tensors)
        pairs = (
            unequal(joined, k.site.path, joined.by_rank(k))
            for k in keys
            if k.site in joined.parties
        )
        return next(filter(None, pairs), [])

    def _of_gradients(self, fault: Fault) -> list[str]:
        factors, pair, ranks = self._factors(fault), self._unequal(fault), len(self.candidate.steps)
        apart = [f"{rank_names(pair)} should hold equal gradients, and do not"] if pair else []
        if not factors:
            absent = ranks > 1 and fault.tensors[0].comparison.candidate is None and not pair
            sharded = absent and self.candidate.shard(fault.tensors[0].comparison.key.site.path, 0)
            hint = ["was set_requires_gradient_sync(False) left on?"] if sharded else []
            return [*apart, _UNSYNCED] if pair else hint
        first = next(iter(factors.values()))
        if not all(math.isclose(factor, first, rel_tol=1e-4) for factor in factors.values()):
            each = ", ".join(f"{factor:.4g} on rank {r}" for r, factor in [*factors.items()][:4])
            return [*apart, f"each rank's gradients are scaled: by {each}", _ONE_SHARD]
        if ranks > 1 and math.isclose(first, ranks, rel_tol=_RESIDUE / 5):
            return [f"a sum in place of a mean: divide by the number of ranks, {ranks}"]
        if ranks > 1 and math.isclose(first, 1 / ranks, rel_tol=_RESIDUE / 5):
            return [
                "it was divided by the number of ranks once too often: DDP and FSDP take the mean, "
                "which suits a loss that is a mean over the rank's rows",
                "a loss that is a sum needs a sum over the ranks: in a variant, add reduction=sum",
            ]
        return ["look at clipping and scaling, and at the count of accumulated batches"]

    def _factors(self, fault: Fault) -> dict[int, float]:
        """Give each rank's factor, if its gradients are the reference's times one number."""
        sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(3))
        for comparison in (t.comparison for t in fault.tensors if t.comparison.reference):
            key = comparison.key
            for rank, candidate in (
                self.candidate.by_rank(key).items() if key.site in self.candidate.parties else ()
            ):
                assert comparison.reference
                reference = pieces.cut(
                    comparison.reference, self.candidate.shard(key.site.path, rank)
                )
                if candidate is None or candidate.shape != reference.shape:
                    return {}
                for a, b in blocks(candidate.load(), reference.load()):
                    sums[rank] += a @ a, a @ b, b @ b
        factors = {}
        for rank, (aa, ab, bb) in ((rank, sum_) for rank, sum_ in sums.items() if sum_[2]):
            left, error = aa - ab * ab / bb, aa - 2 * ab + bb
            if not (ab > 0 and left <= max(_RESIDUE**2 * error, 1e-10 * bb)):
                return {}
            factors[rank] = float(ab / bb)
        return factors
