"""How one entry of a file of weights differs from the reference's."""

import math
import re
from dataclasses import dataclass

import numpy as np

from twinrun._dtypes import name_of
from twinrun._judge.distance import is_float
from twinrun._judge.stored import how_far_beyond, same_bits
from twinrun._report import count
from twinrun._secrets import is_secret_name, masked
from twinrun._side import Array
from twinrun._weights import Entry, Quantized, writable

_SHORT_INTEGERS = ("int2", "uint2", "int4", "uint4")
_SHOWN = 60  # characters of a text
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{16}")  # as a key is, under whatever name


@dataclass(frozen=True)
class Difference:
    """Two entries whose bits differ.

    Attributes:
        arrays: The candidate's and the reference's, if both could be read as numbers.
        fault: Completes "NAME ...". None if rounding explains the difference.
        doubt: Why the two cannot be judged, if they cannot.
    """

    arrays: tuple[Array, Array] | None = None
    fault: str | None = None
    error: float | None = None
    doubt: str | None = None


def compare_entries(name: str, candidate: Entry, reference: Entry) -> Difference | None:
    """Say how two entries differ, or give None if they are the same, bit for bit."""
    unread = reference.unread or candidate.unread
    if not (candidate.read and reference.read) or bool(candidate.unread) != bool(reference.unread):
        return Difference(doubt=unread)
    if _same_codes(candidate.quantized, reference.quantized):
        return None
    cand, ref = _plain(candidate.read()), _plain(reference.read())
    cand, ref = _typed_like(cand, ref), _typed_like(ref, cand)
    if _are_same(cand, ref):
        return None
    if unread:
        return Difference(doubt=unread)
    if _is_opaque(cand) != _is_opaque(ref):
        return Difference(doubt="one file holds it as bare bytes, and does not say of which type")
    found = _judge(name, cand, ref)
    kinds = [entry.quantized and entry.quantized.kind for entry in (candidate, reference)]
    if found.fault and kinds[0] != kinds[1] and cand.shape == ref.shape:
        forms = " against ".join(kind or "unquantized" for kind in kinds)
        return Difference(doubt=f"it is {forms}, which may be why it {found.fault}")
    return found


def _are_same(candidate: Array, reference: Array) -> bool:
    """Whether numbers have the same bits, or anything else the same elements."""
    if candidate.shape != reference.shape:
        return False
    if not (candidate.dtype.hasobject or reference.dtype.hasobject) and same_bits(
        candidate, reference
    ):
        return True
    return (
        not (_is_numbers(candidate) and _is_numbers(reference))
        and not _unequal(candidate, reference).any()
    )


def _same_codes(candidate: Quantized | None, reference: Quantized | None) -> bool:
    """Dequantizing takes far longer than comparing."""
    if not (candidate and reference and candidate.stored and reference.stored):
        return False
    return candidate.kind == reference.kind and same_bits(candidate.stored(), reference.stored())


def _plain(array: Array) -> Array:
    """Give an array in this machine's byte order, with a complex number as a pair."""
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if name_of(array.dtype) in _SHORT_INTEGERS:
        return array.astype(np.int8)
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _is_opaque(array: Array) -> bool:
    return array.dtype.type is np.void and not array.dtype.names


def _typed_like(array: Array, other: Array) -> Array:
    """NumPy's files keep most 8-bit floats as bare bytes. The other file may know their type."""
    fits = is_float(other.dtype) and array.itemsize == other.itemsize == 1
    return array.view(other.dtype) if fits and _is_opaque(array) else array


def _is_numbers(array: Array) -> bool:
    return array.dtype.kind in "biu" or is_float(array.dtype)


def _unequal(candidate: Array, reference: Array) -> Array:
    """Find where two arrays of one shape differ, of which at least one is not of numbers."""
    if candidate.dtype == reference.dtype and not candidate.dtype.hasobject:
        return np.asarray(candidate != reference)
    pairs = zip(candidate.reshape(-1).tolist(), reference.reshape(-1).tolist(), strict=True)
    return np.array([_text(a) != _text(b) for a, b in pairs], bool).reshape(candidate.shape)


def _text(element: object) -> object:
    """HDF5 and Python 2 keep text as bytes."""
    if isinstance(element, bytes):
        return element.decode(errors="surrogateescape")
    return repr(element) if isinstance(element, tuple) or element != element else element


def _judge(name: str, candidate: Array, reference: Array) -> Difference:
    arrays = (candidate, reference) if _is_numbers(candidate) and _is_numbers(reference) else None
    if candidate.shape != reference.shape:
        shapes = f"has shape {list(candidate.shape)}, and the reference's {list(reference.shape)}"
        return Difference(arrays, shapes)
    if arrays is None:
        return Difference(fault=_in_words(name, candidate, reference))
    # A pickle holds an array at any offset, and the compiled loops need it aligned.
    arrays = np.require(candidate, requirements="A"), np.require(reference, requirements="A")
    wrong, apart = how_far_beyond(*arrays)
    if not wrong:
        return Difference(arrays)
    text = f"differs in {wrong:,} of {count(candidate.size, 'element')}"
    if apart and 0 < apart.relative < math.inf:
        return Difference(arrays, f"{text}, by {apart.relative:.1e} of its size", apart.relative)
    return Difference(arrays, text)


def _in_words(name: str, candidate: Array, reference: Array) -> str:
    wrong = np.flatnonzero(_unequal(candidate, reference))
    text = f"differs in {wrong.size:,} of {count(candidate.size, 'element')}"
    elements = [array.flat[wrong[0]] for array in (candidate, reference)]
    texts = [str(element) for element in elements if isinstance(element, str | bytes)]
    is_secret = any(is_secret_name(name) or masked(t) != t or _RANDOM.search(t) for t in texts)
    if is_secret or _is_opaque(candidate):
        return text
    values = "is {}, and the reference's {}".format(*(writable(str(e)[:_SHOWN]) for e in elements))
    return values if candidate.size == 1 else f"{text}: element {wrong[0]} {values}"
