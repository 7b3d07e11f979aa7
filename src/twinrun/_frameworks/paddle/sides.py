"""Open a Paddle case as a side."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from twinrun._frameworks.paddle import variants
from twinrun._frameworks.paddle.building import Loaded, generators_kept
from twinrun._frameworks.paddle.engines.choice import engine_for
from twinrun._frameworks.paddle.side import PaddleSide
from twinrun._opening import Opening

_KINDS = {kind.name(): kind for kind in variants.ALL if issubclass(kind, variants.Variant)}


@contextmanager
def open_one(opening: Opening) -> Iterator[PaddleSide]:
    made = [_KINDS[spec.name](spec) for spec in opening.specs]
    engine = engine_for(made) if opening.with_engine else None
    with generators_kept(), closing(PaddleSide(Loaded(opening), made, engine)) as side:
        yield side
