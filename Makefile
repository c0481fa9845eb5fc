# Each target makes the virtual environment that it needs, from the versions in requirements/.
PYTHON ?= python3
CONFIG ?= configs/quickstart.yaml
WORKERS ?= 2
# Leaves out the cases that are marked exhaustive.
QUICK ?= --quick
# The pip extra for this machine's accelerator: cuda, cuda12, tpu or none.
EXTRA ?= $(shell sh scripts/detect_extra.sh)

# libtpu asks a cloud metadata server when it loads. These settings stop that, and where the system allows it
# the process also gets no network.
OFFLINE = JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 TPU_WORKER_HOSTNAMES=localhost TPU_LOG_DIR=disabled \
	TPU_ACCELERATOR_TYPE=v5litepod-4 ALLOW_MULTIPLE_LIBTPU_LOAD=1 \
	$(shell for flags in -n -rn; do unshare $$flags true 2>/dev/null && echo unshare $$flags && break; done)

.DELETE_ON_ERROR:
.PHONY: run serve bench test test-real lint test-accelerators test-all lock

run: .venv/ready-$(EXTRA)
	.venv/bin/python scripts/decode.py --config $(CONFIG) $(ARGS)

serve: .venv/ready-$(EXTRA)
	.venv/bin/python scripts/serve.py --config $(CONFIG) $(ARGS)

bench: .venv/ready-$(EXTRA)
	.venv/bin/python scripts/bench.py --config $(CONFIG) $(ARGS)

# The workers fill the cores already. test-accelerators runs the native kernels on several threads.
PYTEST = FOREST_JAX_THREADS=1 OMP_NUM_THREADS=1 .venv-dev/bin/pytest -q -n $(WORKERS) --dist worksteal --ignore tests/accelerators $(QUICK)
test: .venv-dev/ready
	$(PYTEST) -m 'not real_weights' $(ARGS)

test-real: .venv-dev/ready
	$(PYTEST) -m real_weights $(ARGS)

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy

# Compiles for TPUs and GPUs without one, and runs a cross-section of the tests, on the newest JAX.
NEWEST_TESTS ?= tests/accelerators tests/forest $(if $(QUICK),$(NEWEST_QUICK),$(NEWEST_ALL))
NEWEST_ALL = tests/kernels tests/engine/test_lossless.py::test_same_tokens \
	'tests/drafters/test_block.py::test_on_a_mesh[dflash2-2-4]' \
	'tests/meshes/test_virtual_devices.py::test_tokens_equal_those_of_one_device[hybrid-2-4]'
NEWEST_QUICK = 'tests/engine/test_lossless.py::test_same_tokens[alone]' \
	tests/kernels/test_native.py::test_matches_numpy tests/kernels/test_tree_attention.py::test_the_hopper_kernel \
	'tests/kernels/test_tree_attention.py::test_matches_a_naive_loop[native:portable-ragged]' \
	$(foreach backend,tpu_interpret gpu_interpret, \
		'tests/kernels/test_tree_attention.py::test_matches_a_naive_loop[$(backend)-ragged]' \
		'tests/kernels/test_tree_scan.py::test_uneven_requests[delta-trees-$(backend)]' \
		'tests/kernels/test_grouped_matmul.py::test_against_a_loop[37-70-float32-False-$(backend)]')
test-accelerators: .venv-newest/ready
	$(OFFLINE) .venv-newest/bin/pytest -q -rs -n $(WORKERS) --dist worksteal $(QUICK) $(ARGS) $(NEWEST_TESTS)

test-all:
	$(MAKE) QUICK= test test-real test-accelerators

# The tests import few of the installed modules, so Python compiles each at its first use, and must keep the result.
.venv-dev/ready .venv-newest/ready: PIP_FLAGS = --no-compile
unexport PYTHONDONTWRITEBYTECODE

# Arguments: the Python, the lock file, the extras.
define install
	@$(1) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "forest-jax needs Python 3.11 or newer; set PYTHON")'
	$(1) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(PIP_FLAGS) --constraint $(2) --editable '.$(3)'
	touch $@
endef

COMMA = ,
.venv/ready-%: pyproject.toml requirements/run.lock
	$(call install,$(PYTHON),requirements/run.lock,[serve$(if $(filter none,$*),,$(COMMA)$*)])

.venv-dev/ready: pyproject.toml requirements/dev.lock requirements/references.txt
	$(call install,$(PYTHON),requirements/dev.lock,[dev])
	$(@D)/bin/python -m pip install --quiet --no-deps --requirement requirements/references.txt

# Some platforms and package indexes have no libtpu. The compiles for TPU are then reported as skipped.
NEWEST_EXTRAS = [test,cuda]
.venv-newest/ready: pyproject.toml requirements/run.lock
	$(call install,"$$(sh scripts/find_python312.sh)",requirements/run.lock,$(NEWEST_EXTRAS))
	if $(@D)/bin/python -m pip index versions libtpu >/dev/null 2>&1; \
	then $(@D)/bin/python -m pip install --quiet --constraint requirements/run.lock --editable '.[tpu]'; \
	else echo "warning: the package index does not offer libtpu, so nothing will be compiled for TPU" >&2; fi

# Needs uv. There are two files because PyTorch and JAX ask for different CUDA libraries.
LOCK = uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate --upgrade pyproject.toml
lock:
	$(LOCK) --extra serve --extra test --extra cuda --extra cuda12 --extra tpu --output-file requirements/run.lock
	$(LOCK) --extra dev --output-file requirements/dev.lock
