"""What another package needs to add a backend or a variant. CONTRIBUTING.md shows how."""

from twinrun._backends.registry import Backend
from twinrun._backends.settings import Settings as Variant
from twinrun._backends.shared.functions import CaseFunctions
from twinrun._errors import CannotRun, NoEffect
from twinrun._opening import Opening
from twinrun._side import (
    Call,
    Entry,
    Failed,
    Hook,
    Key,
    ModelStructure,
    ModuleInfo,
    OperatorStats,
    Optimizer,
    Plan,
    Role,
    Run,
    Seen,
    Segments,
    Side,
    Signature,
    Site,
    Snapshot,
    TensorInfo,
    Traits,
)

__all__ = [
    "Backend",
    "Call",
    "CannotRun",
    "CaseFunctions",
    "Entry",
    "Failed",
    "Hook",
    "Key",
    "ModelStructure",
    "ModuleInfo",
    "NoEffect",
    "Opening",
    "OperatorStats",
    "Optimizer",
    "Plan",
    "Role",
    "Run",
    "Seen",
    "Segments",
    "Side",
    "Signature",
    "Site",
    "Snapshot",
    "TensorInfo",
    "Traits",
    "Variant",
]
