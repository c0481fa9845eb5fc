# Each target makes the virtual environment that it needs. The pinned versions are in requirements/.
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
.PHONY: run serve bench test test-real lint test-colab test-accelerators test-install test-clients test-all lock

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
	$(PYTEST) -m real_weights --ignore tests/test_install.py $(ARGS)

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports --no-cache

# `make test` has the oldest JAX. These two run a cross-section on the others: on Colab's, and on whatever pip picks
# with no lock, which also compiles for TPUs and GPUs without one.
CROSS_SECTION = tests/forest $(if $(QUICK),$(CROSS_SECTION_QUICK),$(CROSS_SECTION_ALL))
CROSS_SECTION_ALL = tests/kernels tests/engine/test_lossless.py::test_same_tokens tests/training/test_train.py \
	'tests/drafters/test_block.py::test_on_a_mesh[dflash2-2-4]' \
	'tests/meshes/test_virtual_devices.py::test_tokens_equal_those_of_one_device[hybrid-2-4]'
CROSS_SECTION_QUICK = 'tests/engine/test_lossless.py::test_same_tokens[alone]' \
	tests/kernels/test_native.py::test_matches_numpy \
	'tests/kernels/test_tree_attention.py::test_matches_a_naive_loop[native:portable-ragged]' \
	'tests/training/test_train.py::test_a_head_on_a_frozen_backbone' tests/kernels/test_gpus.py \
	tests/kernels/test_automatic.py tests/kernels/test_explicit_axes.py \
	'tests/kernels/test_tree_attention.py::test_matches_a_naive_loop[mosaic_interpret:l4-ragged]' \
	'tests/kernels/test_tree_attention.py::test_matches_a_naive_loop[hopper_interpret-narrow-window]' \
	'tests/kernels/test_grouped_matmul.py::test_the_mosaic_kernel[transposed-mosaic_interpret:l4]' \
	'tests/kernels/test_tree_scan.py::test_a_fault_reaches_its_descendants_only[keys-trees-mosaic_interpret]' \
	$(foreach backend,tpu_interpret gpu_interpret, \
		'tests/kernels/test_tree_attention.py::test_matches_a_naive_loop[$(backend)-ragged]' \
		'tests/kernels/test_tree_scan.py::test_uneven_requests[delta-trees-$(backend)]' \
		'tests/kernels/test_grouped_matmul.py::test_against_a_loop[37-70-float32-False-$(backend)]')
IN_PARALLEL = -q -rs -n $(WORKERS) --dist worksteal $(QUICK) $(ARGS)

COLAB_TESTS ?= $(CROSS_SECTION) $(if $(QUICK),,tests/test_install.py)
test-colab: .venv-colab/ready
	.venv-colab/bin/pytest $(IN_PARALLEL) $(COLAB_TESTS)

NEWEST_TESTS ?= tests/accelerators $(CROSS_SECTION)
test-accelerators: .venv-newest/ready
	$(OFFLINE) .venv-newest/bin/pytest $(IN_PARALLEL) $(NEWEST_TESTS)

# A wheel in a clean environment of Python 3.12, with no lock and no extra, as a new user has it.
test-install: .venv-dev/ready
	FOREST_JAX_TEST_PYTHON="$$(sh scripts/find_python312.sh)" .venv-dev/bin/pytest -q -m real_weights $(ARGS) tests/test_install.py

# langchain and lm-evaluation-harness against a real server. They are not locked, since users have the newest.
test-clients: .venv-clients/ready
	.venv-clients/bin/pytest -q -rs $(ARGS) tests/serving/test_clients.py

test-all:
	$(MAKE) QUICK= test test-real test-colab test-accelerators test-install test-clients

# The tests import few of the installed modules, so Python compiles each at its first use, and must keep the result.
.venv-dev/ready .venv-colab/ready .venv-newest/ready .venv-clients/ready: PIP_FLAGS = --no-compile
unexport PYTHONDONTWRITEBYTECODE

# Arguments: the Python, what else to tell pip, the extras.
define install
	@$(1) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "forest-jax needs Python 3.11 or newer; set PYTHON")'
	$(1) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(PIP_FLAGS) $(2) --editable '.$(3)'
	touch $@
endef

COMMA = ,
.venv/ready-%: pyproject.toml requirements/run.lock
	$(call install,$(PYTHON),--constraint requirements/run.lock,[serve$(COMMA)plot$(if $(filter none,$*),,$(COMMA)$*)])

.venv-dev/ready: pyproject.toml requirements/dev.lock requirements/references.txt
	$(call install,$(PYTHON),--constraint requirements/dev.lock,[dev])
	$(@D)/bin/python -m pip install --quiet --no-deps --requirement requirements/references.txt

.venv-clients/ready: pyproject.toml
	$(call install,$(PYTHON),,[clients])

COLAB_EXTRAS = [test]
.venv-colab/ready: pyproject.toml
	$(call install,"$$(sh scripts/find_python312.sh)",jax==0.11.2,$(COLAB_EXTRAS))

# Some platforms and package indexes have no libtpu. The compiles for TPU are then reported as skipped.
NEWEST_EXTRAS = [test,cuda]
.venv-newest/ready: pyproject.toml
	$(call install,"$$(sh scripts/find_python312.sh)",--upgrade --upgrade-strategy eager,$(NEWEST_EXTRAS))
	if $(@D)/bin/python -m pip index versions libtpu >/dev/null 2>&1; \
	then $(@D)/bin/python -m pip install --quiet --editable '.[tpu]'; \
	else echo "warning: the package index does not offer libtpu, so nothing will be compiled for TPU" >&2; fi

# Needs uv. There are two files because PyTorch and JAX ask for different CUDA libraries.
LOCK = uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate --upgrade pyproject.toml
lock:
	$(LOCK) --extra serve --extra plot --extra test --extra cuda --extra cuda12 --extra tpu --output-file requirements/run.lock
	$(LOCK) --extra dev --output-file requirements/dev.lock
