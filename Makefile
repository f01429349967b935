# Each target first installs what it needs into .venv.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin

# The Hub's client raises OverflowError on a timeout of over 24 days, the limit of epoll. Cap it at one day.
ifdef HF_HUB_ETAG_TIMEOUT
export HF_HUB_ETAG_TIMEOUT := $(shell echo $$(($(HF_HUB_ETAG_TIMEOUT) < 86400 ? $(HF_HUB_ETAG_TIMEOUT) : 86400)))
endif

.PHONY: demo test test-all smoke-test lint gpu-check ready-model configs install

demo: install
	$(BIN)/vrdzoo benchmark data=shapes onepass.backbone=facebook/dinov2-small

test: install
	$(BIN)/pytest -n 2

test-all: install
	VRDZOO_TRACE_ALL=1 $(BIN)/pytest -n 2 -m ""

smoke-test: install
	$(BIN)/python tools/smoke_test.py

gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py

# VRD's annotations are downloaded into an empty directory. Training these weights needs no images.
VRD ?= runs/vrd
ready-model: install
	mkdir -p $(VRD)
	$(BIN)/python tools/ready_model.py $(VRD) runs/ready-model

# Regenerate conf/model/ and conf/data/ after a change to a Settings class.
configs: install
	$(BIN)/python tools/generate_configs.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed

.venv/.installed: pyproject.toml .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install $(PIP_OPTIONS) --quiet --editable '.[dev]'
	touch $@
