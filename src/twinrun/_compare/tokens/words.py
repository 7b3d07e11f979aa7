"""What a comparison token by token adds to a report: positions, and log-probabilities."""

from dataclasses import dataclass

import numpy as np

from twinrun._compare.lockstep.trial import Trial
from twinrun._compare.tokens.alignment import Tokens
from twinrun._judge.distance import is_float
from twinrun._messages import Message, Note
from twinrun._report import count
from twinrun._side import Array, Role

_NOTABLE = 1e-2  # of the worst token's error; the tokens that are right keep their rounding
_TOKENS_AT_ONCE = 64


def _place(tokens: Tokens, number: int) -> str:
    return f"position {tokens.positions[number]:,} of sequence {tokens.sequences[number]:,}"


def first_token(tokens: Tokens, candidate: Array, reference: Array) -> str | None:
    """Say at which token two gathered tensors begin to differ."""
    if candidate.shape != reference.shape or len(reference) != len(tokens.positions):
        return None
    a, b = (np.asarray(x, np.float64).reshape(len(x), -1) for x in (candidate, reference))
    with np.errstate(all="ignore"):
        errors = np.where(a == b, 0, np.nan_to_num(np.abs(a - b), nan=np.inf)).max(1, initial=0)
    if not errors.any():
        return None
    (wrong,) = np.nonzero(errors >= _NOTABLE * errors.max())
    first = wrong[tokens.positions[wrong].argmin()]
    share = f"{len(wrong):,} of {count(len(errors), 'token')}"
    return f"the first token that differs is at {_place(tokens, first)}; {share} differ"


@dataclass
class LogProbabilities:
    """Adds up how far the two sides' own logits lie apart."""

    _total: float = 0.0
    _largest: float = 0.0
    _tokens: int = 0
    _change: str = ""

    def add(self, untouched: Trial) -> None:
        """Take a trial in which nothing was replaced."""
        tokens = untouched.stage.tokens
        if tokens is None or tokens.ids is None:
            return
        outputs = (t.comparison for t in untouched.tensors if t.key.site.role is Role.OUTPUT)
        for pair in outputs:
            a, b = pair.reference, pair.candidate
            if a and b and is_float(a.dtype) and a.shape == b.shape and len(a.shape) == 2:
                is_wide_enough = a.shape[0] == len(tokens.ids) and a.shape[1] > tokens.ids.max()
                if is_wide_enough and pair.key.slot in ("", "0", "logits"):
                    self._add(untouched.stage.step, tokens, a.load(), b.load())
                    return

    def _add(self, step: int, tokens: Tokens, reference: Array, candidate: Array) -> None:
        assert tokens.ids is not None
        likeliest, other = reference.argmax(1), candidate.argmax(1)
        goes_on = np.append(tokens.sequences[1:] == tokens.sequences[:-1], False)
        following = np.where(goes_on, np.roll(tokens.ids, -1), likeliest)
        gaps = np.abs(_chosen(reference, following) - _chosen(candidate, following))
        self._total += float(gaps.sum())
        self._largest = float(np.max([self._largest, gaps.max()]))
        self._tokens += len(gaps)
        (changed,) = np.nonzero(likeliest != other)
        if changed.size and not self._change:
            first = changed[tokens.positions[changed].argmin()]
            self._change = (
                f"first changes at step {step}, after {_place(tokens, first)}, from id "
                f"{likeliest[first]} to {other[first]}"
            )

    def notes(self) -> list[Message]:
        if not self._tokens:
            return []
        text = (
            f"the next token's log-probability differs by {self._total / self._tokens:.1e} on "
            f"average and {self._largest:.1e} at most, over {count(self._tokens, 'token')}; the "
            f"likeliest token {self._change or 'never changes'}"
        )
        return [Note.LOG_PROBABILITIES(text)]


def _chosen(logits: Array, ids: Array) -> Array:
    """Give the log-probability of one id in each row."""
    found = []
    for start in range(0, len(ids), _TOKENS_AT_ONCE):
        part = slice(start, start + _TOKENS_AT_ONCE)
        with np.errstate(all="ignore"):
            rows = np.asarray(logits[part], np.float64)
            rows = rows - rows.max(1, keepdims=True)
            found.append(rows[np.arange(len(rows)), ids[part]] - np.log(np.exp(rows).sum(1)))
    return np.concatenate(found)
