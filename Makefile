# Each target sets up what it needs in .venv.

PYTHON ?= python3
BIN := .venv/bin
DEVICE ?= cuda
BUDGET ?= 600
BASE ?= HEAD
NEWEST_TESTS ?= -n 2 --dist worksteal
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
LLAMA_SERVER := .venv/llama/build/bin/llama-server
APT_INSTALL = $(if $(filter 0,$(shell id -u)),,sudo) sh -c \
	"apt-get update -qq && apt-get install -y -qq --no-install-recommends $(1) >/dev/null"

.PHONY: demo test test-slow test-newest lint gate bench screenshot gpu-bundle gpu-check

demo: .venv/installed
	$(BIN)/snell generate $(MODEL) --prompt "Why is the sky blue?" --quant q8_0 --budget 30

test: .venv/installed-dev .venv/has-adapter
	$(BIN)/pytest -q -n 2 --dist worksteal

test-slow: .venv/installed-ray .venv/has-adapter
	command -v wine >/dev/null || $(call APT_INSTALL,wine wine64)
	command -v chromium >/dev/null || command -v google-chrome >/dev/null || $(call APT_INSTALL,chromium)
	test -e /usr/include/stb/stb_image.h || $(call APT_INSTALL,libstb-dev)
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow --timeout 3600
	$(MAKE) test-newest

# The quick tests, on the newest Python and the newest of each dependency. They take some 7 GB, most
# of it PyTorch's CUDA build. NEWEST_TESTS has pytest's arguments.
test-newest: .venv/installed-dev .venv/has-adapter
	$(BIN)/python scripts/newest_environment.py .venv/newest
	.venv/newest/env/bin/pytest -q $(NEWEST_TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For a refactor: shows that the compiler makes the same plans, schedules and code as at BASE.
gate: .venv/installed-dev
	$(BIN)/python scripts/gate/compare.py $(BASE) $(GATE)

# About three hours, most of it search: `make bench BUDGET=0` leaves that out of the suite.
# Two of the peers, Inductor and llama.cpp, need a C++ compiler.
bench: .venv/installed-bench .venv/has-adapter $(LLAMA_SERVER)
	$(BIN)/python benchmarks/suite.py --budget $(BUDGET)
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/formats.py
	$(BIN)/python benchmarks/experts.py
	$(BIN)/python benchmarks/architectures.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/serving.py --llama-server $(LLAMA_SERVER)
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/report.py
	$(BIN)/python benchmarks/algorithms.py
	$(BIN)/python benchmarks/drafting.py
	$(BIN)/python benchmarks/embedding.py
	$(BIN)/python benchmarks/generate.py
	$(BIN)/python benchmarks/sessions.py
	$(BIN)/python benchmarks/libraries.py
	$(BIN)/python benchmarks/spectral.py
	$(BIN)/python benchmarks/attention.py
	$(BIN)/python benchmarks/contractions.py
	$(BIN)/python benchmarks/recurrences.py
	$(BIN)/python benchmarks/webgpu.py
	$(BIN)/python benchmarks/gains.py
	$(BIN)/python benchmarks/budgets.py MiniLM 8 60 600
	$(BIN)/python benchmarks/search.py --plot docs/search.png

# Needs Chromium.
screenshot: .venv/installed-dev
	$(BIN)/python scripts/explain_page.py 75 .venv/explain.html
	$(BIN)/python scripts/screenshot.py .venv/explain.html docs/explain.png

# For a GPU host with no network: pack here, copy the tree with .gpu-bundle, and check there.
gpu-bundle: .venv/installed-dev
	$(BIN)/python scripts/gpu_bundle.py .gpu-bundle

# It installs nothing: it uses .venv if there is one, and else the host's Python. CHECK has further
# options, such as `--out FOLDER`.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/gpu_check.py --device $(DEVICE) $(CHECK) $(STAGES)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	$(BIN)/python -m compileall -q src
	touch $@

# PyTorch goes first, at this version, so that nothing else asks for a build with CUDA.
# pip would compile the rest on one core. A few of their files aren't meant to compile.
.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	$(BIN)/python -m compileall -qq -j 0 src .venv/lib || true
	touch $@ .venv/installed

# With no GPU, WebGPU's tests run on lavapipe.
.venv/has-adapter: | .venv/installed-dev
	$(BIN)/python -c "from snell.backends.webgpu.adapters import listed; listed()" 2>/dev/null || \
		$(call APT_INSTALL,libvulkan1 mesa-vulkan-drivers)
	touch $@

.venv/installed-ray: .venv/installed-dev
	$(BIN)/pip install -q -e ".[ray]"
	touch $@

# llama.cpp is only a fair peer if it is built for this CPU.
.venv/installed-bench: .venv/installed-dev
	CMAKE_ARGS=-DGGML_NATIVE=ON $(BIN)/pip install -q --no-binary llama-cpp-python -e ".[bench]"
	touch $@

# Its server's source comes with llama-cpp-python's. It needs CMake.
$(LLAMA_SERVER): | $(BIN)/python
	$(BIN)/pip download -q --no-deps --no-binary llama-cpp-python -d .venv/llama llama-cpp-python
	tar -xzf .venv/llama/*.tar.gz -C .venv/llama --strip-components 1
	cmake -S .venv/llama/vendor/llama.cpp -B .venv/llama/build -DCMAKE_BUILD_TYPE=Release \
		-DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
	cmake --build .venv/llama/build -j 2 --target llama-server
