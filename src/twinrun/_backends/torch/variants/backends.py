"""Variants that choose a device, a layout or a library of kernels."""

import copy
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from twinrun._backends.settings import Observed
from twinrun._backends.shared.patching import patched
from twinrun._backends.torch import arrays, devices, flags, private, versions
from twinrun._backends.torch.job import Job
from twinrun._backends.torch.variants.base import Variant
from twinrun._case import has_backward
from twinrun._errors import CannotRun, NoEffect, UsageError
from twinrun._messages import Note
from twinrun._report import count
from twinrun._spec import Spec

_MOST_THREADS = 1024
_ABOUT_DEVICES = re.compile(r"\b(devices?|cpu|gpu|cuda|mps|xpu|cudnn)\b|_cuda\b", re.IGNORECASE)
_KERNEL_FAULT = re.compile(r"device-side assert|illegal|misaligned|launch fail")
_TRANSPOSED = (nn.ConvTranspose2d, nn.ConvTranspose3d)


class Device(Variant):
    usage = "device:NAME"
    summary = "on another device, with TF32 off; `cuda` is short for device:cuda"
    sweep = "device:cuda"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        try:
            self.device = torch.device(spec.argument or "")
        except RuntimeError:
            raise UsageError(
                f"{spec.text!r}: {spec.argument!r} is no device. Write one such as cpu, cuda, "
                "cuda:1 or mps."
            ) from None

    def check_machine(self) -> None:
        kind = self.device.type
        if kind not in ("cpu", versions.accelerator()):
            raise CannotRun(f"PyTorch finds no {kind} device")
        if kind != "cpu" and (self.device.index or 0) >= torch.accelerator.device_count():
            raise CannotRun(f"PyTorch finds no device {self.device}")

    def prepare(self, job: Job) -> None:
        if job.own_type == torch.float64 and not devices.has_float64(self.device):
            raise CannotRun(f"{self.device} has no float64")
        job.model.to(self.device)
        job.conversions.append(lambda tensor: tensor.to(self.device))
        job.batch_device = self.device

    @contextmanager
    def running(self, job: Job, wide: bool) -> Iterator[None]:
        # cuDNN's convolutions use TF32 unless told not to, which is a change of precision.
        is_plain_cuda = self.device.type == "cuda" and not job.asks_for_tf32
        switches = versions.tf32_switches(False) if is_plain_cuda else {}
        with flags.using(switches), private.lengths_kept_on_cpu():
            yield

    def explains(self, error: BaseException) -> bool:
        """The case was written for another device, so a complaint about one is no fault of its."""
        return bool(_ABOUT_DEVICES.search(str(error))) and not _KERNEL_FAULT.search(str(error))

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        elsewhere = {sign for sign in other if sign.startswith("device:")}
        used = sorted(sign for sign in observed if sign.startswith(f"device:{self.device}"))
        if not used or (elsewhere == {s for s in observed if s.startswith("device:")}):
            raise NoEffect("both sides ran on the same device")
        return f"operators ran on {used[0].removeprefix('device:')}"


class ChannelsLast(Variant):
    usage = "channels-last"
    summary = "weights and inputs of four or five axes in channels-last layout"

    _changed = False

    def _convert(self, tensor: Tensor) -> Tensor:
        layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim)
        if layout is None or not arrays.is_plain(tensor):
            return tensor
        self._changed |= not tensor.is_contiguous(memory_format=layout)
        return tensor.to(memory_format=layout)

    def prepare(self, job: Job) -> None:
        for tensor in (*job.model.parameters(), *job.model.buffers()):
            tensor.data = self._convert(tensor.data)
        job.conversions.append(self._convert)

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        if "channels-last" not in observed:
            raise NoEffect("no operator got a tensor whose layout it changes")
        if "channels-last" in other and not self._changed:
            raise NoEffect("the case is channels-last already")
        return "operators got channels-last tensors"


class NoOneDNN(Variant):
    usage = "no-onednn"
    summary = "PyTorch's own CPU kernels in place of oneDNN's"

    def running(self, job: Job, wide: bool) -> AbstractContextManager[Any]:
        return flags.using({"mkldnn.enabled": False})

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        if "onednn" in other and "onednn" not in observed:
            return "oneDNN's kernels ran on the other side, and not on this one"
        if bits_differ:
            return "switching oneDNN off changed bits"
        raise NoEffect("no oneDNN kernel was seen with it on; small convolutions do not use one")


class Prepacked(Variant):
    usage = "prepacked"
    summary = "weights converted to oneDNN's layout ahead of time (to_mkldnn), forward only"

    def check_machine(self) -> None:
        if not torch.backends.mkldnn.is_available():
            raise CannotRun("this PyTorch was built without oneDNN")

    def _layers(self, job: Job) -> list[nn.Module]:
        packed = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)
        norms = (nn.BatchNorm2d, nn.BatchNorm3d)

        def is_frozen_norm(module: nn.Module) -> bool:
            is_norm = isinstance(module, norms) and module.affine
            return is_norm and not module.training and private.keeps_running_statistics(module)

        leaves = (module for module in job.model.modules() if not list(module.children()))
        return [module for module in leaves if isinstance(module, packed) or is_frozen_norm(module)]

    def prepare_optimizers(self, job: Job) -> None:
        if job.device.type != "cpu" or job.precision == "float64" or job.own_type == torch.float64:
            raise CannotRun("oneDNN takes CPU models in float32 or narrower")
        if not self._layers(job):
            raise NoEffect("the model has no linear layer or convolution")
        if has_backward(job.case):
            job.pruned = True
            job.notes.append(
                Note.FORWARD_ONLY(
                    "prepacked weights cannot be trained, so backward and update were left out"
                )
            )

    @contextmanager
    def running(self, job: Job, wide: bool) -> Iterator[None]:
        from torch.utils.mkldnn import to_mkldnn

        def forward(packed: nn.Module, input: Tensor) -> Tensor:
            job.observed.add("prepacked")
            result: Tensor = packed(input.contiguous().to_mkldnn()).to_dense()
            return result

        def transposed(layer: Any, input: Tensor, output_size: Any = None) -> Tensor:
            if output_size is not None or input.ndim != layer.weight.ndim:
                plain: Tensor = type(layer).forward(layer, input, output_size)
                return plain
            job.observed.add("prepacked")
            return private.prepacked_transposed(layer)(input.contiguous()).contiguous()

        with ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*torch.jit")
            for layer in () if wide else self._layers(job):
                if isinstance(layer, _TRANSPOSED):
                    if type(layer) in _TRANSPOSED:  # a subclass may have a forward of its own
                        stack.enter_context(patched(layer, "forward", partial(transposed, layer)))
                    continue
                weight: Any = layer.weight
                with torch.no_grad():
                    packed = to_mkldnn(layer, weight.dtype)
                stack.enter_context(patched(layer, "forward", partial(forward, packed)))
            yield

    def explains(self, error: BaseException) -> bool:
        words = "mkldnn", "onednn", "torchscript", "does not require grad"
        return any(word in str(error).lower() for word in words)

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        if "prepacked" not in observed:
            raise NoEffect("none of the converted layers was called")
        return "layers ran on weights in oneDNN's layout"


class Threads(Variant):
    usage = "threads:N"
    summary = "with N CPU threads"
    sweep = "threads:1"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._threads = self.number(spec.argument, 1, _MOST_THREADS)

    def running(self, job: Job, wide: bool) -> AbstractContextManager[Any]:
        return flags.using({"threads": self._threads})

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        sign = f"threads:{self._threads}"
        if sign in other:
            raise NoEffect(f"the other side runs on {self._threads} too")
        if sign not in observed and not bits_differ:
            raise NoEffect("no operator is large enough to be shared between threads")
        return f"operators ran on {count(self._threads, 'thread')}"


class Attention(Variant):
    usage = "attention:BACKEND"
    summary = "math, flash, efficient or cudnn attention; eager or sdpa for Hugging Face models"
    sweep = "attention:math"

    _BACKENDS = {  # noqa: RUF012
        "math": SDPBackend.MATH,
        "flash": SDPBackend.FLASH_ATTENTION,
        "efficient": SDPBackend.EFFICIENT_ATTENTION,
        "cudnn": SDPBackend.CUDNN_ATTENTION,
    }

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._backend = self.choice(spec.argument or "", [*self._BACKENDS, "eager", "sdpa"])

    def prepare(self, job: Job) -> None:
        if self._backend in self._BACKENDS:
            return
        models: list[Any] = [
            m for m in job.model.modules() if hasattr(m, "set_attn_implementation")
        ]
        if not models:
            raise CannotRun(f"{self._backend} is for Hugging Face models; see attention:math")
        # The choice is kept in a config, from which the case may have built the other side too.
        copies: dict[int, Any] = {}
        for module in job.model.modules():
            if hasattr(vars(module).get("config"), "_attn_implementation"):
                module.config = copy.deepcopy(module.config, copies)
        try:
            for model in models:
                model.set_attn_implementation(self._backend)
        except ValueError as error:
            raise CannotRun(f"{error}") from None

    def running(self, job: Job, wide: bool) -> AbstractContextManager[Any]:
        if self._backend not in self._BACKENDS:
            return nullcontext()
        # Most fused kernels have no float64.
        return sdpa_kernel(SDPBackend.MATH if wide else self._BACKENDS[self._backend])

    def evidence(self, observed: Observed, other: Observed, bits_differ: bool) -> str:
        here, elsewhere = _attention_kernels(observed), _attention_kernels(other)
        if here == elsewhere:
            raise NoEffect(
                f"both sides ran {' and '.join(sorted(here))} attention"
                if here
                else "the model never calls scaled_dot_product_attention"
            )
        here_text, elsewhere_text = (
            " and ".join(sorted(kernels)) or "eager" for kernels in (here, elsewhere)
        )
        return f"{here_text} attention ran in place of {elsewhere_text}"


def _attention_kernels(observed: Observed) -> set[str]:
    fused = {s.split("_")[4] for s in observed if s.startswith("_scaled_dot_product_")}
    return fused | ({"math"} if "_safe_softmax" in observed else set())
