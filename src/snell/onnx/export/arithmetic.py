"""The element-wise primitives. Operands and results are in their carriers."""

from collections.abc import Callable

from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.ir.graph import Node, Op, Rounding
from snell.onnx import elements
from snell.onnx.export.reductions import in_signed_order
from snell.onnx.export.writer import Writer, carrier
from snell.tensor.ops.functions import LN2, LOG2E

BITWISE_OPSET, BITCAST_OPSET = 18, 26
DEEPEST_CHOICE = 3
Operand = Callable[[Node], str]


def elementwise(write: Writer, node: Node, operand: Operand) -> str:
    if found := _idiom(write, node, operand):
        return rounded(write, found, node.dtype)
    if node.op is Op.BITCAST:
        return _bits(write, node.args[0], node.dtype, operand)
    args, dtype = list(map(operand, node.args)), node.args[-1].dtype
    match node.op:
        case Op.CAST:
            return _cast(write, args[0], dtype, node.dtype, node.attrs[0])
        case Op.SELECT:
            return select(write, dtype, *args)
        case Op.LESS_THAN:
            if dtype == dtypes.boolean:
                return write("Or" if node.attrs[0] else "And", write("Not", args[0]), args[1])
            ordered = (in_signed_order(write, x, dtype) for x in args)
            return write("LessOrEqual" if node.attrs[0] else "Less", *ordered)
    if dtype == dtypes.boolean:
        return write("Or" if node.op is Op.ADD else "And", *args)
    return rounded(write, _arithmetic(write, node, args), dtype)


def rounded(write: Writer, name: str, dtype: DType) -> str:
    """To the values that the dtype has."""
    if dtype.is_field:
        return write("Mod", name, write.number(1 << dtype.bits, dtypes.i32))
    return name if dtype == dtypes.u64 else write.cast(name, carrier(dtype), dtype, carrier(dtype))


def select(write: Writer, dtype: DType, test: str, yes: str, no: str) -> str:
    if dtype == dtypes.boolean:
        return write("Or", write("And", test, yes), write("And", write("Not", test), no))
    return write("Where", test, yes, no)


def _factor(node: Node, constant: float) -> Node | None:
    """The other factor, if the node is a product with this one."""
    if node.op is not Op.MUL or node.dtype == dtypes.boolean:
        return None
    value, scale = node.args
    return (
        value if scale.op is Op.CONST and scale.attrs[0] == node.dtype.convert(constant) else None
    )


def softmax(node: Node) -> tuple[Node, int] | None:
    """Its operand and its dim, if the node is one."""
    if node.op is not Op.MUL or node.args[0].op is not Op.EXP2:
        return None
    weights, shifted = node.args[0], _factor(node.args[0].args[0], LOG2E)
    inverse = _unexpanded(node.args[1])
    if shifted is None or shifted.op is not Op.ADD or inverse.op is not Op.RECIP:
        return None
    x, top = shifted.args[0], _factor(_unexpanded(shifted.args[1]), -1)
    dim = _reduced_dim(inverse.args[0], Op.SUM_REDUCE, weights)
    is_whole = top and dim is not None and dim == _reduced_dim(top, Op.MAX_REDUCE, x)
    return (x, dim) if is_whole and dim is not None else None


def _unexpanded(node: Node) -> Node:
    return node.args[0] if node.op is Op.EXPAND else node


def _reduced_dim(node: Node, op: Op, x: Node) -> int | None:
    """If the node is that reduction of `x` along one dim, which it keeps."""
    if node.op is not Op.RESHAPE or (node.args[0].op, node.args[0].args) != (op, (x,)):
        return None
    dim, *more = node.args[0].attrs
    return dim if not more and node.shape == (*x.shape[:dim], 1, *x.shape[dim + 1 :]) else None


def _idiom(write: Writer, node: Node, operand: Operand) -> str | None:
    """What snell writes in several primitives, and every tool knows as one operator."""
    match node.op, node.args:
        case Op.EXP2, (power,) if x := _factor(power, LOG2E):
            return write("Exp", operand(x))
        case Op.MUL, _ if (x := _factor(node, LN2)) and x.op is Op.LOG2:
            return write("Log", operand(x.args[0]))
        case Op.ADD, (a, negated) if b := _factor(negated, -1):
            return write("Sub", operand(a), operand(b))
        case Op.SELECT, (test, low, x) if node.dtype == dtypes.f32 and low.op is Op.CONST:
            if test.op is Op.LESS_THAN and test.args == (x, low) and repr(low.attrs[0]) == "0.0":
                return write("Relu", operand(x))
    return None


def _arithmetic(write: Writer, node: Node, args: list[str]) -> str:
    dtype = node.dtype
    match node.op:
        case Op.EXP2:
            return write("Pow", write.number(2, dtype), *args)
        case Op.LOG2:
            return write("Mul", write("Log", *args), write.number(LOG2E, dtype))
        case Op.SIN:
            wave = write("Cos" if node.attrs[0] % 2 else "Sin", *args)
            return write("Neg", wave) if node.attrs[0] & 2 else wave
        case Op.AND:
            write.need(BITWISE_OPSET, "a bitwise operation")
            return write("BitwiseAnd", *args)
        case Op.DIV | Op.MOD:
            return _divided(write, node.op, dtype, *args)
    names = {Op.ADD: "Add", Op.MUL: "Mul", Op.SQRT: "Sqrt", Op.RECIP: "Reciprocal"}
    return write(names[node.op], *args)


def _divided(write: Writer, op: Op, dtype: DType, a: str, b: str) -> str:
    if dtype.is_float:
        return write("Div", a, b) if op is Op.DIV else write("Mod", a, b, fmod=1)
    own = dtype if dtype == dtypes.u64 else carrier(dtype)
    quotient = write("Div", *(write.cast(x, carrier(dtype), own) for x in (a, b)))
    quotient = write.cast(quotient, own, carrier(dtype))
    # ONNX Runtime takes a truncated remainder of integers by way of floats.
    return quotient if op is Op.DIV else write("Sub", a, write("Mul", quotient, b))


def _cast(write: Writer, name: str, old: DType, new: DType, rounding: Rounding | None) -> str:
    if rounding is Rounding.TRUNC:
        is_negative = write("Less", name, write.number(0, old))
        name = write("Where", is_negative, write("Ceil", name), write("Floor", name))
    elif rounding:
        name = write("Round" if rounding is Rounding.EVEN else "Floor", name)
    if old == new or (old.is_integer and new.holds(old.range) and new != dtypes.boolean):
        return write.cast(name, carrier(old), carrier(new))
    through = [x for x in (old, new) if x == dtypes.u64 and (old.is_float or new.is_float)]
    return rounded(write, write.cast(name, carrier(old), *through, carrier(new)), new)


def _bits(write: Writer, x: Node, new: DType, operand: Operand, depth: int = DEEPEST_CHOICE) -> str:
    """ONNX Runtime's Where loses the sign of a zero, so a choice is made among the bits."""
    if x.op is Op.SELECT and x.dtype.is_float and depth:
        yes, no = (_bits(write, y, new, operand, depth - 1) for y in x.args[1:])
        return write("Where", operand(x.args[0]), yes, no)
    name, old = operand(x), x.dtype
    if old == new or not (old.is_float or new.is_float):
        return _cast(write, name, old, new, None)
    write.need(BITCAST_OPSET, "a view of a float's bits")
    bits = write("BitCast", write.cast(name, carrier(old), old), to=elements.of(new))
    return write.cast(bits, new, carrier(new))
