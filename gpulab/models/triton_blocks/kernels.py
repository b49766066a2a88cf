"""One update of MeshGraphNet, `rows += norm(MLP(rows, others))`, as one Triton kernel each way. Lesson 11 builds them.

A program holds a tile of whole rows in registers from the first layer to the norm. The kernels have three uses, which
differ in `others`, the rest of the first layer's input:

    edges: two rows for each node, which were multiplied beforehand. `source` and `destination` gather them.
    nodes: the sum of each node's edges. `source` and `destination` are None.
    the edges' encoder: None. Its `rows` were multiplied by the first weight beforehand, and are not added back.

`matrices` holds the first layer's weight for `rows`, the second and the third layer's, and then the first's for
`others`. Its dtype is that of the products, whose sums and the norm are float32. `vectors` holds the three
biases, and the norm's weight and bias.
"""

import triton
import triton.language as tl


@triton.jit
def tile_of(count: int, TILE: tl.constexpr) -> tuple:
    """The numbers of this program's rows, and which of them exist. int64 keeps offsets right past 2^31 values."""
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    return row, row < count


@triton.jit
def load_rows(table: tl.tensor, row: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(table + row[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], live[:, None], 0.0)


@triton.jit
def store_rows(table: tl.tensor, row: tl.tensor, live: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr) -> None:
    tl.store(table + row[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], tile, live[:, None])


@triton.jit
def vector(vectors: tl.tensor, number: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(vectors + number * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def times(
    tile: tl.tensor, matrices: tl.tensor, number: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """`tile @ matrices[number].T`, as in `nn.Linear`."""
    line = tl.arange(0, WIDTH)
    weight = tl.load(matrices + (number * WIDTH + line[:, None]) * WIDTH + line[None, :])
    # An H100 gives each warp 16 rows of a product, and our tiles have too few rows for that. So work out the
    # transpose. Then 64 rows fit in the registers in place of 32, which halves the backward kernel's predicted time.
    return tl.trans(tl.dot(weight, tl.trans(tile.to(weight.dtype)), input_precision=PRECISION))


@triton.jit
def activate(z: tl.tensor, SILU: tl.constexpr) -> tuple:
    """The activation and its slope. Where the slope is not used, the compiler drops it."""
    if SILU:
        sigmoid = tl.sigmoid(z)
        return z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))
    else:
        return tl.maximum(z, 0.0, propagate_nan=tl.PropagateNan.ALL), z > 0


@triton.jit
def row_mean(tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum(tile, 1, keep_dims=True) / WIDTH


@triton.jit
def standardize(z: tl.tensor, live: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tuple:
    """Rows of mean 0 and variance 1, and the factor that gave them that variance."""
    centered = z - row_mean(z, WIDTH)
    inverse_std = tl.rsqrt(tl.where(live[:, None], row_mean(centered * centered, WIDTH) + eps, 1.0))
    return centered * inverse_std, inverse_std


@triton.jit
def linear(
    tile: tl.tensor,
    matrices: tl.tensor,
    vectors: tl.tensor,
    layer: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    return times(tile, matrices, layer, WIDTH, PRECISION) + vector(vectors, layer, WIDTH)


@triton.jit
def first_layer(
    rows: tl.tensor,
    others: tl.tensor,
    source: tl.tensor,
    destination: tl.tensor,
    matrices: tl.tensor,
    vectors: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple:
    """The tile's own rows, and the layer's result. Loaded any sooner, the rows would crowd an A100's registers."""
    if others is None:
        own = load_rows(rows, row, live, WIDTH)
        return own, own + vector(vectors, 0, WIDTH)
    else:
        if source is None:
            rest = times(load_rows(others, row, live, WIDTH), matrices, 3, WIDTH, PRECISION)
        else:
            start = 2 * tl.load(source + row, live, 0)
            end = 2 * tl.load(destination + row, live, 0) + 1
            rest = load_rows(others, start, live, WIDTH).to(tl.float32) + load_rows(others, end, live, WIDTH)
        own = load_rows(rows, row, live, WIDTH)
        return own, linear(own, matrices, vectors, 0, WIDTH, PRECISION) + rest


@triton.jit(do_not_specialize=["count"])
def update_forward(
    rows: tl.tensor,
    others: tl.tensor,
    source: tl.tensor,
    destination: tl.tensor,
    matrices: tl.tensor,
    vectors: tl.tensor,
    updated: tl.tensor,
    count: int,
    eps: float,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row, live = tile_of(count, TILE)
    own, z = first_layer(rows, others, source, destination, matrices, vectors, row, live, WIDTH, PRECISION)
    hidden, _ = activate(z, SILU)
    hidden, _ = activate(linear(hidden, matrices, vectors, 1, WIDTH, PRECISION), SILU)
    normalized, _ = standardize(linear(hidden, matrices, vectors, 2, WIDTH, PRECISION), live, eps, WIDTH)
    change = normalized * vector(vectors, 3, WIDTH) + vector(vectors, 4, WIDTH)
    store_rows(updated, row, live, change if others is None else own + change, WIDTH)


@triton.jit
def store_column_sums(partial_sums: tl.tensor, number: tl.constexpr, tile: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Stage one of a vector's gradient. Each program has a copy of `vectors` to itself, so it needs no atomics."""
    start = (tl.program_id(0).to(tl.int64) * 5 + number) * WIDTH
    tl.store(partial_sums + start + tl.arange(0, WIDTH), tl.sum(tile.to(tl.float32), 0))


@triton.jit(do_not_specialize=["count"])
def update_backward(
    rows: tl.tensor,
    others: tl.tensor,
    source: tl.tensor,
    destination: tl.tensor,
    matrices: tl.tensor,
    vectors: tl.tensor,
    transposed: tl.tensor,
    grad_updated: tl.tensor,
    grad_incoming: tl.tensor,
    grad_rows: tl.tensor,
    hidden: tl.tuple,
    grad_layers: tl.tuple,
    partial_sums: tl.tensor,
    count: int,
    eps: float,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`transposed` holds each of the `matrices` transposed. The edges read `grad_incoming`, the gradient of their sums,
    and the nodes write it.

    The matrices' gradients are sums over all rows, and three of them would fill three quarters of a processor's
    registers. So the kernel stores their factors, `hidden` and `grad_layers`, and leaves those products to torch.
    """
    row, live = tile_of(count, TILE)

    # The forward pass again.
    own, z = first_layer(rows, others, source, destination, matrices, vectors, row, live, WIDTH, PRECISION)
    first, first_slope = activate(z, SILU)
    store_rows(hidden[0], row, live, first, WIDTH)
    second, second_slope = activate(linear(first, matrices, vectors, 1, WIDTH, PRECISION), SILU)
    store_rows(hidden[1], row, live, second, WIDTH)
    normalized, inverse_std = standardize(linear(second, matrices, vectors, 2, WIDTH, PRECISION), live, eps, WIDTH)

    # An edge's new row went two ways: on to the next block, and into its destination's sum.
    upstream = load_rows(grad_updated, row, live, WIDTH)
    if source is not None:
        upstream += load_rows(grad_incoming, tl.load(destination + row, live, 0), live, WIDTH)

    # Back through the norm, as in lesson 5.
    store_column_sums(partial_sums, 4, upstream, WIDTH)
    store_column_sums(partial_sums, 3, upstream * normalized, WIDTH)
    grad = upstream * vector(vectors, 3, WIDTH)
    grad = inverse_std * (grad - row_mean(grad, WIDTH) - normalized * row_mean(grad * normalized, WIDTH))

    # Back through the layers.
    store_column_sums(partial_sums, 2, grad, WIDTH)
    store_rows(grad_layers[2], row, live, grad, WIDTH)
    grad = times(grad, transposed, 2, WIDTH, PRECISION) * second_slope
    store_column_sums(partial_sums, 1, grad, WIDTH)
    store_rows(grad_layers[1], row, live, grad, WIDTH)
    grad = times(grad, transposed, 1, WIDTH, PRECISION) * first_slope
    store_column_sums(partial_sums, 0, grad, WIDTH)
    store_rows(grad_layers[0], row, live, grad, WIDTH)
    if others is not None:
        store_rows(grad_rows, row, live, upstream + times(grad, transposed, 0, WIDTH, PRECISION), WIDTH)
    if others is not None and source is None:
        store_rows(grad_incoming, row, live, times(grad, transposed, 3, WIDTH, PRECISION), WIDTH)


@triton.jit(do_not_specialize=["count"])
def sum_segments(
    rows: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    totals: tl.tensor,
    count: int,
    STEP: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Node n sums `rows[order[starts[n] : starts[n + 1]]]`, always in that order, so the result repeats to the bit.

    `order` is None for rows that are sorted already. The totals lie `STEP` rows apart.
    """
    node, live = tile_of(count, TILE)
    edge = tl.load(starts + node, live, 0)
    end = tl.load(starts + node + 1, live, 0)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    left = tl.max(end - edge)
    while left > 0:
        row = edge if order is None else tl.load(order + edge, edge < end, 0)
        total += load_rows(rows, row, edge < end, WIDTH)
        edge += 1
        left -= 1
    store_rows(totals, node * STEP, live, total, WIDTH)
