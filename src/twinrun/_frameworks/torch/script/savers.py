"""Checkpoint writers that open their files in native code, which no audit hook sees."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch


def announce(protect: Callable[[Any], None]) -> None:
    """Have each call `protect` with its file's name before it writes."""

    def wrap(holder: Any, name: str, position: int, keyword: str) -> None:
        plain = getattr(holder, name)

        @functools.wraps(plain)
        def announced(*args: Any, **kwargs: Any) -> Any:
            protect(args[position] if len(args) > position else kwargs.get(keyword))
            return plain(*args, **kwargs)

        setattr(holder, name, announced)

    wrap(torch, "save", 1, "f")
    wrap(torch.serialization, "save", 1, "f")
    wrap(vars(torch.jit)["RecursiveScriptModule"], "save", 1, "f")
    wrap(torch.jit, "save", 1, "f")
    wrap(torch.export, "save", 1, "f")
    if importlib.util.find_spec("safetensors"):
        for module in map(importlib.import_module, ("safetensors.numpy", "safetensors.torch")):
            wrap(module, "serialize_file", 1, "filename")
        wrap(importlib.import_module("safetensors"), "serialize_file", 1, "filename")
