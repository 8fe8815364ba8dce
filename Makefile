# make run      install what is missing, build, and answer a prompt with a small model
# make test     the same set-up, then every C++ and Python test
# make lint     check formatting, types and clang-tidy
# make format   format all code

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue? Answer in two sentences.
JOBS ?= $(shell tools/jobs)
# For example, CMAKE_FLAGS=-DTARE_CUDA=OFF
CMAKE_FLAGS ?=

BUILD := build/release
CXX_FILES = $(shell find include src python tests benchmarks examples -name '*.h' -o -name '*.cpp' \
                         -o -name '*.cu' -o -name '*.cuh')
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export MODEL PROMPT

.PHONY: run build test lint format clean
.NOTPARALLEL:

run: build
	@printf '\n> %s\n' "$$PROMPT" >&2
	@.venv/bin/tare run --temperature 0 --max-tokens 200 -- "$$MODEL" "$$PROMPT"

build:
	@tools/setup run
	@tools/configure $(BUILD) $(CMAKE_FLAGS)
	@ninja -C $(BUILD) -j $(JOBS) python_in_place >&2

test:
	@tools/setup test
	@tools/configure $(BUILD) -DTARE_BUILD_TESTS=ON $(CMAKE_FLAGS)
	ninja -C $(BUILD) -j $(JOBS) all python_in_place
	ctest --test-dir $(BUILD) --output-on-failure
	.venv/bin/python -m pytest

lint:
	@tools/setup lint
	@tools/configure $(BUILD) -DTARE_BUILD_TESTS=ON $(CMAKE_FLAGS)
	@echo clang-format && clang-format --dry-run --Werror $(CXX_FILES)
	.venv/bin/ruff format --check .
	.venv/bin/ruff check .
	.venv/bin/mypy
	.venv/bin/python tools/tidy.py $(BUILD) --jobs $(JOBS)

format:
	@tools/setup lint
	@clang-format -i $(CXX_FILES)
	.venv/bin/ruff check --select I --fix .
	.venv/bin/ruff format .

clean:
	rm -rf $(BUILD) python/tare/*.so
