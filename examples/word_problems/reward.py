"""Pay a reply that is an arithmetic expression whose value is the row's answer."""

import ast
import math

OPERATIONS = {
    ast.Add: lambda a, b: a + b,
    ast.Sub: lambda a, b: a - b,
    ast.Mult: lambda a, b: a * b,
    ast.Div: lambda a, b: a / b,
}


def right_value(completions_without_thinking, answer):
    values = (value_of(reply[-1]["content"]) for reply in completions_without_thinking)
    return [float(math.isclose(x, y, rel_tol=1e-3)) for x, y in zip(values, answer, strict=True)]


def value_of(text):
    """Work out an expression of numbers and the four operations. Anything else gives NaN."""

    def value(node):
        match node:
            case ast.Constant(value=number) if type(number) in (int, float):
                return float(number)
            case ast.BinOp(left=left, op=operation, right=right) if type(operation) in OPERATIONS:
                return OPERATIONS[type(operation)](value(left), value(right))
        return math.nan

    try:
        return value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, ArithmeticError):
        return math.nan
