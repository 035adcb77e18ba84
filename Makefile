PYTHON ?= python3
PYTEST_ARGS ?= -n 3 --dist loadfile
export PIP_DISABLE_PIP_VERSION_CHECK = 1

.PHONY: demo test test-oldest test-mindspore lint

# The package is installed anew each time, so that it has the files added since.
demo: .venv-demo/ready
	.venv-demo/bin/pip install --quiet --no-deps --editable .
	.venv-demo/bin/stepwatch demo

test: .venv/ready
	.venv/bin/pip install --quiet --no-deps --editable .
	.venv/bin/pytest $(PYTEST_ARGS)

# What needs a package that this set lacks is skipped, also in CI.
test-oldest: .venv-oldest/ready
	.venv-oldest/bin/pip install --quiet --no-deps --editable .
	.venv-oldest/bin/pip check
	STEPWATCH_REQUIRE_ALL=0 .venv-oldest/bin/pytest $(PYTEST_ARGS)

# pytest starts the jobs with the other environment's Python.
test-mindspore: .venv/ready .venv-mindspore/ready
	.venv-mindspore/bin/pip install --quiet --no-deps --editable .
	.venv/bin/pytest -m mindspore tests/integrations/mindspore

# mypy cannot see through the mapping of folders to one package, so it reads a built copy.
lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	rm -rf build/lib build/site
	.venv/bin/pip install --quiet --no-deps --no-compile --target build/site .
	cd build/site && ../../.venv/bin/mypy --config-file ../../pyproject.toml \
		--cache-dir ../../.mypy_cache -p stepwatch

.venv/ready: EXTRAS = [test]
.venv/ready .venv-demo/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --editable ".$(EXTRAS)"
	touch $@

# These two do not build the package, so they can be made while something else does.
.venv-oldest/ready: constraints-oldest.txt
	python=$$(bash .ci/find-python 3.10) && "$$python" -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement constraints-oldest.txt \
		hypothesis pillow pytest pytest-timeout pytest-xdist scipy tensorboard trustme
	touch $@

.venv-mindspore/ready: requirements-mindspore.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement requirements-mindspore.txt
	touch $@
