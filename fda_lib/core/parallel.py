"""Map-reduce over blocks of locations, on threads or, for a Dask array, on Dask's workers.

``values`` is (row, location). Each of ``by_location`` is an array, or a nested tuple of arrays,
with locations along the first axis. ``function`` receives one block of each.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, partial
from itertools import batched
from typing import Any, cast

import numpy as np
from threadpoolctl import ThreadpoolController

from fda_lib.core.arrays import Floats
from fda_lib.core.options import OPTIONS
from fda_lib.core.progress import track_progress

# Array elements per block. The working arrays fit in the L2 cache; in benchmarks/speed.py no size
# from 2**15 to 2**19 was faster.
BLOCK_VALUES = 2**17
# Array elements per Dask task. Heuristic: tens of megabytes amortise the scheduler's overhead.
CHUNK_VALUES = 2**23
# Minimum locations per block. Heuristic: Python call overhead dominates in shorter blocks.
MIN_BLOCK_LENGTH = 48
# Dask's workers combine REDUCTION_FAN_IN results at a time, until at most MAX_GATHERED_RESULTS are
# left for the caller. So no worker holds a whole concatenated result. Both are heuristics.
REDUCTION_FAN_IN, MAX_GATHERED_RESULTS = 8, 64
# Each task combines its blocks' results, which bounds memory use. Heuristic: MAX_REDUCTION_TASKS
# tasks are enough to balance the load across threads.
MAX_REDUCTION_TASKS = 128
# Just under the limit of glibc's dynamic mmap threshold, which is 32 MiB.
MMAP_THRESHOLD_BYTES = 31 * 2**20

# Freeing a large allocation raises glibc's mmap and trim thresholds: see M_MMAP_THRESHOLD in
# mallopt(3). Otherwise each block's temporaries are returned to the operating system, and the page
# faults of the next block double the time of a permutation test. The array's pages are not touched.
np.empty(MMAP_THRESHOLD_BYTES, np.uint8)

_worker_thread_count: ContextVar[int] = ContextVar("worker_thread_count")


def split_blocks(length: int, width: int, size: int = BLOCK_VALUES) -> list[slice]:
    """Split ``length`` items of ``width`` values each into slices of about ``size`` values."""
    step = max(MIN_BLOCK_LENGTH, size // max(width, 1))
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


@cache
def _get_threadpool_controller() -> Any:
    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS on one thread. Its idle threads spin, and would take cores from ``map_threads``."""
    with _get_threadpool_controller().limit(limits=1, user_api="blas"):
        yield


def get_thread_count() -> int:
    """Return the number of threads available to the caller, which may itself be a worker."""
    return _worker_thread_count.get(OPTIONS.n_threads)


def map_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], progress: str = ""
) -> list[Result]:
    """``map`` on threads, which nested calls share. ``progress`` labels the progress line."""
    tasks, n_threads = list(items), get_thread_count()
    if len(tasks) < 2:
        return [function(task) for task in tasks]
    with limit_blas_threads():
        if n_threads == 1:
            return [function(task) for task in track_progress(tasks, progress)]
        context = copy_context()
        context.run(_worker_thread_count.set, max(1, n_threads // len(tasks)))

        def generate_results() -> Iterator[Result]:
            with ThreadPoolExecutor(n_threads) as pool:
                yield from pool.map(lambda task: context.copy().run(function, task), tasks)

        # The generator starts the workers after this loop is registered as the outermost.
        return list(track_progress(generate_results(), progress, len(tasks)))


def is_lazy(values: Any) -> bool:
    return hasattr(values, "dask")


def rechunk_by_location(values: Any) -> Any:
    """Rechunk ``values`` so that each chunk has all rows of its locations, as ranking requires."""
    return values.rechunk((-1, "auto"), block_size_limit=CHUNK_VALUES * values.itemsize)


def map_arrays[Tree](function: Callable[[Any], Any], tree: Tree) -> Tree:
    """Apply ``function`` to each array of a nested tuple. ``None`` is left unchanged."""
    if isinstance(tree, tuple):
        return cast(Tree, _rebuild_tuple(tree, [map_arrays(function, field) for field in tree]))
    return tree if tree is None else cast(Tree, function(tree))


def slice_locations[Tree](tree: Tree, locations: Any) -> Tree:
    """Index the first axis of each array by ``locations``. An axis of length 1 is broadcast."""
    return map_arrays(lambda array: array if len(array) == 1 else array[locations], tree)


def concatenate_locations(blocks: Sequence[Any]) -> Any:
    """Invert :func:`slice_locations`."""
    if not isinstance(blocks[0], tuple):
        return None if blocks[0] is None else np.concatenate(blocks)
    fields = [concatenate_locations(field) for field in zip(*blocks, strict=True)]
    return _rebuild_tuple(blocks[0], fields)


def _list_arrays(tree: Any) -> list[Any]:
    arrays: list[Any] = []
    map_arrays(arrays.append, tree)
    return arrays


def _rebuild_tuple(prototype: Any, fields: list[Any]) -> Any:
    return getattr(prototype, "_make", tuple)(fields)


def reduce_blocks[Result](
    function: Callable[..., Result],
    combine: Callable[[Sequence[Result]], Result],
    values: Any,
    *by_location: Any,
    size: int = BLOCK_VALUES,
    progress: str = "",
) -> Result:
    """``combine`` the results of ``function(values, *by_location)``, in the order of locations."""

    def reduce_chunk(mapper: Any, chunk: Floats, arguments: tuple[Any, ...]) -> Result:
        def evaluate_block(block: slice) -> Result:
            return function(chunk[:, block], *slice_locations(arguments, block))

        def reduce_batch(batch: Sequence[slice]) -> Result:
            results = list(map(evaluate_block, batch))
            return combine(results) if len(results) > 1 else results[0]

        blocks = split_blocks(chunk.shape[1], len(chunk), size)
        batches = batched(blocks, -(-len(blocks) // MAX_REDUCTION_TASKS), strict=False)
        return combine(list(mapper(reduce_batch, batches)))

    if not is_lazy(values):
        return reduce_chunk(partial(map_threads, progress=progress), values, by_location)
    import dask

    results = _delay_chunks(partial(reduce_chunk, map), values, by_location)
    while len(results) > MAX_GATHERED_RESULTS:
        starts = range(0, len(results), REDUCTION_FAN_IN)
        results = [dask.delayed(combine)(results[k : k + REDUCTION_FAN_IN]) for k in starts]
    return combine(dask.compute(*results))


def join_blocks[Result](
    function: Callable[..., Result], values: Any, *by_location: Any, size: int = BLOCK_VALUES
) -> Result:
    """Concatenate the results of ``function(values, *by_location)``, which are tuples of arrays."""
    blocks = split_blocks(values.shape[1], len(values), size)
    if is_lazy(values) or len(blocks) == 1:
        return cast(
            Result, reduce_blocks(function, concatenate_locations, values, *by_location, size=size)
        )
    # Each thread writes into the outputs, so that no second copy of the results is held.
    prototype: Any = function(values[:, :2], *slice_locations(by_location, slice(2)))
    outputs = map_arrays(
        lambda array: np.empty_like(array, shape=(values.shape[1], *array.shape[1:])), prototype
    )

    def write_block(block: slice) -> None:
        result: Any = function(values[:, block], *slice_locations(by_location, block))
        for output, array in zip(_list_arrays(outputs), _list_arrays(result), strict=True):
            output[block] = array

    map_threads(write_block, blocks)
    return cast(Result, outputs)


def fill_blocks(
    function: Callable[..., Floats], shape: tuple[int, int], *by_location: Any, lazy: bool = False
) -> Any:
    """Evaluate ``function(*by_location)`` as a (row, location) array, on Dask if ``lazy``."""
    n_rows, n_locations = shape

    def fill_chunk(mapper: Any, width: int, arguments: tuple[Any, ...]) -> Floats:
        return _write_blocks(
            mapper, lambda block: function(*slice_locations(arguments, block)), n_rows, width
        )

    if not lazy:
        return fill_chunk(map_threads, n_locations, by_location)
    import dask.array

    task, chunks = _delay_literal(partial(fill_chunk, map)), []
    for block in split_blocks(n_locations, n_rows, CHUNK_VALUES):
        width, arguments = block.stop - block.start, slice_locations(by_location, block)
        chunk = dask.delayed(_call_function)(task, width, _delay_literal(arguments))
        chunks.append(dask.array.from_delayed(chunk, (n_rows, width), float))
    return dask.array.concatenate(chunks, axis=1)


def map_blocks(function: Callable[..., Floats], values: Any, *by_location: Any) -> Any:
    """Evaluate ``function(values, *by_location)`` in the shape of ``values``; lazy for Dask."""

    def map_chunk(mapper: Any, chunk: Floats, arguments: tuple[Any, ...]) -> Floats:
        def evaluate_block(block: slice) -> Floats:
            return function(chunk[:, block], *slice_locations(arguments, block))

        return _write_blocks(mapper, evaluate_block, *chunk.shape)

    if not is_lazy(values):
        return map_chunk(map_threads, values, by_location)
    import dask.array

    chunks = zip(
        _delay_chunks(partial(map_chunk, map), values, by_location), values.chunks[1], strict=True
    )
    arrays = [
        dask.array.from_delayed(chunk, (len(values), chunk_width), float)
        for chunk, chunk_width in chunks
    ]
    return dask.array.concatenate(arrays, axis=1)


def _write_blocks(
    mapper: Any, function: Callable[[slice], Floats], n_rows: int, n_locations: int
) -> Floats:
    output = np.empty((n_rows, n_locations))

    def write_block(block: slice) -> None:
        output[:, block] = function(block)

    list(mapper(write_block, split_blocks(n_locations, n_rows)))
    return output


def _delay_chunks(function: Callable[..., Any], values: Any, by_location: Any) -> list[Any]:
    """Delay ``function(chunk, by_location slice)`` for each chunk of the Dask array ``values``."""
    import dask

    task, stops = _delay_literal(function), np.cumsum(values.chunks[1])
    return [
        dask.delayed(_call_function)(
            task,
            chunk,
            _delay_literal(slice_locations(by_location, slice(stop - chunk_width, stop))),
        )
        for chunk, chunk_width, stop in zip(
            values.to_delayed()[0], values.chunks[1], stops, strict=True
        )
    ]


def _call_function[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Run a Dask task on one thread, because Dask runs one task on each core."""
    with _worker_thread_count.set(1):
        return function(*arguments)


def _delay_literal(value: Any) -> Any:
    import dask

    return dask.delayed(value, traverse=False)
