"""List the graph that Inductor generated its code from, by the text that it keeps of it.

That text comes from a cache along with the code, so reading it takes no compilation.
"""

import ast
from collections.abc import Iterator

from twinrun._backends.torch.engines.listing import add_operator
from twinrun._listing import Listing, Op, Term

_FILLS = {"full": 1, "scalar_tensor": 0}  # and which argument is the number


def add_printed(listing: Listing, text: str) -> None:
    """Add an FX graph as `print_readable` writes it. Its terms have no sizes."""
    terms: dict[str, Term] = {}

    def term(node: ast.expr) -> Term:
        if isinstance(node, ast.Name):
            return terms.setdefault(node.id, Term())
        return Term(number=_number(node))

    for name, value in _assignments(text):
        if isinstance(value, ast.Subscript):
            terms[name] = listing.add(Op.SAME, [term(value.value)], None)
        elif isinstance(value, ast.Call):
            words = ast.unparse(value.func).split(".")
            operator = words[3] if words[:2] == ["torch", "ops"] and len(words) > 3 else ""
            given = [term(argument) for argument in value.args]
            alpha = next((_number(k.value) for k in value.keywords if k.arg == "alpha"), 1)
            terms[name] = add_operator(listing, operator, given, alpha, None)
            if len(given) > _FILLS.get(operator, len(given)):
                terms[name].number = given[_FILLS[operator]].number


def _assignments(text: str) -> Iterator[tuple[str, ast.expr]]:
    for line in text.splitlines():
        try:
            statements = ast.parse(line.strip()).body
        except SyntaxError:  # the head of a class or a function
            continue
        for statement in statements[:1]:
            if isinstance(statement, ast.AnnAssign) and statement.value:
                yield ast.unparse(statement.target), statement.value
            elif isinstance(statement, ast.Assign):
                yield ast.unparse(statement.targets[0]), statement.value


def _number(node: ast.expr) -> float | None:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return None if (number := _number(node.operand)) is None else -number
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return float(node.value)
    return None
