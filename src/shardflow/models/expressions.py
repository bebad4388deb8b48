"""The arithmetic and the conditions in a table. They have Python's syntax, but can run no code."""

import ast
import functools
import math
import operator
import threading
from collections.abc import Mapping
from typing import Any

import simpleeval

Variables = Mapping[str, Any]
_COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In, ast.NotIn)
_OPERATORS = {
    kind: simpleeval.DEFAULT_OPERATORS[kind]
    for kind in (ast.Add, ast.Sub, ast.USub, ast.Mult, ast.FloorDiv, ast.Not, *_COMPARISONS)
} | {ast.Mod: lambda number, divisor: operator.index(number) % divisor}
_EVALUATOR = simpleeval.SimpleEval(
    _OPERATORS, {"len": len, "min": min, "max": max, "sqrt": math.sqrt}, allowed_attrs={}
)
_EVALUATOR.nodes.pop(ast.JoinedStr)
_IN_USE = threading.Lock()
_FAULTS = (simpleeval.InvalidExpression, SyntaxError, ArithmeticError, LookupError, TypeError, RecursionError)


@functools.lru_cache(1024)
def _parsed(expression: str) -> ast.expr:
    return ast.parse(expression.strip(), mode="eval").body


def evaluate(expression: object, variables: Variables) -> Any:
    """Anything but text stands for itself. Raises ValueError."""
    if not isinstance(expression, str):
        return expression
    try:
        with _IN_USE:
            _EVALUATOR.names = {"true": True, "false": False, **variables}
            return _EVALUATOR.eval(expression, _parsed(expression))
    except simpleeval.NameNotDefined as error:
        raise ValueError(f"the model has no size called {error.name}") from None
    except _FAULTS:
        raise ValueError(
            f"cannot work out `{expression}`. Its syntax is Python's, with // to divide"
        ) from None
