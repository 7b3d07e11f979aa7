"""Paths for functions: the scope of their parameters, or else their own scope and kind."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import nnabla as nn

from twinrun._backends.nnabla.graph import Node
from twinrun._compare import paths
from twinrun._opening import Convention
from twinrun._side import ModelStructure, ModuleInfo

# A weight passes through these on the way to the function that it belongs to.
_VIEWS = ("Reshape", "Transpose", "Broadcast", "Identity")
_COMMON_NAMES = {"W": "weight", "b": "bias"}


def dotted(name: str) -> str:
    """`@block/conv/W` is `block.conv.W`."""
    return ".".join(part.lstrip("@").replace(".", "_") or "_" for part in name.split("/") if part)


def scopes_of(scope: dict[str, Any], model: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """List each scope's dict, with the start of its parameters' names in NNabla."""
    stack, seen = [("", scope)], set()
    modules = [("", model)] if isinstance(model, nn.Module) else []
    while modules:
        prefix, module = modules.pop(0)
        if id(module) not in seen:
            seen.add(id(module))
            stack.append((prefix, module.parameter_scope))
            modules += [(f"{prefix}@{name}/", child) for name, child in module.submodules.items()]
    while stack:
        prefix, scope = stack.pop(0)
        yield prefix, scope
        stack[:0] = [
            (f"{prefix}{n}/", inner) for n, inner in scope.items() if isinstance(inner, dict)
        ]


def name_functions(
    nodes: Sequence[Node], scopes: Mapping[int, str], labels: Mapping[Any, tuple[str, str]]
) -> list[tuple[str, ModuleInfo]]:
    """Give each function a path. `labels` has the name and source of those that a file named."""
    owners: dict[str, tuple[str, object]] = {}
    taken, counts, found = set(scopes.values()), Counter[str](), []
    for node in nodes:
        label, source = labels.get(node.function, ("", node.origin.source if node.origin else None))
        info = ModuleInfo(node.kind, source, node.settings, operator=True)
        owner = paths.parent(next(filter(None, node.held), ""))
        same = info.kind, info.settings
        if owner and node.kind not in _VIEWS and owners.setdefault(owner, same) == same:
            found.append((owner, info))
            continue
        scope = scopes.get(node.origin.scope, "") if node.origin else ""
        path = stem = dotted(label) or paths.join(scope, dotted(node.kind))
        while path in taken:
            counts[stem] += 1
            path = f"{stem}_{counts[stem] + 1}"
        taken.add(path)
        found.append((path, info))
    return found


def conventions(structure: ModelStructure) -> dict[str, Convention]:
    """A norm's tensors have axes of length 1 here, which no convention can take away."""
    found = {}
    for name in (name for info in structure.tensors.values() for name in info.names):
        if common := _COMMON_NAMES.get(paths.last(name)):
            is_matrix = (
                common == "weight" and structure.modules[paths.parent(name)].kind == "Affine"
            )
            found[name] = Convention((common,), (1, 0) if is_matrix else None)
    return found
