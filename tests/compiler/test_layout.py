import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from snell.compiler.kernel.layout import Buffer
from snell.compiler.roles import Role
from snell.ir.dtypes import u2, u3, u4, u5, u6, u8
from snell.ir.symbolic import as_expr
from snell.runtime import layouts
from snell.schedulers.cpu.panels import panels


@given(
    st.permutations(range(3)),
    st.tuples(*[st.integers(1, 9)] * 3),
    st.sampled_from([2, 4]),
    st.sampled_from([u2, u3, u4, u5, u6, u8]),
    st.booleans(),
)
def test_addresses_find_what_was_packed(order, sizes, width, dtype, deep):
    bits = dtype.bits * dtype.is_field
    layout = panels(order, 0, width, (2, 4) if deep else None, bits * deep)
    layout = layout.packing(bits) if bits and not deep else layout
    array = np.random.default_rng(0).integers(0, 2**dtype.bits, sizes).astype(dtype.numpy)
    shape = tuple(map(as_expr, sizes))
    data = np.empty(Buffer("w", shape, dtype, Role.WEIGHT, layout).nbytes.lo, np.uint8)
    layouts.pack(layout, array, data)
    for index in itertools.product(*map(range, sizes)):
        offset, field = layout.locate(shape, list(map(as_expr, index)))
        group = int.from_bytes(data.reshape(layout.planes, -1)[:, offset.lo].tobytes(), "little")
        assert group >> bits * field.lo & dtype.range[1] == array[index]
    np.testing.assert_array_equal(layouts.unpack(layout, data, sizes, dtype), array)
