PYTHON ?= python3
# The newest Python that TensorFlow supports, for test-newest. uv finds this version on PATH or downloads it. A path works too.
NEWEST_PYTHON ?= 3.14
BIN := .venv/bin
INSTALLED := .venv/.installed
REQUIREMENTS := pyproject.toml $(wildcard requirements/*.txt)
# Tests of jobs mostly wait, so three processes keep two cores busy. More would only time each other out.
PYTEST := -m pytest --numprocesses 3 --dist worksteal
# Each assumption about TensorFlow and Keras, and a sample of what rests on them. For all: make test-versions VERSION_TESTS=tests/trainer
VERSION_TESTS := $(addprefix tests/trainer/tensorflow/,internals \
	$(addprefix step/test_update.py::test_,compiled_updates_match_keras[AdamW] a_snapshot_keeps_its_values_while_training_goes_on) \
	$(addprefix keras/test_,callbacks.py losses_match_keras.py inference.py) \
	keras/test_stages.py::test_each_stage_computes_its_own_gradients_and_update \
	$(addprefix step/test_xla.py::test_,a_cnn_with_max_pooling_is_compiled_and_matches_keras repeated_rows_give_what_merged_rows_give)) \
	tests/jobs/test_released_formats.py
# What reads Python's own bytecode and frames, and a job of real processes.
PYTHON_TESTS := $(addprefix tests/trainer/core/,host state/test_for_statement.py state/test_carried_state.py state/test_live_answer.py) \
	tests/trainer/tensorflow/keras/test_tracebacks.py
TORCH_TESTS := tests/trainer/torch
CLUSTER_TESTS := tests/cluster
ENVIRONMENTS := $(INSTALLED) $(foreach name,torch cuda cpu oldest newest,.venv-$(name)/.installed)
# Installing compiles no bytecode, since most of it is never used. Python must then keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install environments demo simulate lint crds reference test test-main test-torch test-slow test-long test-long-main \
	test-long-torch test-gpu test-versions test-oldest test-newest test-seeds test-cluster

install: $(INSTALLED)

environments: $(ENVIRONMENTS)

$(INSTALLED): $(REQUIREMENTS)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint requirements/pins.txt --editable '.[dev]'
	touch $@

# Further environments, in .venv-NAME: TensorFlow's CUDA build, the least and the most that our requirements allow,
# and TensorFlow's CPU build, which tools/test-on-cluster lends to an image.
PACKAGES_cuda := --constraint requirements/pins.txt --editable '.[cuda]'
PACKAGES_oldest := --resolution lowest-direct --editable .
PACKAGES_newest := --upgrade --editable .
PACKAGES_cpu := --constraint requirements/pins.txt tensorflow-cpu
# With no lower bound, the oldest TensorBoard would be chosen, and would rule out the oldest TensorFlow.
TEST_TOOLS = $(shell grep -E '^(pytest|hypothesis|grain|pillow)' requirements/dev.txt) 'tensorboard>=2.19'

.venv-%/.installed: $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python $(if $(filter newest,$*),$(NEWEST_PYTHON),$(BIN)/python) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) $(PACKAGES_$*) $(TEST_TOOLS)
	touch $@

# PyTorch has an environment of its own, which shows that it needs no TensorFlow.
.venv-torch/.installed: $(REQUIREMENTS)
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint requirements/pins.txt --editable './core[torch]' \
		--requirement requirements/torch-examples.txt $(shell grep -E '^(pytest|hypothesis|pillow|greenlet)' requirements/dev.txt)
	touch $@

demo: $(INSTALLED)
	$(BIN)/virtualflow demo

test: test-main test-torch

test-main: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m 'not slow and not gpu and not cluster' $(PYTEST_ARGS)

test-torch: .venv-torch/.installed
	.venv-torch/bin/python $(PYTEST) -m 'not slow' $(TORCH_TESTS) $(PYTEST_ARGS)

test-slow: test-long test-gpu test-versions

test-long: test-long-main test-long-torch

test-long-main: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m 'slow and not gpu and not cluster' $(PYTEST_ARGS)

test-long-torch: .venv-torch/.installed
	.venv-torch/bin/python $(PYTEST) -m slow $(TORCH_TESTS) $(PYTEST_ARGS)

test-gpu: .venv-cuda/.installed
	.venv-cuda/bin/python $(PYTEST) tests/gpu $(PYTEST_ARGS)

test-versions: test-oldest test-newest

test-newest: VERSION_TESTS += $(PYTHON_TESTS)
test-oldest test-newest: test-%: .venv-%/.installed
	.venv-$*/bin/python $(PYTEST) -m 'not slow or versions' $(VERSION_TESTS) $(PYTEST_ARGS)

test-seeds: $(INSTALLED)
	VIRTUALFLOW_TEST_ALL_SEEDS=1 $(BIN)/python $(PYTEST) -m sweep $(PYTEST_ARGS)

# Pods choose their own BLAS kernels, so the digests that they are compared with must too.
test-cluster: $(INSTALLED)
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m pytest -m cluster $(CLUSTER_TESTS) $(PYTEST_ARGS)

simulate: $(INSTALLED)
	$(BIN)/python -m testbed.simulation $(SIMULATE_ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

crds: $(INSTALLED)
	$(BIN)/python -m virtualflow_operator.kube.crds.definitions crds charts/virtualflow/crds

reference: $(INSTALLED)
	$(BIN)/python docs/reference/api.py > docs/reference/api.md
