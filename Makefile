PYTHON ?= python3
BIN := .venv/bin
SAMPLES := demo/photos
IMAGES ?= $(SAMPLES)
DEMO_STORE := --store demo/store --images-root $(SAMPLES)

.PHONY: install demo test gpu

install: .venv/installed-s3

demo: .venv/installed-demo
	$(BIN)/python examples/demo_photos.py $(SAMPLES)
	$(BIN)/pool5 extract --images "$(IMAGES)" --images $(SAMPLES) --store demo/store
	$(BIN)/pool5 status --store demo/store
	$(BIN)/pool5 report --store demo/store --out demo/report.html
	rm -rf demo/camn
	$(BIN)/python examples/demo_posts.py $(SAMPLES) demo/camn
	$(BIN)/pool5 train camn --data demo/camn/posts.csv $(DEMO_STORE) --out demo/camn/run
	$(BIN)/pool5 evaluate demo/camn/run --data demo/camn/new_posts.csv $(DEMO_STORE)
	$(BIN)/pool5 predict demo/camn/run --data demo/camn/new_posts.csv $(DEMO_STORE) --out demo/camn/predictions.jsonl
	@echo "Open demo/report.html and demo/camn/run/report.html."

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q

# On a machine with a GPU: its tests, then every GPU figure in docs/performance.md.
gpu: .venv/installed-dev
	$(BIN)/pytest -q -m gpu
	$(BIN)/python examples/demo_photos.py $(SAMPLES)
	$(BIN)/python -m benchmarks.accuracy "$(IMAGES)"
	$(BIN)/python -m benchmarks.extract "$(IMAGES)"
	$(BIN)/python -m benchmarks.training epoch

.venv/installed-%: setup.cfg | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
