"""The error of what each layer computes at each token, for the report's page."""

import numpy as np

from twinrun._compare.lockstep.trial import Trial
from twinrun._detail import DIGITS, TokenMap
from twinrun._judge.distance import is_float
from twinrun._side import Array, Role

_COLUMNS = 64


def _by_token(candidate: Array, reference: Array) -> Array:
    a, b = (np.asarray(x, np.float64).reshape(len(x), -1) for x in (candidate, reference))
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(np.where(a == b, 0, a - b), axis=1)
        shares = errors / np.linalg.norm(np.where(np.isfinite(b), b, 0), axis=1)
    return np.where(errors == 0, 0, np.where(np.isfinite(errors), np.minimum(shares, 1), np.inf))


def _shade(error: float) -> str:
    if not 0 < error < np.inf:
        return " " if error < 0 else "!" if error else "."
    return DIGITS[max(round(np.log10(error)) + len(DIGITS) - 1, 0)]


def token_map(trial: Trial) -> TokenMap:
    tokens, worst = trial.stage.tokens, dict[str, Array]()
    assert tokens
    width = int(tokens.positions.max(initial=0)) // _COLUMNS + 1
    columns = tokens.positions // width
    for tensor in (t for t in trial.tensors if t.key.site.role in (Role.INPUT, Role.OUTPUT)):
        reference, candidate = tensor.comparison.reference, tensor.comparison.candidate
        if not (reference and candidate and is_float(reference.dtype)):
            continue
        if reference.shape == candidate.shape and reference.shape[:1] == columns.shape:
            own = worst.setdefault(tensor.owner or "", np.full(columns.max() + 1, -1.0))
            is_equal = tensor.comparison.identical
            errors = 0 if is_equal else _by_token(candidate.load(), reference.load())
            np.maximum.at(own, columns, errors)
    layers = tuple((path, "".join(map(_shade, errors))) for path, errors in worst.items())
    return TokenMap(step=trial.stage.step, width=width, layers=layers)
