"""From a case, a Python file or a network file to a side."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nnabla as nn

from twinrun._backends.nnabla.files.case import file_case
from twinrun._backends.nnabla.job import Extras, Globals, seed_all
from twinrun._backends.nnabla.side import Loaded, NNablaSide
from twinrun._backends.nnabla.variants import Expanded, Network
from twinrun._backends.registry import NNABLA
from twinrun._backends.settings import Settings
from twinrun._backends.shared.patching import patched
from twinrun._backends.shared.surroundings import Surroundings
from twinrun._case import import_case, is_network_file
from twinrun._errors import Unavailable
from twinrun._messages import Note, Reason
from twinrun._opening import Opening

_GLOBAL_SCOPE = Note.CASE_ADVICE(
    "the parameters in NNabla's global scope were not used, since each side has a scope of its "
    "own; load them in model()"
)


@contextmanager
def opened(opening: Opening) -> Iterator[NNablaSide]:
    variants = [*map(NNABLA.variant, opening.specs)]
    with patched(nn.random, "prng", nn.random.prng), patched(nn.random, "pseed", nn.random.pseed):
        side = NNablaSide(_load(opening, variants), opening, variants)
        try:
            yield side
        finally:
            side.close()


def _load(opening: Opening, variants: list[Settings]) -> Loaded:
    expands = any(isinstance(variant, Expanded) for variant in variants)
    names = [variant.spec.argument for variant in variants if isinstance(variant, Network)]
    source, extras = opening.source, Extras()
    is_code = isinstance(source, Path) and not is_network_file(source)
    folder = source.parent if isinstance(source, Path) and is_code else None
    state = Globals(Surroundings(folder, "nnabla", (nn.Module,)))
    if (expands or names) and not is_network_file(source):
        raise Unavailable(Reason.CANNOT_RUN("it is for a .nnp or .nntxt file"))
    if not isinstance(source, Path):
        notes = [_GLOBAL_SCOPE] if nn.get_parameters(grad_only=False) else []
        return Loaded(opening.role, source, state, extras, notes)
    with state.active(learning=is_code):
        seed_all(opening.seed)
        if is_code:
            case, notes, _ = import_case(source)
        else:
            case, notes = file_case(source, opening, expands, names[-1] if names else None, extras)
    return Loaded(str(source), case, state, extras, notes)
