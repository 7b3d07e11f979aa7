"""`inference`: the model saved by `paddle.jit.save`, and run by Paddle Inference."""

import copy
import inspect
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import paddle
from paddle import inference

from twinrun._backends.paddle import arrays, private
from twinrun._backends.paddle.arrays import trees
from twinrun._backends.paddle.engines import pir
from twinrun._backends.paddle.engines.base import PaddleEngine
from twinrun._backends.paddle.job import Layer, named_tensors
from twinrun._graph import Pass
from twinrun._report import count
from twinrun._trace.store import digest

_PASS = re.compile(r"Running PIR pass \[(\w+)\](.*?)(?=Running PIR pass|\Z)", re.DOTALL)
# Without these a program does not run at all.
_NEEDED = ("replace_fetch_with_shadow_output_pass", "remove_shadow_feed_pass")


class Predicting(PaddleEngine):
    shares_draws = False

    def __init__(self, off: frozenset[str], onednn: bool) -> None:
        super().__init__(off)
        self._onednn = onednn

    def call(self, layer: Layer, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.wide:
            raise NotImplementedError("Paddle Inference's passes are not made for float64")
        bound = inspect.signature(layer.forward).bind(*args, **kwargs)
        if kwargs:
            bound.apply_defaults()
        given = [
            tensor for tensor in paddle.utils.flatten([*bound.args]) if arrays.is_plain(tensor)
        ]
        weights = [digest(arrays.to_array(tensor)) for _, tensor, _ in named_tensors(layer)]
        key = weights, [(tensor.shape, tensor.dtype) for tensor in given]
        if path not in self.made or self.made[path][0] != key:
            with tempfile.TemporaryDirectory(prefix="twinrun-") as folder:
                result = self._save(layer, bound.args, Path(folder))
                self.made[path] = key, result, self._predictor(layer, path, Path(folder))
        _, result, predictor = self.made[path]
        outputs = [tensor for tensor in paddle.utils.flatten(result) if arrays.is_plain(tensor)]
        found = [tensor.clone() for tensor in predictor.run([tensor.clone() for tensor in given])]
        return trees.swap(result, dict(zip(map(id, outputs), found, strict=True)))

    def _save(self, layer: Layer, args: Sequence[Any], folder: Path) -> Any:
        """Save a layer, and give what it returns, which tells where the program's outputs go."""

        def specified(value: Any) -> Any:
            is_tensor = arrays.is_plain(value)
            return paddle.static.InputSpec(value.shape, value.dtype) if is_tensor else value

        with self.capturing("paddle.jit.save"):
            duplicate = copy.deepcopy(layer)
            with pir.marking(duplicate), private.translating():
                specs = paddle.utils.map_structure(specified, [*args])
                static = paddle.jit.to_static(duplicate, input_spec=specs, full_graph=True)
                paddle.jit.save(static, str(folder / "model"))
            return copy.deepcopy(layer)(*copy.deepcopy(args))

    def _predictor(self, layer: Layer, path: str, folder: Path) -> Any:
        weights = folder / "model.pdiparams"
        config = inference.Config(str(folder / "model.json"), str(weights) * weights.exists())
        config.disable_gpu()
        (config.enable_onednn if self._onednn else config.disable_onednn)()
        for name in self.off:
            config.delete_pass(name)
        config.enable_save_optim_model(weights.exists())  # Paddle cannot save one with no weights
        config.set_optim_cache_dir(str(folder))
        with self.logged():
            predictor = inference.create_predictor(config)
        fired: dict[str, bool] = {}
        for name, said in _PASS.findall(self.log):
            fired[name] = fired.get(name, False) or bool(re.search(r"detected \[[1-9]", said))
        fired |= dict.fromkeys(sorted(self.off & {one.name for one in self.known}), False)
        self.known = [Pass(name, times) for name, times in fired.items() if name not in _NEEDED]
        before = folder / "model.json"
        after = folder / "_optimized.json" if weights.exists() else before
        self.drawn = pir.nodes_in(before, layer, path), pir.nodes_in(after, layer, path)
        return predictor

    def evidence(self) -> str:
        fired = count(sum(one.fired for one in self.known), "pass", "passes")
        observed = count(sum(node.kind.startswith("onednn") for node in self.drawn[1]), "operator")
        return f"Paddle Inference ran it: {fired} fired, and oneDNN took {observed}"

    def advice(self, passes: Sequence[str]) -> Sequence[str]:
        calls = "; ".join(f"config.delete_pass({name!r})" for name in passes)
        return [f"to switch it off: {calls}"] if passes else super().advice(passes)
