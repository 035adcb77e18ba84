PYTHON ?= python3
PYTEST_ARGS ?= -n 3 --dist loadfile
export PIP_DISABLE_PIP_VERSION_CHECK = 1

.PHONY: demo test lint

# The package is installed anew each time, so that it has the files added since.
demo: .venv-demo/ready
	.venv-demo/bin/pip install --quiet --no-deps --editable .
	.venv-demo/bin/stepwatch demo

test: .venv/ready
	.venv/bin/pip install --quiet --no-deps --editable .
	.venv/bin/pytest $(PYTEST_ARGS)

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
