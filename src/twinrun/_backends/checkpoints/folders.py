"""What an argument of `diff` holds: each file of a folder, with its shards as one."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from twinrun._backends.checkpoints import distributed, orbax, settings, shards
from twinrun._backends.checkpoints.failures import lazily, reading
from twinrun._backends.checkpoints.opening import open_file, open_weights, opener_of
from twinrun._backends.checkpoints.spans import Span, is_inside
from twinrun._errors import UsageError
from twinrun._weights import Content, File, Saved, Unsupported, Weights, writable

# A folder of checkpoints from a thousand ranks has a tenth of this.
MOST_FILES = 100_000

_OF_TOOLS = re.compile(r"\.git.*|\.cache|\.ipynb_checkpoints|__pycache__|\.ds_store|\._.*")
_DOCUMENTS = re.compile(
    r"""
      (readme|license|licence|notice|changelog|notes?|stdout|stderr|logs?)(\.txt)?
    | .*[._-]logs?\.txt
    | .*\.(md|rst|html|pdf|png|jpe?g|gif|svg|log|lock) | .*\.tfevents\..*
    | thumbs\.db | desktop\.ini | nohup\.out | slurm-.*\.out
    | _checkpoint_metadata | commit_success\.txt
    """,
    re.VERBOSE,
)
_INDEX = re.compile(r".*\.(index(\.\w+)?|weights)\.json")
_NUMBERED = re.compile(r"-\d{5}-of-(\d{5})")
# A file with such a name is an error if it cannot be read. Any other is compared as bytes.
_OF_WEIGHTS = re.compile(
    r".*\.(safetensors|pt|pth|ckpt|npz|npy|h5|hdf5|keras|onnx|gguf|pdparams|pdopt)"
    r"|.*model(-.*)?\.(bin|msgpack)"
)
# Bare bytes that another file describes. They may begin like any format.
_OF_OTHER_FILES = (".distcp", ".data", ".onnx_data")
_TRAINING = re.compile(
    r"(optim|optimizer|scheduler|scaler|sampler|rng_state|random_states|training_args|dl_state_dict)"
    r"([_.-].*)?|.*\.pdopt"
)
_ENDINGS = re.compile(r"\.(safetensors|bin|pt|pth|h5|msgpack|ot|index|json|weights)\b")
_MODEL, _MODEL_FILES = "model", re.compile(r"(pytorch|tf|flax|rust)_model")


def list_saved(path: Path) -> Saved:
    """List a folder's files, or take one file. None is opened yet."""
    if not path.is_dir():
        file = _named_file(path)
        return Saved(str(path), [file], file, is_folder=False)
    with reading(path):
        paths = {member.relative_to(path).as_posix(): member for member in _walk(path)}
        documents = {
            name for name, member in paths.items() if _DOCUMENTS.fullmatch(member.name.lower())
        }
        files, stale = _files(
            {name: member for name, member in paths.items() if name not in documents}
        )
    if all(file.content is Content.SETTINGS for file in files):
        raise UsageError(f"{path} is a folder with no file of weights. Name the file.")
    return Saved(
        str(path),
        files,
        _main(files),
        is_folder=True,
        left_out=[*map(writable, [*stale, *sorted(documents)])],
    )


def _named_file(path: Path) -> File:
    """As in llama.cpp, the first shard of a GGUF model stands for them all."""
    if path.is_file() and re.search(r"(?i)-00001-of-\d{5}\.gguf$", path.name):
        whole = _name_of_set(path.name)
        siblings = sorted(
            other for other in path.parent.iterdir() if _name_of_set(other.name) == whole
        )
        return _file(path.name, Content.WEIGHTS, siblings, partial(_open_set, siblings))
    return _file(path.name, Content.WEIGHTS, [path], partial(open_weights, path))


def _walk(root: Path) -> Iterator[Path]:
    """Links are followed, as in a cache of Hugging Face's, but not back into an outer folder."""
    waiting, count = [(root, [root.resolve()])], 0
    while waiting:
        folder, outer = waiting.pop()
        for name in sorted(os.listdir(folder)):
            if (count := count + 1) > MOST_FILES:
                raise UsageError(f"{root} has over {MOST_FILES:,} files. Name a folder in it.")
            if _OF_TOOLS.fullmatch(name.lower()):
                continue
            if (path := folder / name).is_dir():
                if not any(folder.is_relative_to(path.resolve()) for folder in outer):
                    waiting.append((path, [*outer, path.resolve()]))
            elif "wandb" in path.relative_to(root).parts and not _OF_WEIGHTS.fullmatch(
                name.lower()
            ):
                continue  # the tracker's logs
            elif path.is_file() or not path.exists():  # a broken link must not pass in silence
                yield path


def _file(
    name: str, content: Content, paths: Sequence[Path], opener: Callable[[ExitStack], Weights]
) -> File:
    place = PurePosixPath(name)
    if content is Content.WEIGHTS and _TRAINING.fullmatch(place.name.lower()):
        content = Content.TRAINING
    stem = _ENDINGS.sub("", place.name.lower()) or place.name
    is_model = distributed.METADATA.fullmatch(stem) or _MODEL_FILES.fullmatch(stem)
    purpose = (place.parent / (_MODEL if is_model else stem)).as_posix()
    raw = [lazily(path, lambda file: Span.whole(file).array(), path) for path in paths]
    return File(writable(name), purpose, content, paths, opener, raw)


def _files(paths: dict[str, Path]) -> tuple[list[File], list[str]]:
    """A folder's files, with each set of shards as one, and the names of its stale indexes."""
    files, stale = [], []
    for name, index in paths.items():
        if not _INDEX.fullmatch(name.lower()) or (places := shards.read_index(index)) is None:
            continue
        shard_paths = [index.parent / shard for shard in places if is_inside(shard)]
        # An unsharded save after a sharded one deletes the shards, and leaves their index.
        whole = index.with_name(re.sub(r"(?i)\.index|\.json$", "", index.name))
        if whole.is_file() and not all(shard.exists() for shard in shard_paths):
            stale.append(name)
        else:
            files.append(
                _file(name, Content.WEIGHTS, [index, *shard_paths], partial(open_weights, index))
            )
    for name, path in paths.items():
        if path.name == orbax.METADATA:
            parts = [each for each in paths.values() if orbax.is_part(each, path.parent)]
            file = _file(name, Content.WEIGHTS, parts, partial(_open_orbax, path))
            # A manager keeps a checkpoint's only item in a folder of this name.
            item = PurePosixPath(name).parent
            purpose = (item.parent if item.name == "default" else item) / _MODEL
            shown = item.as_posix() if item.name else name
            files.append(replace(file, name=writable(shown), purpose=purpose.as_posix()))
    taken = {path for file in files for path in file.paths} | {paths[name] for name in stale}
    sets = defaultdict(list)
    for name, path in paths.items():
        if path not in taken:
            sets[_name_of_set(name)].append(name)
    for name, members in sets.items():
        shard_paths = [paths[member] for member in members]
        if members == [name]:
            files.append(_single(name, shard_paths[0]))
        elif distributed.METADATA.fullmatch(shard_paths[0].name):
            files.append(
                _file(name, Content.WEIGHTS, shard_paths, partial(open_file, shard_paths[0]))
            )
        else:
            whole_name = _NUMBERED.sub("", name)
            is_free = whole_name not in paths and all(file.name != whole_name for file in files)
            shown = whole_name if is_free else members[0]
            files.append(
                _file(shown, Content.WEIGHTS, shard_paths, partial(_open_set, shard_paths))
            )
    return sorted(files, key=lambda file: file.name), stale


def _name_of_set(name: str) -> str:
    """What the shards of one set have in common. Any other file has its own name."""
    place = PurePosixPath(name)
    if re.fullmatch(r"__\d+\.metadata", place.name):
        return place.with_name("__0.metadata").as_posix()
    if _OF_WEIGHTS.fullmatch(place.name.lower()):
        return place.with_name(_NUMBERED.sub(r"-00000-of-\1", place.name)).as_posix()
    return name


def _open_set(paths: Sequence[Path], stack: ExitStack) -> Weights:
    total = int(_NUMBERED.findall(paths[0].name)[-1])
    if len(paths) < total:
        raise Unsupported(f"{paths[0]} is one of {total} shards, and not all are there. Copy them.")
    return shards.open_shards(paths, partial(open_file, stack=stack))


def _single(name: str, path: Path) -> File:
    lower = path.name.lower()
    if _OF_WEIGHTS.fullmatch(lower) or not path.exists():
        return _file(name, Content.WEIGHTS, [path], partial(open_file, path))
    if lower.endswith(".json") or orbax.is_json(path):
        return _file(name, Content.SETTINGS, [path], partial(_open_settings, path))
    if not lower.endswith(_OF_OTHER_FILES) and os.access(path, os.R_OK) and opener_of(path):
        return _file(name, Content.WEIGHTS, [path], partial(_open_if_possible, path))
    return _file(name, Content.OTHER, [path], partial(_refuse, path))


def _open_orbax(path: Path, stack: ExitStack) -> Weights:
    return orbax.open_orbax(path)


def _open_settings(path: Path, stack: ExitStack) -> Weights:
    with reading(path):
        return settings.open_json(path)


def _open_if_possible(path: Path, stack: ExitStack) -> Weights:
    """Open a file, unless its first bytes look like a format's only by chance."""
    try:
        return open_file(path, stack)
    except Unsupported:
        raise
    except UsageError:
        if distributed.METADATA.fullmatch(path.name):
            raise
        return _refuse(path, stack)


def _refuse(path: Path, stack: ExitStack) -> Weights:
    raise Unsupported(f"{path} is in no format that diff reads.")


def _main(files: Sequence[File]) -> File | None:
    """The model's own weights: those that a loader would take, or the folder's only ones."""
    weights = [file for file in files if file.content is Content.WEIGHTS and "/" not in file.name]
    safe = [file for file in weights if ".safetensors" in file.name.lower()]
    usual = [file for file in weights if file.purpose == _MODEL]

    def rank(file: File) -> tuple[bool, bool, bool]:
        name = file.name.lower()
        return file not in safe, not name.startswith("pytorch_model"), name.endswith(".json")

    if usual:
        return min(usual, key=rank)
    indexes = [file for file in weights if file.name.lower().endswith(".json")]
    return next((group[0] for group in (indexes, safe, weights) if len(group) == 1), None)
