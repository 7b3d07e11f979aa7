"""What a script is to do, and how that gets to its process."""

import pickle
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from twinrun._case import Case
from twinrun._errors import Unavailable, UsageError
from twinrun._frameworks.torch import flags
from twinrun._frameworks.torch.surroundings import is_users_file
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


def _is_out_of_reach(name: str, module: ModuleType) -> bool:
    """As a test file is when pytest imports it by its path."""
    own = is_users_file(getattr(module, "__dict__", {}).get("__file__")) and name != "__main__"
    return own and PathFinder.find_spec(name.partition(".")[0]) is None


def write(order: Order, path: Path) -> None:
    try:
        import cloudpickle
    except ImportError:
        raise UsageError("This needs cloudpickle. Run `pip install cloudpickle`.") from None
    known = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in [*sys.modules.items()]
        if name not in known and _is_out_of_reach(name, module) and module.__name__ == name
    ]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        content = cloudpickle.dumps(order)
    except Exception as error:
        raise Unavailable(
            f"it cannot run here: the case cannot be sent to a fresh process ({error}). Write it "
            "as a file"
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    path.write_bytes(pickle.dumps((sys.path, dict(flags.current()), content)))


def read(path: Path) -> tuple[Order, flags.Flags]:
    """The order, and PyTorch's switches as the caller had them."""
    sys.path[:], switches, content = pickle.loads(path.read_bytes())
    return pickle.loads(content), switches
