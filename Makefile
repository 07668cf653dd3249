# Every target sets up what it needs in .venv. Pass arguments with ARGS, as in: make run ARGS="-p dtype bf16"
PYTHON ?= python3
ifdef ASCEND_HOME_PATH
# With CANN, torch and torch_npu must match its release. So none is installed, and this environment sees PYTHON's.
VENV ?= .venv-npu
TEST_EXTRA := tools
else
VENV ?= .venv
WORKERS ?= -n 2 --dist worksteal
TEST_EXTRA := test
endif
BIN := $(VENV)/bin

.PHONY: run lab test test-all lint bench

run: $(VENV)/.main
	$(BIN)/bn3dlab run $(ARGS)

# In a CANN container the user is root.
lab: $(VENV)/.main
	$(BIN)/jupyter-lab --LabApp.default_url=/lab/tree/notebooks/quickstart.ipynb --allow-root $(ARGS)

# The tests start Python hundreds of times.
test test-all: export PYTHONDONTWRITEBYTECODE :=

test: $(VENV)/.test
	$(BIN)/pytest $(WORKERS) -m 'not slow' $(ARGS)

test-all: $(VENV)/.test
	$(BIN)/pytest $(WORKERS) $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	find benchmarks kernels native tests -name '*.h' -o -name '*.cpp' -o -name '*.asc' | xargs $(BIN)/clang-format --dry-run -Werror

bench: $(VENV)/.test
	$(BIN)/bn3dlab bench $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
		{ echo "bn3dlab needs Python 3.10 or newer. Name one: make PYTHON=python3.12"; exit 2; }
	$(PYTHON) -m venv $(VENV)
ifdef ASCEND_HOME_PATH
	$(PYTHON) -c 'import sys; [print(f"import site; site.addsitedir({p!r})") for p in sys.path if p.endswith("-packages")]' \
		> "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/users-packages.pth"
endif

$(VENV)/.main: pyproject.toml | $(BIN)/pip
	@echo "Installing bn3dlab and its dependencies into $(VENV)"
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/pip
	@echo "Installing bn3dlab and the test tools into $(VENV)"
	$(BIN)/pip install --quiet --editable '.[$(TEST_EXTRA)]'
	@touch $@ $(VENV)/.main
