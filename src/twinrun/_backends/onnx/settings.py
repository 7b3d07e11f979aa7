"""The `onnxruntime` variant as it is written. It can be checked without the runtime."""

from twinrun._backends.settings import Settings
from twinrun._errors import is_installed
from twinrun._spec import Spec


class RuntimeSettings(Settings):
    usage = "onnxruntime[:LEVEL]"
    summary = "in ONNX Runtime, optimized: disable, basic, extended, layout or all (default)"
    options = ("provider", "off", "dynamic")
    hooked, opaque = False, True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        levels = "disable", "basic", "extended", "layout", "all"
        self.level = self.choice(spec.argument or "all", levels)
        self.provider = spec.options.get("provider", "cpu")
        self.dynamic = self.flag("dynamic")


def missing(*packages: str) -> str | None:
    """What to say if some of these are not installed."""
    absent = " ".join(name for name in packages if not is_installed(name))
    return f"install it with `pip install {absent}`" if absent else None
