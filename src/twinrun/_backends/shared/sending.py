"""A case that is no file, as bytes that a fresh process of this Python can load."""

import pickle
import sys
from importlib.machinery import PathFinder
from types import ModuleType

from twinrun._backends.shared.users import is_users_file
from twinrun._errors import CannotRun, UsageError


def _is_out_of_reach(name: str, module: ModuleType) -> bool:
    """Say whether a fresh process cannot import it, as a test file that pytest loads by path."""
    is_users = is_users_file(getattr(module, "__dict__", {}).get("__file__")) and name != "__main__"
    return is_users and PathFinder.find_spec(name.partition(".")[0]) is None


def pickled(value: object) -> bytes:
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
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise CannotRun(
            f"the case cannot be sent to a fresh process ({error}). Write it as a file"
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def received(path: list[str], content: bytes) -> object:
    """Load what `pickled` gave, with the sender's `sys.path`."""
    sys.path[:] = path
    return pickle.loads(content)
