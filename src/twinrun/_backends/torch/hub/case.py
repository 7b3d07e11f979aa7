"""Make a case of a model's name or folder, with inputs from its own tokenizer or processor."""

import copy
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from twinrun._backends.settings import Settings
from twinrun._backends.torch.hub import samples
from twinrun._case import Case
from twinrun._errors import UsageError, is_installed
from twinrun._spec import Spec

_ROWS, _LENGTH, _MOST = 2, 24, 1 << 20
_TYPES = ("float32", "bfloat16", "float16")
_DEPTHS = ("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")
_SOUNDS = ("input_features", "input_values")


def hub_case(spec: Spec) -> Case:
    """Raise `UsageError` if the model cannot be had."""
    hub = _Hub(spec)
    if not hub.flag("train"):
        return Case(model=hub.model, batch=hub.batch)
    return Case(model=hub.model, batch=hub.batch, loss=_loss, optimizer=_optimizer)


def _loss(output: Any, target: Tensor | None) -> Tensor:
    """A model that does not predict tokens learns made-up classes from its first output."""
    scores = output[0].float().flatten(0, -2)
    classes = torch.arange(len(scores), device=scores.device) % scores.shape[1]
    return functional.cross_entropy(scores, classes if target is None else target.flatten())


def _optimizer(params: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr=5e-5)


@contextmanager
def _quiet() -> Iterator[None]:
    """A download shows its progress on a terminal, and layers that were cut off are no news."""
    from transformers import logging

    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


class _Hub(Settings):
    usage = "hf:NAME_OR_FOLDER"
    sweep = "hf:openai-community/gpt2"
    options = ("train", "layers", "length", "dtype", "trust_remote_code")

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._name = os.path.expanduser(spec.argument or "")
        self._length = self.number(spec.options.get("length", str(_LENGTH)), 2, _MOST)
        self._dtype = self.choice(spec.options.get("dtype", "float32"), _TYPES)
        self._trusts = self.flag("trust_remote_code")
        if not is_installed("transformers"):
            raise UsageError(f"{self.text} needs transformers. Run: pip install transformers")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        import transformers

        self._config = self._loaded(transformers.AutoConfig, "configuration")
        self._class = self._model_class(transformers)
        if "layers" in spec.options:
            self._cut(self.number(spec.options["layers"], 1, _MOST))
        self._config.use_cache = False
        with torch.device("meta"), _quiet():
            make = getattr(self._class, "from_config", None)
            config = copy.deepcopy(self._config)
            outline = make(config, trust_remote_code=self._trusts) if make else self._class(config)
        self._predicts_tokens = outline.can_generate()
        self._processors = {
            name: self._loaded(getattr(transformers, kind), what)
            for name, (kind, what) in self._inputs_of(outline).items()
        }

    def _loaded(self, kind: Any, what: str, **options: Any) -> Any:
        try:
            with _quiet():
                return kind.from_pretrained(self._name, trust_remote_code=self._trusts, **options)
        except Exception as error:
            raise UsageError(f"{self.text}: {self._why(error, what)}") from None

    def _why(self, error: BaseException, what: str) -> str:
        from huggingface_hub import errors

        causes: list[BaseException] = [error]
        while cause := causes[-1].__cause__:
            causes.append(cause)

        def came_of(*kinds: type) -> bool:
            return any(isinstance(cause, kinds) for cause in causes)

        if "trust_remote_code" in str(error) and not self._trusts:
            return "it needs code from its repository. Read that, then add ,trust_remote_code=true."
        if came_of(errors.GatedRepoError):
            return "the model is gated. Accept its terms on the hub, and run `hf auth login`."
        is_unknown = came_of(errors.RepositoryNotFoundError, errors.HFValidationError)
        if is_unknown and not Path(self._name).is_dir():
            return "there is no such folder or model. Check the name; for a private one, log in."
        if came_of(errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
            return (
                f"its {what} is not in the cache, and the hub did not give it. Check the name and "
                "the network, or name a folder that holds the model."
            )
        said = str(error).strip().partition("\n")[0]
        return f"its {what} does not load. Check the model's files.\n{said}"

    def _model_class(self, transformers: Any) -> Any:
        named = self._config.architectures or ()
        remote = getattr(self._config, "auto_map", {}) if self._trusts else {}
        autos = sorted((name for name in remote if name.startswith("AutoModel")), reverse=True)
        known = (name for name in (*autos, *named) if hasattr(transformers, name))
        return getattr(transformers, next(known, "AutoModel"))

    def _cut(self, layers: int) -> None:
        parts = (getattr(self._config, name, None) for name in self._config.sub_configs)
        changed = False
        for config in filter(None, (self._config, *parts)):
            for name in (name for name in _DEPTHS if isinstance(getattr(config, name, None), int)):
                setattr(config, name, min(layers, getattr(config, name)))
                changed = True
            if isinstance(depths := getattr(config, "depths", None), list | tuple):
                config.depths, changed = [min(layers, depth) for depth in depths], True
            if isinstance(vars(config).get("layer_types"), list):
                config.layer_types = config.layer_types[:layers]
        if not changed:
            raise UsageError(f"{self.text}: its configuration counts no layers. Leave layers out.")

    def _inputs_of(self, model: Any) -> dict[str, tuple[str, str]]:
        """Name the inputs that a model needs, each with the class that makes it."""
        takes, main = inspect.signature(model.forward).parameters, model.main_input_name
        makers = {
            "input_ids": ("AutoTokenizer", "tokenizer"),
            "pixel_values": ("AutoImageProcessor", "image processor"),
            **dict.fromkeys(_SOUNDS, ("AutoFeatureExtractor", "feature extractor")),
        }
        if main not in makers:
            raise UsageError(f"{self.text}: twinrun cannot make its {main}. Write it as a case.")
        pairs = {"input_ids", "pixel_values"} <= takes.keys() and not self._predicts_tokens
        found = {
            name: makers[name] for name in (("input_ids", "pixel_values") if pairs else [main])
        }
        if self._predicts_tokens and self._config.is_encoder_decoder:
            found["decoder_input_ids"] = makers["input_ids"]
        return found

    def model(self) -> nn.Module:
        config, dtype = copy.deepcopy(self._config), getattr(torch, self._dtype)
        model: nn.Module = self._loaded(self._class, "weights", config=config, dtype=dtype)
        return model

    def batch(self, step: int) -> tuple[dict[str, Tensor], Tensor | None]:
        generator = np.random.default_rng(np.random.randint(1 << 31))
        inputs, target = {}, None
        for name, processor in self._processors.items():
            if name.endswith("input_ids"):
                rows = self._rows(processor, generator, name != "input_ids")
                inputs[name], target = rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
                continue
            rate = getattr(processor, "sampling_rate", None)
            make: Callable[..., Any] = samples.voice if rate else samples.picture
            raw = [make(generator, *filter(None, [rate])) for _ in range(_ROWS)]
            made = processor(raw, return_tensors="pt", **{"sampling_rate": rate} if rate else {})
            inputs[name] = made[name].to(getattr(torch, self._dtype))
        return inputs, target if self._predicts_tokens and self.flag("train") else None

    def _rows(self, tokenizer: Any, generator: np.random.Generator, decoder: bool) -> Tensor:
        """Cut rows of one length out of the prose, each with the tokens that begin a sequence."""
        with _quiet():
            marked = tokenizer(samples.PROSE)["input_ids"]
            plain = tokenizer(samples.PROSE, add_special_tokens=False)["input_ids"]
        if not plain:
            raise UsageError(f"{self.text} has no tokenizer. Save one beside the model.")
        start = marked[: marked.index(plain[0])]
        if decoder and not start:
            start = [getattr(self._config, "decoder_start_token_id", None) or 0]
        firsts = generator.integers(len(plain), size=_ROWS)
        rows = (np.resize(np.roll(plain, -first), self._length + 1) for first in firsts)
        return torch.tensor([[*start, *row.tolist()][: self._length + 1] for row in rows])
