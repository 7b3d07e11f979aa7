"""What Paddle's engines share: which layers they take, and what they say of their passes."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from twinrun._backends.paddle import private
from twinrun._backends.paddle.job import Job, Layer
from twinrun._backends.shared.engines import BaseEngine
from twinrun._errors import CannotRun, Unavailable, user_traceback
from twinrun._graph import Aim, Files, Float64, Pass
from twinrun._messages import Reason

_LONGEST_ERROR = 12  # lines; Paddle's may hold a whole program


class PaddleEngine(BaseEngine):
    """A program draws from Paddle's generator as the dynamic graph does."""

    float64 = Float64.COSTLY

    def __init__(self, off: frozenset[str] = frozenset()) -> None:
        super().__init__(off)
        self.wide = False
        self.made: dict[Any, Any] = {}  # by whatever would make another program
        self.known: list[Pass] = []
        self.log = ""

    def attach(self, job: Job) -> None:
        self.job = job

    @contextmanager
    def aimed(self, aim: Aim) -> Iterator[None]:
        before, self.aim, self.made = (self.aim, self.made), aim, {}
        try:
            yield
        finally:
            self.aim, self.made = before

    @contextmanager
    def running(self, wide: bool) -> Iterator[None]:
        if self.aim.parts is not None:
            raise Unavailable(Reason.CANNOT_RUN("a Paddle program is not cut into parts"))
        self.wide = wide
        with self.logged():
            yield

    @contextmanager
    def logged(self) -> Iterator[None]:
        """Paddle's C++ code writes to the terminal by itself. Python's output is let through."""
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        with tempfile.TemporaryFile(prefix="twinrun-") as file:
            saved = [os.dup(1), os.dup(2)]
            try:
                for number in (1, 2):
                    os.dup2(file.fileno(), number)
                yield
            finally:
                for number, tensor in enumerate(saved, 1):
                    os.dup2(tensor, number)
                    os.close(tensor)
                file.seek(0)
                self.log = file.read().decode(errors="replace")

    @contextmanager
    def capturing(self, way: str) -> Iterator[None]:
        """A model need not be written so that it can be made a program."""
        try:
            yield
        except Exception as error:
            if self.wide:
                raise
            lines = user_traceback(error, (private.FOLDER,)).strip().splitlines()
            text = "\n".join(line for line in lines[-_LONGEST_ERROR:] if line.strip())
            raise CannotRun(f"{way} cannot capture the model\n{text}") from None

    def call(self, layer: Layer, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def passes(self) -> Sequence[Pass]:
        return self.known

    def suspects(self) -> Iterator[Sequence[str]]:
        yield [one.name for one in self.known if one.fired]
        yield [one.name for one in self.known]

    def advice(self, passes: Sequence[str]) -> Sequence[str]:
        return ["it differs with every pass off, too"] if self.known and not passes else []

    def reproducer(self, limit: float, summary: str) -> Files | None:
        return None
