"""A fit, a TFCE test and z-scores of 20,000 × 100,000 simulated float32 values, on local Dask.

Run with ``python -m benchmarks.biobank``. It needs 8 GB of temporary disk space for the Zarr store.
"""

import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing import get_context

import dask.array
import numpy as np
import pandas as pd
import psutil
import xarray as xr
from dask.distributed import Client, LocalCluster

import fda_lib as fda
from benchmarks.common import write_results

N_SUBJECTS, IMAGE_SHAPE = 20_000, (250, 400)
SAMPLING_INTERVAL_SECONDS = 0.2


def get_resident_bytes():
    """Return the total resident memory of this process and its workers."""
    total, main_process = 0, psutil.Process()
    for process in [main_process, *main_process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def measure_job(function):
    """Return the wall time and the peak resident memory of a call, with its result."""
    start, peak_bytes = time.perf_counter(), get_resident_bytes()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(function)
        while wait([future], SAMPLING_INTERVAL_SECONDS).not_done:
            peak_bytes = max(peak_bytes, get_resident_bytes())
    return {"wall s": time.perf_counter() - start, "peak GB": peak_bytes / 1e9}, future.result()


def write_study(path, n_subjects, image_shape):
    """Write responses that depend on ``age`` alone, and return the covariates."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(n_subjects, 2)), columns=["age", "score"])
    coef = 0.3 * np.cos(np.add.outer(*(np.linspace(0, 3, k) for k in image_shape)), dtype="f4")
    chunks = (n_subjects, 1, image_shape[1])
    noise = dask.array.random.default_rng(0).standard_normal(
        (n_subjects, *image_shape), chunks=chunks, dtype="f4"
    )
    signal = X["age"].to_numpy("f4")[:, None, None] * dask.array.from_array(coef, chunks[1:])
    Y = xr.DataArray(signal + noise * np.sqrt(1 - coef**2), dims=("subject", "u", "v"), name="y")
    Y.to_zarr(path, consolidated=False, encoding={"y": {"compressors": None}})
    return X


def main(directory):
    required_bytes = 1.2 * 4 * N_SUBJECTS * np.prod(IMAGE_SHAPE)
    if shutil.disk_usage(directory).free < required_bytes:
        raise SystemExit(
            f"{directory} needs {required_bytes / 1e9:.0f} GB of free space. Set TMPDIR."
        )
    path, model, rows = f"{directory}/y.zarr", fda.CopulaRegression(), {}
    # The simulation's heap is not measured, because its process exits. A fork server would remain.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        X = pool.submit(write_study, path, N_SUBJECTS, IMAGE_SHAPE).result()
    Y = xr.open_zarr(path, consolidated=False)["y"]
    # Each job returns a figure that checks its result.
    jobs = {
        "default fit": (
            "largest coefficient of the null covariate",
            lambda: abs(model.fit(X, Y).coef_.sel(term="score")).max(),
        ),
        "TFCE and max-T, 1,000 permutations": (
            "smallest TFCE p-value of the null covariate",
            lambda: fda.permutation_test(model, X, Y, "score")["p_tfce"].min(),
        ),
        "z-scores of everyone": (
            "fraction beyond ±1.96",
            lambda: (abs(model.residuals(X, Y)) > 1.96).mean().compute(),
        ),
    }
    # Dask's default makes glibc return each block's temporaries to the operating system.
    dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None})
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, memory_limit="2GB", **options) as cluster,
        Client(cluster, direct_to_workers=True),
    ):
        for name, (check, job) in jobs.items():
            metrics, value = measure_job(job)
            rows[name] = {**metrics, "check": check, "value": float(value)}
            write_results("biobank", pd.DataFrame.from_dict(rows, "index").rename_axis("job"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(temporary_directory)
