"""llama.cpp as an engine that shows its tensors, through the callback of its scheduler."""

import ctypes
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from twinrun._backends.checkpoints.failures import reading
from twinrun._dump import Dump, Grid, Quantization
from twinrun._errors import CannotRun, UsageError
from twinrun._report import Phase
from twinrun._side import Array, Failed, Failure
from twinrun._trace.store import glance

# Its names for what a block's modules give. A name may come again, as after the rotation.
_SHOWN = (
    *("inp_embd", "attn_norm", "Qcur", "Kcur", "Vcur", "kqv_out", "attn_out"),
    *("ffn_inp", "ffn_norm", "ffn_gate", "ffn_up", "ffn_out", "l_out", "result_norm"),
)
_ROTATED = {"attn_q": "Qcur", "attn_k": "Kcur"}
_FLOATS = {"F32": None, "F16": "float16", "BF16": "bfloat16"}
_LINES = 20
_BLOCK = 32  # elements with one scale, in its weights and in the activations that meet them


class _Header(ctypes.Structure):
    """The first fields of a `ggml_tensor`."""

    _fields_ = (("type", ctypes.c_int), ("buffer", ctypes.c_void_p), ("ne", ctypes.c_int64 * 4))


def _in_halves(array: Array, heads: int) -> Array:
    """Undo a converter's permutation: llama.cpp rotates pairs, and transformers a head's halves."""
    if array.shape[1] % (2 * heads):
        return array
    return array.reshape(len(array), heads, -1, 2).swapaxes(2, 3).reshape(array.shape)


def _frequencies(reader: Any) -> dict[str, Array]:
    """Give the rotary frequencies that a Llama's settings imply, unless the file rescales them."""
    settings = {
        name.removeprefix("llama."): field.contents()
        for name, field in reader.fields.items()
        if name.startswith("llama.")
    }
    is_scaled = any(tensor.name.startswith("rope_") for tensor in reader.tensors)
    if is_scaled or "rope.scaling.type" in settings or "rope.freq_base" not in settings:
        return {}
    width = settings["embedding_length"] // settings["attention.head_count"]
    width = settings.get("rope.dimension_count", width)
    return {"*.inv_freq": settings["rope.freq_base"] ** -(np.arange(0, width, 2) / width)}


@cache
def _log(api: Any) -> tuple[deque[str], object]:
    """Keep the library's latest lines off the terminal. The cache keeps the callback alive."""
    said = deque[str](maxlen=_LINES)
    callback = api.llama_log_callback(
        lambda level, text, _: said.append(text.decode(errors="replace"))
    )
    api.llama_log_set(callback, None)
    return said, callback


class LlamaDumper:
    """Runs a GGUF file on the CPU, with a float32 cache and without flash attention."""

    def __init__(self, path: Path) -> None:
        try:
            import gguf
            from llama_cpp import llama_cpp
        except ImportError:
            raise CannotRun(
                "llama.cpp is missing; install it with `pip install llama-cpp-python gguf`"
            ) from None
        self._path, self._api = path, llama_cpp
        with reading(path):
            reader = gguf.GGUFReader(path)
            stored = [(tensor.tensor_type, tensor.n_elements) for tensor in reader.tensors]
            self._tables = _frequencies(reader)
        self._precision = max((_FLOATS.get(kind.name) or "" for kind, _ in stored), default="")
        sizes = [
            (n, *gguf.GGML_QUANT_SIZES[kind]) for kind, n in stored if kind.name not in _FLOATS
        ]
        weights = tuple((n, Grid(8 * size // block, _BLOCK)) for n, block, size in sizes)
        group = max((block for _, block, _ in sizes), default=_BLOCK)
        self._quantization = Quantization(weights, Grid(8, group)) if weights else None
        self._model = model = self._load()
        self._heads = {
            "Qcur": llama_cpp.llama_model_n_head(model),
            "Kcur": llama_cpp.llama_model_n_head_kv(model),
        }

    def _load(self) -> Any:
        api, said = self._api, _log(self._api)[0]
        api.llama_backend_init()
        parameters = api.llama_model_default_params()
        parameters.n_gpu_layers = 0
        said.clear()
        if not (model := api.llama_model_load_from_file(bytes(self._path), parameters)):
            cause = next((line.strip() for line in said if "error" in line), "no cause is given")
            raise UsageError(f"llama.cpp cannot load {self._path} ({cause}). Convert it again.")
        weakref.finalize(self, api.llama_model_free, model)
        return model

    def __call__(self, step: int, inputs: Mapping[str, Array]) -> Dump:
        tokens = (a for a in inputs.values() if a.ndim == 2 and a.dtype.kind in "iu")
        if (ids := inputs.get("input_ids", next(tokens, None))) is None:
            raise UsageError(f"{self._path} takes token ids, and the batch holds none. Give some.")
        known = self._api.llama_vocab_n_tokens(self._api.llama_model_get_vocab(self._model))
        if ids.max() >= known:
            raise UsageError(
                f"{self._path} has {known:,} tokens, and the batch holds id {ids.max():,}. "
                "Check that it is a file of this model."
            )
        real = inputs.get("attention_mask", np.ones_like(ids)) != 0
        tensors: dict[str, Array] = {}
        for number, (row, kept) in enumerate(zip(ids, real, strict=True)):
            for name, array in self._run(row[kept], known).items():
                whole = tensors.setdefault(name, np.zeros((*ids.shape, array.shape[1]), np.float32))
                whole[number, kept] = array
        return Dump(
            str(self._path),
            {name: glance(array) for name, array in tensors.items()},
            self._precision or None,
            self._quantization,
            outputs=("logits",),
            is_complete=True,
            weights=self._weights,
            evidence=("llama.cpp ran it with a float32 cache, and without flash attention",),
        )

    def _weights(self) -> Iterator[tuple[str, Array]]:
        import gguf

        yield from self._tables.items()
        for tensor in gguf.GGUFReader(self._path).tensors:
            array = gguf.dequantize(tensor.data, tensor.tensor_type)
            yield tensor.name, array
            if heads := self._heads.get(_ROTATED.get(["", *tensor.name.split(".")][-2], "")):
                rows = _in_halves(array.reshape(len(array), -1).T, heads)
                yield tensor.name, rows.T.reshape(array.shape)

    def _run(self, ids: Array, known: int) -> dict[str, Array]:
        """Decode one sequence, and give each tensor with a row for each token."""
        api, library, found = self._api, self._api._lib, dict[str, Array]()
        library.ggml_get_name.restype = ctypes.c_char_p
        library.ggml_is_contiguous.restype = ctypes.c_bool

        def see(address: int, is_asked: bool, data: object) -> bool:
            tensor, header = ctypes.c_void_p(address), _Header.from_address(address)
            name, size = library.ggml_get_name(tensor).decode(), int(np.prod(header.ne))
            is_plain = header.type == 0 and library.ggml_is_contiguous(tensor)
            is_wanted = is_plain and name.partition("-")[0] in _SHOWN and size % len(ids) == 0
            if is_wanted and not is_asked and " " not in name:
                array = np.empty((len(ids), size // len(ids)), np.float32)
                place = array.ctypes.data_as(ctypes.c_void_p)
                library.ggml_backend_tensor_get(tensor, place, *map(ctypes.c_size_t, (0, 4 * size)))
                found.setdefault(name, array)
                if heads := self._heads.get(name.partition("-")[0]):
                    found.setdefault(f"{name} in halves", _in_halves(array, heads))
            return is_wanted or not is_asked

        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = settings.n_ubatch = max(len(ids), 64)
        settings.type_k = settings.type_v = settings.flash_attn_type = 0
        settings.cb_eval = callback = api.ggml_backend_sched_eval_callback(see)
        context, batch = (
            api.llama_init_from_model(self._model, settings),
            api.llama_batch_init(len(ids), 0, 1),
        )
        try:
            batch.n_tokens = len(ids)
            for position, token in enumerate(ids.tolist()):
                batch.token[position], batch.pos[position] = token, position
                batch.n_seq_id[position], batch.seq_id[position][0] = 1, 0
                batch.logits[position] = True
            if status := api.llama_decode(context, batch) if context else "no context":
                raise Failed(Failure(Phase.FORWARD, None, f"llama_decode gives {status}"))
            logits = np.ctypeslib.as_array(api.llama_get_logits(context), (len(ids), known))
            return {**found, "logits": logits.copy()}
        finally:
            api.llama_batch_free(batch)
            api.llama_free(context)
            del callback
