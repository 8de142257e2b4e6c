"""Kendall's tau-a between covariates and every location, from the sorted responses."""

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fda_lib.core.arrays import Floats, Ints, compiled
from fda_lib.marginals.ranks import SortedRows


def compute_covariate_ranks(covariates: Floats) -> Ints:
    """Return (covariate, 3, subject) indices: the rank, and the start and stop of the tie group."""
    covariate_ranks = np.empty((len(covariates), 3, covariates.shape[1]), np.int64)
    for rank_indices, values in zip(covariate_ranks, covariates, strict=True):
        order = np.argsort(values)
        rank_indices[0, order] = np.arange(len(values))
        rank_indices[1] = np.searchsorted(values[order], values, side="left")
        rank_indices[2] = np.searchsorted(values[order], values, side="right")
    return covariate_ranks


def compute_kendall_tau(ranked: SortedRows, covariate_ranks: Ints) -> Floats:
    """Compute (location, covariate) tau-a over complete pairs, in O(n log n) per entry."""
    n_pairs = np.maximum(ranked.counts * (ranked.counts - 1) / 2, 1)
    tau: Floats = _compute_net_concordance(*ranked, covariate_ranks) / n_pairs[:, None]
    return tau


@intrinsic
def _count_set_bits(context, word):  # type: ignore[no-untyped-def]
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def _increment_counters(context, counters, index):  # type: ignore[no-untyped-def]
    """Increment the counters after ``index`` in its node of 16 int32, in one SIMD operation."""

    def generate_ir(context, builder, signature, args):  # type: ignore[no-untyped-def]
        array, index = context.make_array(signature.args[0])(context, builder, args[0]), args[1]
        vector_type = ir.VectorType(ir.IntType(32), 16)
        node_pointer = builder.gep(array.data, [builder.and_(index, index.type(-16))])
        node = builder.bitcast(node_pointer, vector_type.as_pointer())
        lane = builder.trunc(builder.and_(index, index.type(15)), vector_type.element)
        lanes = builder.insert_element(vector_type(None), lane, vector_type.element(0))
        lanes = builder.shuffle_vector(lanes, lanes, vector_type(None))
        is_after = builder.zext(
            builder.icmp_signed(">", vector_type(list(range(16))), lanes), vector_type
        )
        builder.store(builder.add(builder.load(node, align=4), is_after), node, align=4)

    return types.void(counters, index), generate_ir


@compiled
def _compute_net_concordance(
    order: Ints, values: Floats, count: Ints, covariate_ranks: Ints
) -> Ints:
    # Subjects are inserted in increasing response order. `bits` is a bitset of the inserted
    # covariate ranks, and `tree` is a 16-ary tree of prefix counts over its 64-bit words.
    n_words = (order.shape[1] >> 6) + 1
    level_size, n_levels = (n_words + 15) & -16, max(int(np.ceil(np.log2(n_words) / 4)), 1)
    bits, tree = np.empty(n_words, np.int64), np.empty(n_levels * level_size, np.int32)
    net_concordance = np.zeros((len(order), len(covariate_ranks)), np.int64)
    has_ties = np.array([(bounds[2] - bounds[1]).max() > 1 for bounds in covariate_ranks])

    def insert_rank(rank: int) -> None:
        bits[np.uint64(rank >> 6)] |= 1 << (rank & 63)
        _increment_counters(tree, rank >> 6)
        for level in range(1, n_levels):
            _increment_counters(tree, level * level_size + (rank >> (6 + 4 * level)))

    def count_ranks_below(rank: int) -> int:
        word = np.uint64(rank >> 6)
        n_below: int = _count_set_bits(bits[word] & ((1 << (rank & 63)) - 1)) + tree[word]
        for level in range(1, n_levels):
            n_below += tree[np.uint64(level * level_size + (rank >> (6 + 4 * level)))]
        return n_below

    for row in range(len(order)):
        subjects, sorted_values = order[row], values[row]
        for k in range(len(covariate_ranks)):
            ranks, tie_starts, tie_stops = (
                covariate_ranks[k, 0],
                covariate_ranks[k, 1],
                covariate_ranks[k, 2],
            )
            bits[:] = 0
            tree[:] = 0
            n_inserted, concordance_sum = 0, 0
            for i in range(count[row]):
                # Insertion of tied responses is deferred, so that they are not compared.
                while sorted_values[np.uint64(n_inserted)] < sorted_values[i]:
                    insert_rank(ranks[np.uint64(subjects[np.uint64(n_inserted)])])
                    n_inserted += 1
                subject = np.uint64(subjects[i])
                n_lower = count_ranks_below(tie_starts[subject])
                concordance_sum += (
                    n_lower
                    + (count_ranks_below(tie_stops[subject]) if has_ties[k] else n_lower)
                    - n_inserted
                )
            net_concordance[row, k] = concordance_sum
    return net_concordance
