"""What another package needs to add a backend or a variant. CONTRIBUTING.md shows how."""

from twinrun._errors import CannotRun, NoEffect
from twinrun._frameworks.registry import Backend
from twinrun._frameworks.settings import Settings as Variant
from twinrun._frameworks.shared.functions import CaseFunctions
from twinrun._opening import Opening
from twinrun._side import (
    Call,
    Entry,
    Failed,
    Layout,
    ModuleInfo,
    Optimizer,
    Plan,
    Role,
    Run,
    Seen,
    Side,
    Site,
    Snapshot,
    Tap,
    TensorInfo,
    Traits,
    Work,
)

__all__ = [
    "Backend",
    "Call",
    "CannotRun",
    "CaseFunctions",
    "Entry",
    "Failed",
    "Layout",
    "ModuleInfo",
    "NoEffect",
    "Opening",
    "Optimizer",
    "Plan",
    "Role",
    "Run",
    "Seen",
    "Side",
    "Site",
    "Snapshot",
    "Tap",
    "TensorInfo",
    "Traits",
    "Variant",
    "Work",
]
