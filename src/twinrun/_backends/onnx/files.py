"""Read a model file, or say why it cannot be one."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, inliner

from twinrun._backends.onnx.protos import nodes_in
from twinrun._errors import UsageError

# Protocol buffers hold no more, and the graph is rewritten in memory.
LARGEST = 2**31 - 2**20
_LFS = b"version https://git-lfs"


def read_model(path: Path) -> onnx.ModelProto:
    _check_size(path, path.stat().st_size)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    if content.startswith(_LFS):
        raise UsageError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise UsageError(
            f"{path} is not an ONNX model, or is damaged or cut short. Export or copy it again."
        )
    _read_external_data(path, model)
    return inlined(model)


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its functions written out, as the runtime runs them.

    ONNX's inliner forgets a function's default attributes, and skips one of another opset.
    """
    if not model.functions:
        return model
    versions = {opset.domain: opset.version for opset in model.opset_import}
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for opset in (opset for function in model.functions for opset in function.opset_import):
        opset.version = versions.get(opset.domain, opset.version)
    for node in (node for graph in (model.graph, *model.functions) for node in nodes_in(graph)):
        given = {attribute.name for attribute in node.attribute}
        known = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(attribute for attribute in known if attribute.name not in given)
    return inliner.inline_local_functions(model)


def _check_size(path: Path, size: int) -> None:
    if size > LARGEST:
        raise UsageError(
            f"{path} holds {size / 1e9:.1f} GB, and the limit is 2 GB. "
            "Check a part of it, cut out with onnx.utils.extract_model."
        )


def _read_external_data(path: Path, model: onnx.ModelProto) -> None:
    outside = [t for t in model.graph.initializer if external_data_helper.uses_external_data(t)]
    try:
        names = {external_data_helper.ExternalDataInfo(tensor).location for tensor in outside}
        files = [path.parent / name for name in sorted(names)]
        if absent := next((file for file in files if not file.is_file()), None):
            raise UsageError(
                f"{path} keeps its weights in {absent}, which is missing. Copy it too."
            )
        _check_size(path, sum(file.stat().st_size for file in files))
        external_data_helper.load_external_data_for_model(model, str(path.resolve().parent))
    except UsageError:
        raise
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise UsageError(
            f"{path}: its external weights cannot be read ({error}). "
            "Keep them whole, as plain files in the model's folder."
        ) from None
