"""The variant `openvino`, apart from its engine so that parsing it needs no NumPy."""

from twinrun._backends.settings import Settings
from twinrun._spec import Spec

TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


class OpenVinoSettings(Settings):
    usage = "openvino"
    summary = "converted to OpenVINO, and run on the CPU in the precision that it chooses there"
    options = ("precision",)
    hooked = False

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        given = spec.options.get("precision")
        self.precision = given and self.choice(TYPES.get(given, given), [*TYPES.values()])
