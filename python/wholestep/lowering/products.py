"""Matrix and vector products."""

from wholestep.ir import Value
from wholestep.lowering.table import Call, Scalar, axis_of, known, rule, scaled, widened


def _blend(x: Value, product: Value, beta: Scalar, alpha: Scalar) -> Value:
    """A factor of zero hides its term's NaNs."""
    x = widened(x).cast(product.dtype)
    product = scaled(product, alpha)
    if known(alpha) == 0:
        product = product.filled(0).differentiated_as(product)
    total = product + scaled(x, beta)
    return product.expand(total.shape).differentiated_as(total) if known(beta) == 0 else total


@rule("mm bmm")
def matmul(call: Call, left: Value, right: Value) -> Value:
    return widened(left) @ widened(right)


@rule("addmm baddbmm")
def addmm(call: Call, x: Value, left: Value, right: Value, beta: Scalar, alpha: Scalar) -> Value:
    return _blend(x, matmul(call, left, right), beta, alpha)


@rule("addbmm")
def addbmm(call: Call, x: Value, left: Value, right: Value, beta: Scalar, alpha: Scalar) -> Value:
    return _blend(x, matmul(call, left, right).sum([0]).reshape(call.shape), beta, alpha)


@rule("mv")
def mv(call: Call, matrix: Value, vector: Value) -> Value:
    return matmul(call, matrix, vector.unsqueeze(1)).reshape(matrix.shape[:1])


@rule("addmv")
def addmv(call: Call, x: Value, matrix: Value, vector: Value, beta: Scalar, alpha: Scalar) -> Value:
    return _blend(x, mv(call, matrix, vector), beta, alpha)


@rule("dot vdot")
def dot(call: Call, x: Value, y: Value) -> Value:
    return (widened(x) * widened(y)).sum([0])


@rule("linalg_cross")
def cross(call: Call, x: Value, y: Value, dim: int) -> Value:
    axis = axis_of(x, dim)
    left, right = ([widened(v).narrow(axis, part, 1) for part in range(3)] for v in (x, y))
    return call.graph.concat(
        [left[i] * right[j] - left[j] * right[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis
    )
