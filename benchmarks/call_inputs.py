"""The simulated data, fitted models and files that ``benchmarks.calls`` passes to each call."""

from functools import cached_property

import nibabel
import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial import Delaunay
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

import fda_lib as fda
from benchmarks.cohorts import add_noise_covariates, build_autoregression, simulate_study

FORMULA = "age + score"
N_NODES = 100
# Text files hold this fraction of the locations, because nobody stores an image as text.
TEXT_FRACTION = 0.1
SURFACE_NAME = "sub-{}_hemi-L_den-grid_label-hipp_{}.gii"


class CallInputs:
    """Inputs for ``n_subjects`` images of ``shape``. Each is built on first use."""

    def __init__(self, n_subjects, shape, directory):
        self.n_subjects, self.n_locations, self.directory = n_subjects, np.prod(shape), directory
        self.X, Y, _ = simulate_study(n_subjects, *shape)
        self.X.index = pd.Index([f"s{k:04d}" for k in range(n_subjects)], name="subject")
        self.Y = Y.assign_coords(subject=self.X.index.to_numpy(), u=Y["u"], v=Y["v"]).rename("y")
        self.values, self._estimators = self.Y.to_numpy().reshape(n_subjects, -1), {}

    def _build_estimator(self, name):
        """Return an unfitted instance of the public class ``name``, with its ``X`` and ``Y``."""
        estimator_class = getattr(fda, name)
        match name:
            case "CopulaRegression" | "LinearRegression":
                return estimator_class(FORMULA), self.X, self.Y
            case "SparseCopulaRegression":
                return estimator_class(), add_noise_covariates(self.X, 40), self.Y
            case "FunctionOnFunction":
                return estimator_class(), *fda.lagged(self.series)
        return estimator_class(fda.CopulaRegression(FORMULA)), self.X, self.Y

    def get_estimator(self, name):
        """Return one shared instance, so that its methods reuse the fit that was timed."""
        if name not in self._estimators:
            self._estimators[name] = self._build_estimator(name)
        return self._estimators[name]

    def get_fitted(self, name="CopulaRegression"):
        estimator, X, Y = self.get_estimator(name)
        try:
            check_is_fitted(estimator)
        except NotFittedError:
            estimator.fit(X, Y)
        return estimator, X, Y

    @property
    def model(self):
        return self.get_fitted()[0]

    @cached_property
    def site_fit(self):
        X = self.X.assign(site=np.resize(list("abcde"), self.n_subjects))
        return fda.CopulaRegression(f"{FORMULA} + site").fit(X, self.Y), X, self.Y

    @cached_property
    def series(self):
        return build_autoregression(self.Y)

    @cached_property
    def low_rank(self):
        """Two images with independent noise and two shared components. ``series`` has full rank."""
        X = self.Y.copy(data=simulate_study(self.n_subjects, *self.Y.shape[1:], seed=1)[1])
        components = np.cos(np.outer([3, 7], np.linspace(0, 1, self.n_locations)))
        scores = np.random.default_rng(2).standard_normal((self.n_subjects, 2))
        signal = (scores @ components).astype("f4").reshape(X.shape)
        return X + signal, self.Y + signal

    @cached_property
    def low_rank_model(self):
        return fda.FunctionOnFunction().fit(*self.low_rank)

    @cached_property
    def visits(self):
        """The same rows, as four annual scans of each subject."""
        subjects, years = np.divmod(np.arange(self.n_subjects), 4)
        Y = self.Y.rename(subject="scan").assign_coords(subject=("scan", subjects))
        X = pd.DataFrame({"age": self.X["age"].to_numpy()[subjects], "years": years * 1.0})
        return X.set_axis(Y.get_index("scan")), Y

    @cached_property
    def band(self):
        return self.get_fitted("SplitConformal")[0].predict_band(self.X)

    @cached_property
    def test(self):
        return fda.permutation_test(self.model, self.X, self.Y, "score", 100)

    @cached_property
    def forecasts(self):
        """An outcome and its probability, for each subject and location."""
        return self.Y > 0, (0.5 + self.Y / 10).clip(0, 1)

    @cached_property
    def regions(self):
        return xr.DataArray(np.resize(list("abcdefghij"), self.Y.sizes["u"]), {"u": self.Y["u"]})

    @cached_property
    def curves(self):
        coords = {"subject": self.X.index.to_numpy(), "node": np.arange(self.n_locations)}
        return xr.DataArray(self.values, coords, name="y")

    @cached_property
    def curve_predictor(self):
        return fda.SplitConformal(fda.CopulaRegression(FORMULA)).fit(self.X, self.curves)

    @cached_property
    def curve_band(self):
        return self.curve_predictor.predict_band(self.X[:1])

    @cached_property
    def mesh(self):
        points = np.indices(self.Y.shape[1:]).reshape(2, -1).T
        return fda.Mesh(np.pad(points, [(0, 0), (0, 1)]), Delaunay(points).simplices)

    @cached_property
    def surfaces(self):
        u, v, _ = self.mesh.vertices.T
        Y = self.curves.rename(node="vertex").assign_coords(u=("vertex", u), v=("vertex", v))
        return Y.assign_coords(hemisphere=("vertex", np.full(len(u), "left")))

    @cached_property
    def volume(self):
        return fda.MaskedVolume(np.ones((10, 10, self.n_locations // 100)), np.eye(4))

    @cached_property
    def volumes(self):
        return self.curves.rename(node="voxel").assign_coords(self.volume.coords)

    def write_once(self, name, write):
        """Call ``write(path)`` unless the file ``name`` exists, and return its path."""
        if not (path := self.directory / name).exists():
            write(path)
        return path

    def write_wide_table(self, column_format):
        n_columns = max(N_NODES, round(TEXT_FRACTION * self.n_locations))
        names = [column_format.format(*divmod(k, N_NODES)) for k in range(n_columns)]
        table = pd.DataFrame(self.values[:, :n_columns], self.X.index, names)
        return self.write_once(f"{names[0]}.csv", table.round(4).to_csv)

    def write_long_table(self):
        series = self.curves[:, :: N_NODES // 2].to_series()
        return self.write_once("long.csv", series.round(4).to_csv)

    def write_surface_files(self):
        def write_files(directory):
            directory.mkdir()
            for subject, values in zip(self.X.index, self.values, strict=True):
                image = nibabel.GiftiImage(darrays=[nibabel.gifti.GiftiDataArray(values)])
                image.to_filename(directory / SURFACE_NAME.format(subject, "thickness.shape"))
            arrays = [
                nibabel.gifti.GiftiDataArray(self.mesh.vertices.astype("f4"), "pointset"),
                nibabel.gifti.GiftiDataArray(self.mesh.faces.astype("i4"), "triangle"),
            ]
            name = SURFACE_NAME.format(self.X.index[0], "midthickness.surf")
            nibabel.GiftiImage(darrays=arrays).to_filename(directory / name)

        return self.write_once("hippunfold", write_files)

    def write_annotation(self):
        colors, labels = np.arange(1, 41).reshape(10, 4), np.arange(self.n_locations) % 10
        return self.write_once(
            "lh.aparc.annot",
            lambda path: nibabel.freesurfer.write_annot(path, labels, colors, list("abcdefghij")),
        )

    def write_cifti_template(self):
        axes = (
            nibabel.cifti2.ScalarAxis(["y"]),
            nibabel.cifti2.BrainModelAxis.from_mask(np.ones(self.n_locations), "CortexLeft"),
        )
        image = nibabel.Cifti2Image(self.values[:1], axes)
        return self.write_once("sub-1.dscalar.nii", image.to_filename)

    def write_volume_stack(self):
        return self.write_once(
            "all.nii.gz", lambda path: fda.io.write_volume(self.volumes, path, self.volume)
        )

    def write_model(self):
        return self.write_once("model.nc", lambda path: fda.save(self.model, path))
