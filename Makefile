# Needs python3 and make. uv goes into .tools, and the locked packages into .venv.
UV := .tools/bin/uv
RUN := $(UV) run --locked
# The tests already run on every core, so BLAS gets one thread.
PYTEST := OPENBLAS_NUM_THREADS=1 $(RUN) pytest --numprocesses auto --maxprocesses 4 --dist worksteal
BUILD := jupyter-book build . --all --warningiserror --keep-going

.PHONY: book book-full test browser-test download-test check lab bench studies clean

# The templates never overwrite their example files, so a build starts without them.
book: $(UV)
	rm -rf notebooks/example
	$(RUN) $(BUILD)

book-full: $(UV)
	rm -rf notebooks/example
	FDA_LIB_FULL_BOOK=1 $(RUN) $(BUILD)

test: $(UV)
	$(PYTEST)

# Needs a built book, and Chromium or Chrome on the path.
browser-test: $(UV)
	$(RUN) pytest tests/browser

# Needs a built book. It runs the downloaded notebooks in a new environment.
download-test: $(UV)
	$(PYTEST) tests/downloads

check: $(UV)
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) lint-imports

lab: $(UV)
	$(UV) sync --locked --extra notebook
	mkdir -p .venv/share/jupyter/lab/settings
	cp book/_ext/overrides.json .venv/share/jupyter/lab/settings/
	$(RUN) --extra notebook jupyter lab notebooks

# The peers go in a throwaway layer over .venv. Those in R are timed if Rscript is on the path.
bench: $(UV)
	$(RUN) python -m benchmarks.calls
	$(RUN) --with fdatools,fdars,mapie python -m benchmarks.speed
	$(RUN) python -m benchmarks.targets
	$(RUN) python -m benchmarks.fit_profile
	$(RUN) python -m benchmarks.compilation
	$(RUN) python -m benchmarks.biobank
	$(RUN) --with tfce python -m benchmarks.tfce_speed
	$(RUN) --with mixedlm,statsmodels python -m benchmarks.mixed_models
	$(RUN) python -m benchmarks.reading

studies: $(UV)
	$(RUN) python -m benchmarks.band_widths
	$(RUN) python -m benchmarks.band_coverage
	$(RUN) python -m benchmarks.flag_rates
	$(RUN) python -m benchmarks.dti
	$(RUN) python -m benchmarks.hippocampus
	$(RUN) python -m benchmarks.error_rates
	$(RUN) python -m benchmarks.extent
	$(RUN) python -m benchmarks.longitudinal
	$(RUN) python -m benchmarks.minimax
	$(RUN) --with nilearn python -m benchmarks.power

clean:
	rm -rf _build

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet "uv>=0.14"
