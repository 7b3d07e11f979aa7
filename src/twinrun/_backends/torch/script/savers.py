"""Checkpoint functions that open their files in native code, past Python's file functions."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

Redirect = Callable[[Any], Any]


def redirect(for_writing: Redirect, for_reading: Redirect) -> None:
    """Have each take, in place of its file's name, what one of these two makes of it."""
    _wrap(torch, "save", 1, "f", for_writing)
    _wrap(torch.serialization, "save", 1, "f", for_writing)
    _wrap(vars(torch.jit)["RecursiveScriptModule"], "save", 1, "f", for_writing)
    _wrap(torch.jit, "save", 1, "f", for_writing)
    _wrap(torch.export, "save", 1, "f", for_writing)
    _wrap(torch, "load", 0, "f", for_reading)
    _wrap(torch.jit, "load", 0, "f", for_reading)
    if importlib.util.find_spec("safetensors"):
        for name in ("safetensors.numpy", "safetensors.torch", "safetensors"):
            module = importlib.import_module(name)
            _wrap(module, "serialize_file", 1, "filename", for_writing)
            if hasattr(module, "load_file"):
                _wrap(module, "load_file", 0, "filename", for_reading)


def _wrap(holder: Any, name: str, position: int, keyword: str, place: Redirect) -> None:
    plain = getattr(holder, name)

    @functools.wraps(plain)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            args = (*args[:position], place(args[position]), *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = place(kwargs[keyword])
        return plain(*args, **kwargs)

    setattr(holder, name, redirected)
