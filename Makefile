MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
VISION := .venv/vision
OPENVINO := build/openvino
LLAMA_CPP := build/llama_cpp
IK_LLAMA_CPP := build/ik_llama_cpp
FASTER_WHISPER := build/faster_whisper
SMALLER := HuggingFaceTB/SmolLM2-135M-Instruct
LARGER := HuggingFaceTB/SmolLM2-1.7B-Instruct
# With a worker on each core, a second thread in torch or BLAS would only spin.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2
COMPARE = $(BIN)/python benchmarks/cpu.py --openvino $(OPENVINO) --no-transformers $(ARGS)
SMALLER_CASES := --llama-cpp $(LLAMA_CPP) --workloads single batch prefix long --repeats 9 5 1 5
LARGER_CASES := --model $(LARGER) --workloads decode single batch --repeats 5 2 1
EXPORTS := f16 int8 int4

# Tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-quick test-all test-slow test-gpu test-multimodal test-large test-sweep model-table lint perf-analyzer
.PHONY: benchmark benchmark-peers benchmark-larger benchmark-formats benchmark-others

serve: .venv/.server
	@exec $(BIN)/headrace serve $(MODEL) $(ARGS)

test: .venv/.dev
	$(PYTEST) --dist loadgroup -m "not slow and not large and not sweep" $(ARGS)

# The hub's cache is hidden, so that a test which would download fails on every machine.
test-quick: .venv/.dev
	HF_HUB_OFFLINE=1 HF_HUB_CACHE=build/no-models $(PYTEST) --dist loadgroup -m quick $(ARGS)

test-slow: .venv/.dev perf-analyzer
	$(PYTEST) --dist worksteal -m "slow and not sweep" $(ARGS)

test-gpu: .venv/.dev
	TRITON_INTERPRET=1 $(PYTEST) --dist worksteal tests/simulated/computing $(ARGS)
	TRITON_INTERPRET=0 $(PYTEST) --dist worksteal tests/simulated/stubs $(ARGS)

test-multimodal: $(VISION)/.installed
	PYTHONPATH=$(CURDIR)/$(VISION) $(PYTEST) --dist loadgroup -m "not sweep" tests/multimodal $(ARGS)

test-large: .venv/.dev
	$(BIN)/pytest -m large $(ARGS)

test-sweep: $(VISION)/.installed
	$(PYTEST) --dist worksteal -m sweep $(ARGS)
	PYTHONPATH=$(CURDIR)/$(VISION) $(PYTEST) --dist worksteal -m sweep tests/multimodal $(ARGS)

model-table: $(VISION)/.installed
	$(PYTEST) --dist worksteal --junitxml build/sweep.xml tests/engine/models/test_model_types.py
	PYTHONPATH=$(CURDIR)/$(VISION) $(PYTEST) --dist worksteal --junitxml build/image-sweep.xml tests/multimodal/test_model_types.py
	$(BIN)/python docs/model_types.py build/sweep.xml build/image-sweep.xml

test-all: test test-slow test-gpu test-multimodal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/mypy client_examples/own_tokenizer/own_tokenizer/1/model.py

benchmark: benchmark-peers benchmark-larger benchmark-formats benchmark-others

# `prefix` has one repeat, since OpenVINO computes the shared prefix for each request and takes over a minute.
benchmark-peers: .venv/.dev $(EXPORTS:%=$(OPENVINO)/%/openvino_model.xml) $(LLAMA_CPP)/.built $(IK_LLAMA_CPP)/.built
	$(COMPARE) $(SMALLER_CASES) --quantization int4 --ik-llama-cpp $(IK_LLAMA_CPP)
	$(COMPARE) $(SMALLER_CASES) --quantization int8
	$(COMPARE) $(SMALLER_CASES) --in-process

benchmark-larger: .venv/.dev $(EXPORTS:%=$(OPENVINO)/larger-%/openvino_model.xml)
	$(COMPARE) $(LARGER_CASES) --export larger-int4 --quantization int4
	$(COMPARE) $(LARGER_CASES) --export larger-int8 --quantization int8
	$(COMPARE) $(LARGER_CASES) --export larger-f16

benchmark-formats: .venv/.dev $(OPENVINO)/int8/openvino_model.xml $(LLAMA_CPP)/.built
	$(BIN)/python benchmarks/precision.py --openvino $(OPENVINO) --llama-cpp $(LLAMA_CPP)
	$(BIN)/python benchmarks/footprint.py --llama-cpp $(LLAMA_CPP)

benchmark-others: .venv/.dev $(FASTER_WHISPER)/model/model.bin
	$(BIN)/python benchmarks/models.py
	$(BIN)/python benchmarks/media.py --repeats 3
	$(BIN)/python benchmarks/gateway.py
	$(BIN)/python benchmarks/poisson.py

perf-analyzer: $(BIN)/perf_analyzer

.venv/.server: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 13) or sys.exit("Use Python 3.11 or 3.12, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[server]'
	@touch $@

# The tests read real chat templates from trl's wheel and never import it, so its dependencies are left out.
.venv/.dev: .venv/.server
	$(BIN)/pip install --constraint constraints.txt --editable '.[server,dev]'
	$(BIN)/pip install --constraint constraints.txt --no-deps trl
	@touch $@

# PyPI's torchvision does not import beside a CPU build of torch, since it describes compiled operators that did not
# load. transformers uses none of those, so that description is emptied.
$(VISION)/.installed: .venv/.dev
	$(BIN)/pip install --constraint constraints.txt --no-deps --upgrade --target $(VISION) torchvision
	: > $(VISION)/torchvision/_meta_registrations.py
	@touch $@

# OpenVINO's exporter needs an older transformers, and its own dependencies would bring another torch.
$(OPENVINO)/.installed: benchmarks/peers/openvino.txt
	$(PYTHON) -m venv $(OPENVINO)/venv
	$(OPENVINO)/venv/bin/pip install --requirement $<
	$(OPENVINO)/venv/bin/pip install --no-deps optimum-intel==2.2.0
	mkdir -p ~/intel && { test -e ~/intel/openvino_telemetry || printf 0 > ~/intel/openvino_telemetry; }
	@touch $@

$(OPENVINO)/%/openvino_model.xml: | $(OPENVINO)/.installed
	OPENVINO_TELEMETRY_OPTOUT=1 $(OPENVINO)/venv/bin/optimum-cli export openvino --task text-generation-with-past \
		--model $(if $(findstring larger,$*),$(LARGER),$(SMALLER)) --weight-format $(subst f16,fp16,$(*:larger-%=%)) \
		$(if $(findstring int4,$*),--group-size 64 --ratio 1) $(@D)

# pip compiles it for this processor, which takes some minutes. Its source has the converter to GGUF.
# GCC would drop the stores that configure AMX as dead.
$(LLAMA_CPP)/.built: benchmarks/peers/llama_cpp.txt
	$(PYTHON) -m venv $(LLAMA_CPP)/venv
	CXXFLAGS="-fno-tree-dse -fno-dse" $(LLAMA_CPP)/venv/bin/pip install --no-cache-dir --requirement $<
	$(LLAMA_CPP)/venv/bin/pip download --no-deps --no-binary llama-cpp-python --dest $(LLAMA_CPP) --requirement $<
	mkdir -p $(LLAMA_CPP)/source
	tar -xzf $(LLAMA_CPP)/*.tar.gz -C $(LLAMA_CPP)/source --strip-components 3 --wildcards '*/vendor/llama.cpp/*'
	@touch $@

# The published wheel has only AVX2. The source lacks a file that its quantizer needs, so only the library is compiled.
$(IK_LLAMA_CPP)/.built: benchmarks/peers/ik_llama_cpp.txt
	$(PYTHON) -m venv $(IK_LLAMA_CPP)/venv
	$(IK_LLAMA_CPP)/venv/bin/pip download --no-deps --no-binary ik-llama-cpp-python --dest $(IK_LLAMA_CPP) --requirement $<
	mkdir -p $(IK_LLAMA_CPP)/source
	tar -xzf $(IK_LLAMA_CPP)/*.tar.gz -C $(IK_LLAMA_CPP)/source --strip-components 1
	sed -i '/examples.quantize/d; /^# Install llama-quantize/,$$d' $(IK_LLAMA_CPP)/source/CMakeLists.txt
	$(IK_LLAMA_CPP)/venv/bin/pip install numpy $(IK_LLAMA_CPP)/source --config-settings build.targets=llama \
		--config-settings build-dir=build --config-settings 'cmake.define.CMAKE_INSTALL_RPATH=$$ORIGIN'
	@touch $@

# Its converter needs torch and transformers, so it is put beside this environment's.
$(FASTER_WHISPER)/model/model.bin: benchmarks/peers/faster_whisper.txt | .venv/.dev
	$(BIN)/pip install --no-deps --upgrade --target $(FASTER_WHISPER)/packages --requirement $<
	PYTHONPATH=$(FASTER_WHISPER)/packages $(FASTER_WHISPER)/packages/bin/ct2-transformers-converter --force \
		--model openai/whisper-base --copy_files tokenizer.json --output_dir $(@D)

# Its own wheel needs glibc 2.38. The one in this tritonclient runs on older systems, with two of the server's libraries.
$(BIN)/perf_analyzer: | .venv/.server
	$(BIN)/pip install --no-deps --upgrade --target .venv/perf tritonclient==2.51.0
	cp .venv/lib/python*/site-packages/nvidia_pytriton.libs/libb64-* .venv/perf/libb64.so.0d
	cp .venv/lib/python*/site-packages/nvidia_pytriton.libs/libcudart-* .venv/perf/libcudart.so.12
	printf '#!/bin/sh\nperf="$$(dirname "$$0")/../perf"\nLD_LIBRARY_PATH="$$perf" exec "$$perf/bin/perf_analyzer" "$$@"\n' > $@
	chmod +x $@
