# Each target installs whatever it needs and lacks.
PYTHON = .venv/bin/python
C_FILES = $(shell find examples include src tests tools -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
DEMO = build/demo
PREFIX = /usr/local

# The Python package of the checkout uses the build beside it.
export KILN_LIBRARY ?= $(CURDIR)/build/libkiln.so.0
# pip compiles nothing here, so Python keeps what it compiles. Otherwise each import of PyTorch takes ten seconds.
export PYTHONPYCACHEPREFIX = $(CURDIR)/build/pycache
unexport PYTHONDONTWRITEBYTECODE

.PHONY: all install wheel demo test test-slow sanitize sanitize-threads test-packages lint lint-c lint-python
.PHONY: oldest-compiler format bench docs clean development programs

all:
	@tools/install-packages build
	@tools/fetch-headers
	@test -f build/build.ninja || cmake -S . -B build -G Ninja
	@cmake --build build

install: all
	cmake --install build --prefix $(PREFIX)

wheel: .venv/ready
	@tools/install-packages build
	rm -rf build/wheel
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir build/wheel/bare .
	PATH=$(CURDIR)/.venv/bin:$$PATH auditwheel repair --wheel-dir build/wheel build/wheel/bare/*.whl

.venv/ready: requirements.txt pyproject.toml
	@tools/install-packages python
	python3 -m venv .venv
	$(PYTHON) -m pip install --quiet --no-compile -r requirements.txt
	$(PYTHON) -m pip install --quiet --config-settings wheel.cmake=false --editable .
	@touch $@

development: .venv/ready programs

programs:
	@tools/install-packages build test
	@tools/fetch-headers
	@cmake -S . -B build -G Ninja -DKILN_WERROR=ON >/dev/null
	@cmake --build build --target all unit_tests fuzzers operator_table

$(DEMO)/vit.onnx: | .venv/ready
	$(PYTHON) -m examples.photos $(DEMO)/photos
	$(PYTHON) -m examples.vit google/vit-base-patch16-224 $@

demo: all $(DEMO)/vit.onnx
	build/kiln build $(DEMO)/vit.onnx --precision fp8 --data $(DEMO)/photos --mean 0.5 --std 0.5 \
	    --min-shapes pixel_values:1x3x224x224 --opt-shapes pixel_values:8x3x224x224 \
	    --max-shapes pixel_values:64x3x224x224 -o $(DEMO)/vit.kiln
	build/kiln bench $(DEMO)/vit.kiln

PYTEST = OMP_WAIT_POLICY=passive $(PYTHON) -m pytest --numprocesses 2 --dist loadfile
# These need PyTorch, Ray or another program to load the library, or run none of it.
UNSANITIZED = cuda_headers decoders examples install manual provider python ray serving structure
UNSANITIZED += pytorch pytorch_saved pytorch_scripts pytorch_weights
# These load the library into Python, so ASan must be loaded first. Python never frees all it has, so leaks are not sought.
PRELOADED = $(filter-out $(UNSANITIZED),$(patsubst tests/test_%.py,%,$(shell grep -lE "^(import|from) (kiln|test_weights)" tests/test_*.py)))
PRELOAD = ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) libstdc++.so.6"
# These take minutes under ASan, so only `make sanitize SLOW=` has them.
SLOW = attention choose diagnosis fusion mixes page record sampling shapes tune vit

test: lint
	@$(MAKE) --no-print-directory oldest-compiler
	@$(MAKE) --no-print-directory sanitize
	@# Each of these two spends most of its time compiling kernels on one core.
	ctest --test-dir build --output-on-failure --parallel 2 & $(PYTHON) -m pytest tests/test_cuda_headers.py && wait $$!
	$(PYTEST) --ignore tests/test_cuda_headers.py

# Ubuntu 22.04's. What it refuses does not depend on optimizing, which would take four times as long.
oldest-compiler:
	@tools/install-packages build gcc-11
	@cmake -S . -B build/gcc-11 -G Ninja -DCMAKE_C_COMPILER=gcc-11 -DCMAKE_BUILD_TYPE=None -DKILN_WERROR=ON >/dev/null
	@cmake --build build/gcc-11
	build/gcc-11/kiln build tests/fixtures/small.onnx --data tests/fixtures/small.npy --device cpu -o build/gcc-11/small.kiln

sanitize: development
	@cmake -S . -B build/sanitize -G Ninja -DKILN_SANITIZE=address,undefined -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O1 >/dev/null
	@cmake --build build/sanitize --target all unit_tests fuzzers
	ctest --test-dir build/sanitize --output-on-failure --exclude-regex compile & KILN=$(CURDIR)/build/sanitize/kiln \
	    $(PYTEST) $(patsubst %,--ignore tests/test_%.py,$(UNSANITIZED) $(PRELOADED) $(SLOW)) && wait $$!
	KILN=$(CURDIR)/build/sanitize/kiln $(PRELOAD) $(PYTEST) $(patsubst %,tests/test_%.py,$(PRELOADED))

# ThreadSanitizer cannot see libgomp's barriers, and would take each parallel loop for a race.
sanitize-threads:
	@tools/install-packages build test
	@cmake -S . -B build/threads -G Ninja -DKILN_SANITIZE=thread >/dev/null
	@cmake --build build/threads --target test_runtime test_streams
	OMP_NUM_THREADS=1 ctest --test-dir build/threads --output-on-failure --tests-regex 'runtime|streams'

test-slow: development
	$(PYTHON) -m pytest tests/slow

test-packages: wheel
	$(PYTHON) -m pytest tests/packages.py

# The C is built and linted while pip installs. Debian's packages come first, since apt cannot run twice at once.
lint:
	@tools/install-packages build python test
	@$(MAKE) --no-print-directory --jobs 2 lint-python lint-c

# Without its headers, the execution provider is not compiled.
UNBUILT = $(if $(wildcard build/onnxruntime/include),,src/servers/onnxruntime/%)

lint-c: programs
	clang-format --dry-run --Werror $(C_FILES)
	echo $(filter-out $(UNBUILT),$(filter %.c,$(C_FILES))) | xargs -n 8 -P $(shell nproc) clang-tidy -p build --quiet 2>&1 | \
	    awk '!/warnings? generated/ { print; failed = 1 } END { exit failed }'

lint-python: .venv/ready
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

format: development
	clang-format -i $(C_FILES)
	$(PYTHON) -m ruff format

bench: all .venv/ready
	$(PYTHON) -m benchmarks.speed --write docs/performance.md

docs: development
	build/operator_table > docs/operators.md
	$(PYTHON) tools/attribute_table.py > src/onnx/attribute_table.inc

clean:
	rm -rf build
