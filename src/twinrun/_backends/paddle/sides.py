"""Open a Paddle case as a side."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from twinrun._backends.paddle.building import Loaded, generators_kept
from twinrun._backends.paddle.engines.choice import engine_for
from twinrun._backends.paddle.side import PaddleSide
from twinrun._backends.registry import PADDLE
from twinrun._opening import Opening


@contextmanager
def open_one(opening: Opening) -> Iterator[PaddleSide]:
    made = [PADDLE.variant(spec) for spec in opening.specs]
    engine = engine_for(made) if opening.with_engine else None
    with generators_kept(), closing(PaddleSide(Loaded(opening), made, engine)) as side:
        yield side
