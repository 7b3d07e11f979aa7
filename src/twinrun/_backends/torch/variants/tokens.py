"""Variants that give a language model the same tokens in another layout."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from twinrun._backends.settings import Observed
from twinrun._backends.torch import token_calls
from twinrun._backends.torch.job import Job
from twinrun._backends.torch.stepping import call_model
from twinrun._backends.torch.token_calls import LABELS, TokenInputs
from twinrun._backends.torch.variants.base import Variant
from twinrun._backends.torch.variants.schedule import WithoutNoise
from twinrun._case import has_backward
from twinrun._errors import CannotRun, NoEffect
from twinrun._messages import Note
from twinrun._report import count
from twinrun._spec import Spec

_LONGEST_PROMPT = 1 << 24


def _take_over(job: Job, variant: "_Layout") -> None:
    if job.function:
        raise CannotRun("a function has no tokens")
    if job.call:
        raise CannotRun("a side has one layout of its tokens. Check each")
    job.call = variant.call


class _Layout(Variant):
    moves_tokens = True

    def call(self, model: nn.Module, inputs: Any) -> Any:
        raise NotImplementedError


class _Scoring(Variant):
    """One full pass in eval mode, with no loss, which is what decoding is compared with."""

    usage = "scoring"

    def prepare(self, job: Job) -> None:
        if has_backward(job.case):
            job.notes.append(Note.FORWARD_ONLY("decoding only infers, so both sides ran forward"))
        untrained = dict.fromkeys(("loss", "step", "optimizer", "optimizers", "scheduler"))
        job.case = replace(job.case, **untrained)  # type: ignore[arg-type]
        job.model.eval()
        job.pruned = job.infers = True
        job.call = job.call or _without_labels


def _without_labels(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        inputs = {name: value for name, value in inputs.items() if name != LABELS}
    return call_model(model, inputs)


class Decode(_Layout):
    usage = "decode[:PROMPT_LENGTH]"
    summary = "a language model token by token from its cache, against one full pass"
    options = ("cache",)

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._prompt = spec.argument and self.number(spec.argument, 1, _LONGEST_PROMPT)
        self._cache = self.choice(spec.options.get("cache", "dynamic"), ("dynamic", "static"))
        self._evidence = ""

    def helpers(self) -> list[Variant]:
        return [_Scoring(Spec(self.text, self.spec.name))]

    def prepare(self, job: Job) -> None:
        _take_over(job, self)
        self.helpers()[0].prepare(job)

    def call(self, model: nn.Module, inputs: Any) -> None:
        tokens = TokenInputs.of(model, inputs, decoder=True)
        if tokens.has_decoder and not tokens.prefix:
            raise CannotRun("the model has an encoder. Add decoder_input_ids to its inputs")
        length = tokens.ids.shape[1]
        if (prompt := self._prompt or max(length // 2, 1)) >= length:
            raise NoEffect(f"a prompt of {prompt} leaves none of the batch's {length} tokens")
        cache = _static_cache(model, length) if self._cache == "static" else None
        token_calls.decode(model, tokens, prompt, cache)
        decoded = count(length - prompt, "token")
        self._evidence = f"after a prompt of {prompt}, {decoded} came one by one from a cache"

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        return self._evidence


def _static_cache(model: Any, length: int) -> Any:
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        raise CannotRun("cache=static is for models of transformers")
    from transformers import DynamicCache, EncoderDecoderCache, StaticCache

    # It is longer than the tokens, so that its empty end has to be masked.
    cache = StaticCache(model.config.get_text_config(decoder=True), length + 3)
    return EncoderDecoderCache(cache, DynamicCache()) if model.config.is_encoder_decoder else cache


class _Relaid(_Layout):
    """A layout in which a model can train. Dropout is off, since its masks follow the layout."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._quiet = WithoutNoise(Spec(self.text, spec.name))

    def helpers(self) -> list[Variant]:
        return [self._quiet]

    def prepare(self, job: Job) -> None:
        _take_over(job, self)
        if job.case.step:
            raise CannotRun(
                "the case has its own step(), whose tokens twinrun cannot move; write the other "
                "layout as a second case"
            )
        self._quiet.prepare(job)

    @contextmanager
    def running(self, job: Job, wide: bool) -> Iterator[None]:
        with self._quiet.running(job, wide):
            yield


class LeftPadded(_Relaid):
    usage = "left-padded"
    summary = "a language model's rows padded on the left, as in batched generation"
    took_effect = "the model was given rows with padding on the left, and a mask"

    def call(self, model: nn.Module, inputs: Any) -> Any:
        return token_calls.left_padded(model, TokenInputs.of(model, inputs))


class Packed(_Relaid):
    usage = "packed"
    summary = "a language model's rows end to end in one, with positions that start again"
    took_effect = "the model was given all rows in one, with positions that start again"

    def call(self, model: nn.Module, inputs: Any) -> Any:
        tokens = TokenInputs.of(model, inputs)
        if hasattr(model, "can_generate") and not any(map(_is_causal, model.modules())):
            raise CannotRun("transformers tells packed sequences apart only in causal attention")
        if len(tokens.ids) < 2:
            raise NoEffect("the batch has one row")
        return token_calls.packed(model, tokens)


def _is_causal(module: nn.Module) -> bool:
    return getattr(module, "is_causal", False) is True
