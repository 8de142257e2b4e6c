"""The seconds that numba takes to compile each function of the first default fit.

Run with ``python -m benchmarks.compilation``.
"""

import gc
import tempfile

import numba
import pandas as pd

import fda_lib as fda
from benchmarks.common import write_results


def measure_compilation():
    study = fda.simulate.dti_cohort(random_state=0)
    fda.CopulaRegression().fit(study.X, study.Y)
    rows = [
        (function.__module__.removeprefix("fda_lib."), metadata["timers"]["compiler_lock"])
        for function in gc.get_objects()
        # Only `compiled` functions release the GIL. Their times include those of their helpers.
        if numba.extending.is_jitted(function) and function.targetoptions.get("nogil")
        for metadata in function.get_metadata().values()
    ]
    table = pd.DataFrame(rows, columns=["module", "seconds"]).groupby("module")["seconds"]
    return table.agg(functions="count", seconds="sum").sort_values("seconds", ascending=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache_directory:
        numba.config.CACHE_DIR = cache_directory  # fda_lib imports its modules on first use
        write_results("compilation", measure_compilation())
