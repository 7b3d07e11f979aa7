"""The zip archives of `torch.save` and of `torch.jit.save`."""

import re
import zipfile

import xxhash

from twinrun._backends.checkpoints import settings
from twinrun._backends.checkpoints.pickles import meanings_for, with_effects, zipped_pickle
from twinrun._backends.checkpoints.spans import Span, member
from twinrun._backends.checkpoints.tree import Node, add_tree, keyed, plain
from twinrun._weights import Entry, Role, Weights

_FAMILY = "TorchScript"
_CODE_DIFFERS = "it is TorchScript's code, and differs; `twinrun check` can run both models"
# TorchScript numbers its classes by how many the process has compiled.
_NUMBERING = re.compile(r"\.___torch_mangle_\d+")


def main_pickle(archive: zipfile.ZipFile) -> str | None:
    """The name of the archive's pickle, if it is one of PyTorch's."""
    return next((name for name in archive.namelist() if re.fullmatch("[^/]*/data.pkl", name)), None)


def open_torch_archive(span: Span, archive: zipfile.ZipFile, main: str) -> Weights:
    folder, meanings, weights = main.removesuffix("data.pkl"), meanings_for(span), Weights()
    add_tree(
        weights, span.path, with_effects(zipped_pickle(span, archive, main), meanings), meanings
    )
    if f"{folder}constants.pkl" not in archive.namelist():
        return weights
    constants = zipped_pickle(span, archive, f"{folder}constants.pkl").content
    others = [(f"CONSTANTS.c{key}", value) for key, value in keyed(enumerate(constants))]
    for name in archive.namelist():
        if name.startswith(f"{folder}extra/"):
            content = member(span, archive, name)
            others.append((name.removeprefix(folder), settings.of_text(content.head(content.size))))
    add_tree(weights, span.path, Node(settings=others, family=_FAMILY), meanings)
    code = _digest(archive, f"{folder}code/", meanings.scripted)
    read = plain(span.path, code)
    weights.add("code", Entry(read, Role.SETTING, family=_FAMILY, unread=_CODE_DIFFERS))
    weights.layout = f"{_FAMILY} {code}"
    return weights


def _digest(archive: zipfile.ZipFile, folder: str, classes: list[str]) -> str:
    """A hash of each module's class, in the modules' order, and of all the other code."""
    sources = {}
    for name in archive.namelist():
        if name.startswith(folder) and name.endswith(".py"):
            module = name.removeprefix(folder).removesuffix(".py").replace("/", ".")
            text = _NUMBERING.sub("", archive.read(name).decode())
            for block in re.finditer(r"(?ms)^(?:class|def) (\w+).*?(?=^(?:class|def) |\Z)", text):
                sources[f"{module}.{block[1]}"] = _in_order(block[0])
    blocks = [*(sources.get(name, name) for name in classes), *sorted({*sources.values()})]
    return xxhash.xxh3_128_hexdigest("\n".join(blocks).encode())


def _in_order(source: str) -> str:
    """A class lists its constants in the order of a set, which changes with the process."""
    lines = source.strip().splitlines()
    constants = {line for line in lines if re.match(r"  \w+ : Final\[", line)}
    return "\n".join([*(line for line in lines if line not in constants), *sorted(constants)])
