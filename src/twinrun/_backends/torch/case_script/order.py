"""What a script is to do, and how that gets to its process."""

import pickle
import sys
from dataclasses import dataclass
from pathlib import Path

from twinrun._backends.shared.sending import pickled
from twinrun._backends.torch import flags
from twinrun._case import Case
from twinrun._spec import Spec

# A script's roles: it saves on its way, it begins from that checkpoint, or it only trains.
SAVES, LOADS, PLAIN = "saves", "loads", "plain"


@dataclass(frozen=True)
class Saving:
    format: str | None
    fallback: str  # if neither the user nor the case says
    reloads: bool  # the fresh model has another seed, and the last step another batch size


@dataclass(frozen=True)
class Order:
    case: Case | Path
    specs: tuple[Spec, ...]
    compiler: Spec | None
    seed: int
    stop: int
    end: int
    folder: Path  # for the checkpoint
    saving: Saving | None


def write(order: Order, path: Path) -> None:
    path.write_bytes(pickle.dumps((sys.path, flags.for_another_process(), pickled(order))))


def read(path: Path) -> tuple[Order, flags.Flags]:
    """The order, and PyTorch's switches as the caller had them."""
    sys.path[:], switches, content = pickle.loads(path.read_bytes())
    return pickle.loads(content), switches
