"""PyTorch's symbolic sizes: their values in a call, and the same sizes in a graph's dims."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.utils._pytree import tree_leaves

from snell.ir import dtypes, symbolic
from snell.tensor.tensor import Tensor

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
Symbol = Any
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": symbolic.maximum,
    "Min": symbolic.minimum,
}
_REAL: dict[str, Callable[..., Tensor]] = {
    "ToFloat": lambda x: x,
    "Add": lambda *x: functools.reduce(operator.add, x),
    "Mul": lambda *x: functools.reduce(operator.mul, x),
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "FloatPow": operator.pow,
    "OpaqueUnaryFn_sqrt": Tensor.sqrt,
    "OpaqueUnaryFn_log": Tensor.log,
}
# A condition as a number that is negative where it fails, from its operands or their numbers
_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    ">=": lambda a, b: a - b,
    ">": lambda a, b: a - b - 1,
    "<=": lambda a, b: b - a,
    "<": lambda a, b: b - a - 1,
    "==": lambda a, b: symbolic.minimum(a - b, b - a),
    "!=": lambda a, b: symbolic.maximum(a - b, b - a) - 1,
}


def is_number(value: object) -> bool:
    return isinstance(value, (*SYMBOLIC, int, float))


def is_symbol(value: object) -> bool:
    return isinstance(value, SYMBOLIC) and bool(value.node.expr.is_Symbol)


def parts(value: Any) -> Iterator[Any]:
    """The symbolic numbers in a traced value."""
    for leaf in tree_leaves(value):
        is_strided = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
        numbers = (*leaf.shape, *leaf.stride(), leaf.storage_offset()) if is_strided else [leaf]
        yield from (x for x in numbers if isinstance(x, SYMBOLIC))


def free(value: Any) -> dict[Symbol, Any]:
    """The symbols of a traced value, each with the environment that knows its range."""
    return {
        symbol: x.node.shape_env
        for x in parts(value)
        for symbol in sorted(x.node.expr.free_symbols, key=str)
    }


def bounds(symbol: Symbol, environment: Any) -> tuple[float, float]:
    known = environment.var_to_range[symbol]
    return float(known.lower), float(known.upper)


def example(symbol: Symbol, environment: Any) -> Any:
    """Its value while it was traced. One that comes from data has none, and gets a likely one."""
    if (known := environment.backed_var_to_val.get(symbol)) is not None:
        return int(known) if symbol.is_integer else float(known)
    low, high = bounds(symbol, environment)
    return (int if symbol.is_integer else float)(min(max(3, low), high))


def hint(number: Any) -> Any:
    """Its value while it was traced, or None if that came from data."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def value(number: Any, given: Mapping[Symbol, Any]) -> Any:
    """A Python number, or an expression in dims if some of the symbols are given as dims.

    A fraction that depends on a dim is a 0-d tensor.
    """
    return _value(number.node.expr, given) if isinstance(number, SYMBOLIC) else number


def _value(expression: Any, given: Mapping[Symbol, Any]) -> Any:
    own = {symbol: given[symbol] for symbol in expression.free_symbols}
    if expression.is_Symbol:
        return own[expression]
    if expression.is_Add or expression.is_Mul:  # SymPy takes 0.1 ms over each new integer
        terms = [_value(x, given) for x in expression.args]
        if all(type(x) is int for x in terms):
            return sum(terms) if expression.is_Add else math.prod(terms)
    if not any(isinstance(x, symbolic.Expr) for x in own.values()):
        return _evaluated(expression, *own.items())
    operands, name = [_value(x, given) for x in expression.args], type(expression).__name__
    if name in ("Pow", "PowByNatural") and isinstance(operands[1], int) and operands[1] >= 0:
        return symbolic.product([operands[0]] * operands[1])
    if name in _REAL and not expression.is_integer:
        return _REAL[name](*(Tensor._tensor(x, dtypes.f64) for x in operands))
    if name not in _OPERATIONS or not all(isinstance(x, int | symbolic.Expr) for x in operands):
        raise NotImplementedError(f"{expression} isn't whole arithmetic on sizes")
    result = symbolic.as_expr(functools.reduce(_OPERATIONS[name], operands))
    return result.lo if result.is_constant else result


def assumptions(environment: Any) -> list[Any]:
    """The conditions on sizes that a trace relies on, such as the branches that it took."""
    asserted = (x for each in environment.deferred_runtime_asserts.values() for x in each)
    found = (environment.replace(x.expr) for x in (*environment.guards, *asserted))
    return list(dict.fromkeys(found))


def slack(condition: Any, given: Mapping[Symbol, Any]) -> symbolic.Expr:
    """An expression in dims that is negative just where the condition fails."""
    if isinstance(condition, sympy.And | sympy.Or):
        choose = symbolic.minimum if isinstance(condition, sympy.And) else symbolic.maximum
        return functools.reduce(choose, (slack(x, given) for x in condition.args))
    if isinstance(condition, sympy.Not):
        return -slack(condition.args[0], given) - 1
    sides = [_value(x, given) for x in condition.args]
    if not condition.is_Relational or not all(isinstance(x, int | symbolic.Expr) for x in sides):
        raise NotImplementedError(f"{condition} isn't whole arithmetic on sizes")
    return symbolic.as_expr(_RELATIONS[condition.rel_op](*sides))


@functools.lru_cache(maxsize=4096)
def _evaluated(expression: Any, *values: tuple[Symbol, Any]) -> Any:
    result = expression.xreplace({symbol: sympy.sympify(x) for symbol, x in values})
    return (
        bool(result) if result.is_Boolean else int(result) if result.is_Integer else float(result)
    )


def solved(number: Any) -> tuple[Symbol, int, int] | None:
    """The symbol, a and b, if the number is a * symbol + b."""
    expression = number.node.expr if isinstance(number, SYMBOLIC) else sympy.S.Zero
    if len(expression.free_symbols) != 1 or isinstance(number, torch.SymBool):
        return None
    offset, rest = expression.as_coeff_Add()
    scale, symbol = rest.as_coeff_Mul()
    is_whole = symbol.is_Symbol and scale.is_Integer and offset.is_Integer
    return (symbol, int(scale), int(offset)) if is_whole else None
