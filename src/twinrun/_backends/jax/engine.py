"""XLA as an engine: a traced step, or a stretch of it, compiled as one program."""

import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal

from twinrun._backends.jax.interpreter import Environment, Interpreter, Values, bind
from twinrun._backends.jax.marks import MARKS, lineage_of
from twinrun._backends.jax.precision import Types
from twinrun._backends.jax.tracing import Program
from twinrun._backends.jax.variants import Jit, Sharded
from twinrun._backends.shared import parts
from twinrun._backends.shared.engines import BaseEngine
from twinrun._errors import CannotRun, NoEffect
from twinrun._graph import Aim, Files, Float64, Pass
from twinrun._report import count

# XLA aborts the process without some of its passes. These only optimize.
_OPTIONAL = {
    "algsimp": "algebraic simplification",
    "simplify-fp-conversions": "drops casts to a narrower float and back",
    "constant_folding": "computes constants while compiling",
    "cse": "merges equal instructions",
    "tree_reduction_rewriter": "splits long sums",
    "reshape-mover": "moves reshapes past elementwise instructions",
    "transpose-folding": "folds transposes into products",
    "simplify-while-loops": "simplifies loops",
    "while-loop-invariant-code-motion": "hoists instructions out of loops",
    "simplify-conditional": "simplifies branches",
    "dot-library-rewriter": "hands products to a library",
    "fusion": "joins instructions into kernels",
}
_CHANGED = re.compile(
    r"\.after_([^.]+)\.before_"
)  # a module is dumped after a pass that changed it


class Xla(BaseEngine):
    """Traces once for each shape of batch, as `jax.jit` does.

    Attributes:
        programs: What has been traced since it was last aimed.
    """

    float64 = Float64.COSTLY

    def __init__(self, variants: Sequence[Jit]) -> None:
        super().__init__(frozenset[str]().union(*(variant.off for variant in variants)))
        self._devices = max((v.devices for v in variants if isinstance(v, Sharded)), default=1)
        if jax.device_count() < self._devices:
            raise CannotRun(f"JAX has only {count(jax.device_count(), 'device')} here")
        self.programs: dict[tuple[object, ...], Program] = {}
        self._compiled: dict[object, Any] = {}
        self._fired: set[str] = set()
        self._primitives = self._sharded = 0

    @contextmanager
    def aimed(self, aim: Aim) -> Iterator[None]:
        before = self.aim, self.programs, self._compiled
        self.aim, self.programs, self._compiled = aim, {}, {}
        try:
            yield
        finally:
            self.aim, self.programs, self._compiled = before

    def _window(self, equations: Sequence[JaxprEqn]) -> range:
        """Choose the equations to compile. A part is a stretch of one module's."""
        if self.aim.parts is None:
            return range(0 if self.aim.modules else len(equations))
        owners = [("", *lineage_of(equation, ()))[-1] for equation in equations]
        stretches = [(path, len([*same])) for path, same in groupby(owners)]
        self.parts, lengths = [path for path, _ in stretches], [n for _, n in stretches]
        return range(sum(lengths[: self.aim.parts.start]), sum(lengths[: self.aim.parts.stop]))

    def run(
        self,
        program: Program,
        operands: Values,
        types: Types,
        show: Callable[[JaxprEqn, Values], object] | None = None,
        batch: Collection[Any] = (),
    ) -> Values:
        """Run a program, and then `show` the marks of the model's own call and of the loss."""
        jaxpr, plain = program.closed.jaxpr, Interpreter(types)
        equations, environment = jaxpr.eqns, plain.start(program.closed, operands)
        window = (
            self._window(equations) if show else range(len(equations) * (self.aim.parts is None))
        )
        ends = [e for e in equations if e.primitive in MARKS and not e.params["mark"].lineage[1:]]
        for equation in equations[: window.start]:
            plain.step(equation, environment)
        if inner := equations[window.start : window.stop]:
            later = [v for each in (*ends, *equations[window.stop :]) for v in each.invars]
            wanted = {v for v in (*later, *jaxpr.outvars) if not isinstance(v, Literal)}
            key, held = (program, types), {*jaxpr.constvars}
            environment |= self._run(key, inner, environment, held, wanted, batch)
        for equation in equations[window.stop :]:
            plain.step(equation, environment)
        for equation in ends if show else ():
            assert show
            show(equation, plain.read(environment, equation.invars))
        self.upcasted_all = not any(stats.not_upcasted for stats in program.survey.stats.values())
        return plain.read(environment, jaxpr.outvars)

    def _run(
        self,
        key: tuple[Program, Types],
        equations: Sequence[JaxprEqn],
        environment: Environment,
        constants: Collection[Any],
        wanted: Collection[Any],
        batch: Collection[Any],
    ) -> Environment:
        read = dict.fromkeys(v for e in equations for v in e.invars if not isinstance(v, Literal))
        taken = [v for v in read if v in environment and v not in constants]
        made = [v for equation in equations for v in equation.outvars if v in wanted]

        def stretch(*operands: Any) -> list[Any]:
            known, plain = (
                environment | dict(zip(taken, operands, strict=True)),
                Interpreter(key[1]),
            )
            for equation in equations:
                if plain.types.upcast:
                    plain.step(equation, known)
                else:
                    results = bind(equation, plain.read(known, equation.invars))
                    known.update(zip(equation.outvars, results, strict=True))
            return [known[variable] for variable in made]

        given = self._placed([environment[variable] for variable in taken], batch)
        if key not in self._compiled:
            self._compiled[key] = self._compile(jax.jit(stretch).lower(*given))
            self._primitives = max(self._primitives, len(equations))
        results = self._compiled[key](*given)
        return dict(zip(made, jax.device_put(results, jax.devices()[0]), strict=True))

    def _placed(self, operands: Values, batch: Collection[Any]) -> Values:
        """Shard the batch's rows, and give each device all the rest."""
        if self._devices == 1:
            return operands
        mesh = jax.sharding.Mesh(jax.devices()[: self._devices], ("data",))
        size = parts.batch_size([tensor.shape for tensor in batch], 0) if batch else 0
        if size % self._devices:
            raise parts.not_splittable(f"{size} rows cannot be shared by {self._devices} devices")
        rows = {id(tensor) for tensor in batch if tensor.shape[:1] == (size,)}
        specs = [jax.P("data") if id(value) in rows else jax.P() for value in operands]
        self._sharded = max(self._sharded, sum(map(bool, specs)))
        return [*jax.device_put([*operands], [jax.NamedSharding(mesh, spec) for spec in specs])]

    def _compile(self, lowered: Any) -> Any:
        options = {"xla_disable_hlo_passes": ",".join(sorted(self.off))} if self.off else {}
        if not self.aim.watch:
            return lowered.compile(options)
        with tempfile.TemporaryDirectory(prefix="twinrun-") as folder:
            compiled = lowered.compile(
                options | {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "."}
            )
            self._fired.update(_CHANGED.findall(" ".join(map(str, Path(folder).iterdir()))))
        return compiled

    def evidence(self) -> str:
        if not self._primitives or (self._devices > 1 and not self._sharded):
            raise NoEffect("the step computes nothing of its batch")
        text = f"XLA compiled {count(self._primitives, 'primitive')} as one program"
        return text + f", with the batch sharded over {self._devices} devices" * (self._devices > 1)

    def passes(self) -> Sequence[Pass]:
        return [Pass(name, name in self._fired, about) for name, about in _OPTIONAL.items()]

    def suspects(self) -> Iterator[Sequence[str]]:
        yield [*_OPTIONAL]

    def advice(self, passes: Sequence[str]) -> Sequence[str]:
        if passes:
            return [f"to switch that off: XLA_FLAGS=--xla_disable_hlo_passes={','.join(passes)}"]
        return [
            "it differs with XLA's optimizations off, too. jax.jit traces once, so look for "
            "Python state or NumPy's random numbers in the model"
        ]

    def reproducer(self, limit: float, summary: str) -> Files | None:
        return None
