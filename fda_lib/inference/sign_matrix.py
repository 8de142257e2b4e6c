"""Products with a matrix of signs, which is stored as bits.

This is the method of four Russians (Arlazarov, Dinic, Kronrod and Faradzev 1970). The 256 subset
sums of each 8 subjects are tabulated, so that one addition replaces 8 multiplications. For 1,000
resamples it is about 2.5 times as fast as a float32 BLAS product with AVX2.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from fda_lib.core.arrays import Bools, Floats, compiled

# (byte, resample). Bit k of byte i is set if the sign of subject 8 * i + k is positive.
type PackedSigns = NDArray[np.uint8]

# SIMD_WIDTH float32 values are one cache line. Widths of 8 and 32 were within 10% as fast.
SIMD_WIDTH, CACHE_LINE_BYTES = 16, 64
# Each pass over the resamples adds a row from each of four tables, for SUBJECTS_PER_PASS subjects.
TABLE_ROWS, SUBJECTS_PER_PASS = 256, 32
# The workspace has the tables, then a row for each subject of the pass, then one for each resample.
FIRST_SUBJECT_ROW = 4 * TABLE_ROWS
FIRST_RESAMPLE_ROW = FIRST_SUBJECT_ROW + SUBJECTS_PER_PASS


def pack_signs(is_positive: Bools) -> PackedSigns:
    """Pack (subject, resample) signs, padded to a multiple of ``SUBJECTS_PER_PASS`` subjects."""
    padding = (0, -len(is_positive) % SUBJECTS_PER_PASS), (0, 0)
    return np.packbits(np.pad(is_positive, padding), axis=0, bitorder="little")


def multiply_signs(values: Floats, signs: PackedSigns) -> Floats:
    """Return the float32 product of (..., subject) ``values`` and the matrix of ``signs``."""
    rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
    if not 0 <= 8 * len(signs) - rows.shape[1] < SUBJECTS_PER_PASS:
        raise ValueError(f"signs has {8 * len(signs)} bits for {rows.shape[1]} subjects.")
    n_bytes = (FIRST_RESAMPLE_ROW + signs.shape[1]) * CACHE_LINE_BYTES
    buffer = np.empty(n_bytes + CACHE_LINE_BYTES, np.uint8)
    workspace = buffer[-buffer.ctypes.data % CACHE_LINE_BYTES :][:n_bytes].view(np.float32)
    products = np.empty((len(rows), signs.shape[1]), np.float32)
    _multiply_rows(rows, signs, workspace.reshape(-1, SIMD_WIDTH), products)
    return products.reshape(*values.shape[:-1], signs.shape[1])


@compiled
def _multiply_rows(rows: Floats, signs: PackedSigns, workspace: Floats, products: Floats) -> None:
    """Fill ``products`` by tiles of rows. Each row of a tile is a column of ``workspace``."""
    n_resamples = signs.shape[1]
    subject_values, sums = workspace[FIRST_SUBJECT_ROW:], workspace[FIRST_RESAMPLE_ROW:]
    for start in range(0, len(rows), SIMD_WIDTH):
        tile = rows[start : start + SIMD_WIDTH]
        for i in range(len(workspace)):
            for j in range(SIMD_WIDTH):
                workspace[i, j] = 0
        for byte in range(0, len(signs), 4):
            for j in range(len(tile)):
                values = tile[j, 8 * byte : 8 * byte + SUBJECTS_PER_PASS]
                for i in range(len(values)):
                    subject_values[i, j] = values[i]
            for i in range(SUBJECTS_PER_PASS):
                first_row, bit = i // 8 * TABLE_ROWS, 1 << i % 8
                for subset in range(first_row, first_row + bit):
                    _sum_rows(workspace, subset + bit, (subset, FIRST_SUBJECT_ROW + i))
            subsets = signs[byte : byte + 4]
            for b in range(n_resamples):
                sources = (
                    FIRST_RESAMPLE_ROW + b,
                    np.int64(subsets[0, b]),
                    subsets[1, b] + TABLE_ROWS,
                    subsets[2, b] + 2 * TABLE_ROWS,
                    subsets[3, b] + 3 * TABLE_ROWS,
                )
                _sum_rows(workspace, FIRST_RESAMPLE_ROW + b, sources)
        for j in range(len(tile)):
            total, row_products = np.float32(0), products[start + j]
            for i in range(tile.shape[1]):
                total += tile[j, i]
            for b in range(n_resamples):
                row_products[b] = np.float32(2) * sums[b, j] - total


def _define_sum_rows(_: Any, array: Any, target: Any, sources: Any) -> tuple[Any, Any]:
    """Define ``array[target] = sum(array[k] for k in sources)``, for rows of ``SIMD_WIDTH``.

    This needs explicit vectors: numba's loop over so short a row is slower than the BLAS product.
    """

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        rows = builder.bitcast(data, ir.VectorType(ir.FloatType(), SIMD_WIDTH).as_pointer())
        indices = (builder.extract_value(arguments[2], k) for k in range(len(sources)))
        vectors = (builder.load(builder.gep(rows, [index]), align=4) for index in indices)
        builder.store(reduce(builder.fadd, vectors), builder.gep(rows, [arguments[1]]), align=4)

    return types.void(array, target, sources), generate_code


_sum_rows: Callable[[Floats, int, tuple[Any, ...]], None] = intrinsic(_define_sum_rows)
