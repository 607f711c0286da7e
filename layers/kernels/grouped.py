"""A grouped matmul: consecutive groups of rows, each multiplied by a matrix of its own.

`jax.lax.ragged_dot` computes the same, but on a CPU and on most GPUs it multiplies every row by every matrix. Here a
loop visits each group in tiles of a fixed number of rows, so the work follows the rows and not the number of groups.

M: rows, G: groups, I: input width, O: output width.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from rebec.core import hardware
from rebec.layers.kernels.matmul import einsum

# Fetching a tile's matrix takes about as long as multiplying this many rows by it.
_CPU_FETCH_ROWS = 32
_ACCELERATOR_FETCH_ROWS = 256


class _Tile(NamedTuple):
    """Some consecutive rows, and which of them are to be multiplied by the matrix of `group`."""

    group: Int[Array, ""]
    start: Int[Array, ""]
    is_own: Bool[Array, "rows 1"]

    def read(self, x: Array) -> Array:
        """Returns the tile's rows of `x`, with zeros in place of those that belong to other tiles."""
        return jnp.where(self.is_own, jax.lax.dynamic_slice_in_dim(x, self.start, len(self.is_own)), 0)

    def write(self, x: Array, rows: Array) -> Array:
        """Returns `x` with the tile's own rows replaced."""
        old = jax.lax.dynamic_slice_in_dim(x, self.start, len(self.is_own))
        return jax.lax.dynamic_update_slice_in_dim(x, jnp.where(self.is_own, rows, old), self.start, axis=0)


def tile_rows(rows: int, groups: int) -> int:
    """Returns the number of rows in a tile.

    Each tile fetches a matrix, and each group leaves half of its last tile empty on average. This size makes the sum
    of the two costs least.
    """
    fetch = _CPU_FETCH_ROWS if hardware.current().platform == "cpu" else _ACCELERATOR_FETCH_ROWS
    mean = rows / groups
    if mean <= 1:  # As in a decoding step, where a row is alone in its group.
        return 1
    best = min(math.sqrt(2 * fetch * mean), 2 * mean)
    unit = fetch // 4 if best > fetch else 1
    return min(rows, unit * round(best / unit))


@jax.custom_vjp
def grouped_matmul(x: Float[Array, "M I"], w: Float[Array, "G I O"], sizes: Int[Array, " G"]) -> Float[Array, "M O"]:
    """Multiplies the first `sizes[0]` rows by `w[0]`, the next `sizes[1]` by `w[1]`, and so on. Other rows give zeros.

    A matrix is cast to the dtype of `x` as it is used, so the matrix of an empty group is not even read.
    """
    return _product(x, w, sizes)


# A pipeline maps its stages with `vmap`, under which every iteration of a loop would copy all that the loop carries.
@sequential_vmap
def _product(x: Array, w: Array, sizes: Array) -> Array:
    dtype = x.dtype
    x = x.astype(_loop_dtype(dtype))

    def multiply(tile: _Tile, y: Array) -> Array:
        return tile.write(y, einsum("mi,io->mo", tile.read(x), w[tile.group].astype(dtype)))

    y = jnp.zeros((len(x), w.shape[-1]), x.dtype)
    return _over_tiles(multiply, y, len(x), sizes).astype(dtype)


@sequential_vmap
def _gradients(x: Array, w: Array, sizes: Array, d_y: Array) -> tuple[Array, Array]:
    dtype = x.dtype
    x, d_y = x.astype(_loop_dtype(dtype)), d_y.astype(_loop_dtype(dtype))

    def multiply(tile: _Tile, gradients: tuple[Array, Array]) -> tuple[Array, Array]:
        d_x, d_w = gradients
        d_rows = tile.read(d_y)
        d_x = tile.write(d_x, einsum("mo,io->mi", d_rows, w[tile.group].astype(dtype)))
        d_matrix = d_w[tile.group] + einsum("mi,mo->io", tile.read(x), d_rows, jnp.float32)
        return d_x, jax.lax.dynamic_update_index_in_dim(d_w, d_matrix, tile.group, axis=0)

    d_x, d_w = _over_tiles(multiply, (jnp.zeros_like(x), jnp.zeros(w.shape, jnp.float32)), len(x), sizes)
    return d_x.astype(dtype), d_w.astype(w.dtype)


grouped_matmul.defvjp(
    lambda x, w, sizes: (_product(x, w, sizes), (x, w, sizes)),
    lambda operands, d_y: (*_gradients(*operands, d_y), None),
)


def _over_tiles(visit: Callable[[_Tile, PyTree], PyTree], carry: PyTree, rows: int, sizes: Array) -> PyTree:
    """Passes `carry` through `visit` for each tile of the groups, whose `sizes` add up to at most `rows`."""
    size = tile_rows(rows, len(sizes))
    tiles_G = (sizes + size - 1) // size
    row_end_G, tile_end_G = jnp.stack([sizes, tiles_G]).cumsum(axis=1)
    offset_G = (row_end_G - sizes) - size * (tile_end_G - tiles_G)  # Tile i begins at this row plus size * i.

    def step(index: Array, carry: PyTree) -> PyTree:
        group = jnp.sum(tile_end_G[:-1] <= index)
        first = offset_G[group] + size * index
        start = jnp.minimum(first, rows - size)  # A tile that would overhang the last row starts earlier.
        row = start + jnp.arange(size)[:, None]
        return visit(_Tile(group, start, (first <= row) & (row < row_end_G[group])), carry)

    if hardware.current().platform == "cpu":
        return jax.lax.fori_loop(0, tile_end_G[-1], step, carry)
    # If a loop's length depended on data, a GPU would wait for its host in every iteration. Spare tiles own no rows.
    most_tiles = (rows + min(rows, len(sizes)) * (size - 1)) // size
    return jax.lax.fori_loop(0, most_tiles, step, carry)


def _loop_dtype(dtype: DTypeLike) -> DTypeLike:
    """Returns the dtype of the arrays in a loop. On a CPU, XLA would convert a 16-bit one whole in every iteration."""
    return jnp.promote_types(dtype, jnp.float32) if hardware.current().platform == "cpu" else dtype
