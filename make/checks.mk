.PHONY: check-pages check-install check-tensorflow check-xla check-cluster check-kubernetes check-s3 check-package check-images

# The demo and the Python API from the built wheel, then from a git URL, in a new environment outside the checkout.
check-install: install
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; \
	$(BIN)/python -m build --outdir "$$folder" . >/dev/null; cd "$$folder"; $(PYTHON) -m venv env; \
	env/bin/pip install --quiet shardline-*.whl; env/bin/shardline demo --out wheel; \
	cp "$(CURDIR)/tests/slow/installed_api.py" .; env/bin/python installed_api.py wheel; \
	env/bin/python "$(CURDIR)/tests/slow/installed_name_clashes.py"; \
	env/bin/pip uninstall --quiet --yes shardline; \
	env/bin/pip install --quiet "git+file://$(CURDIR)"; env/bin/shardline demo --out git; \
	env/bin/python installed_api.py git

# Needs Chromium or Chrome with chromedriver, and Firefox with geckodriver or micromamba.
# `make test` runs a quick part, and skips a browser that is missing.
SESSIONS ?= 3

check-pages: install $(if $(shell command -v geckodriver),,.envs/geckodriver/bin/geckodriver)
	SHARDLINE_NEEDS_BROWSERS="chromium firefox" SHARDLINE_SESSIONS=$(SESSIONS) $(BIN)/pytest -q tests/browser

check-tensorflow: install .envs/tensorflow/installed
	$(BIN)/python -m tests.slow.tensorflow_reads .envs/tensorflow/bin/python

check-xla: install .envs/xla/installed
	$(BIN)/python -m tests.slow.xla .envs/xla/bin/python

# Needs root, iproute2 and socat.
check-cluster: install
	$(BIN)/python -m tests.slow.cluster

# Needs micromamba, or WEED=SeaweedFS's program.
WEED ?= .envs/seaweedfs/bin/weed

check-s3: install $(WEED)
	$(BIN)/pytest -q tests/trainer/test_storage.py tests/trainer/test_s3.py -k s3 --weed=$(WEED)
	$(BIN)/python -m tests.slow.s3 $(WEED)

# Needs Linux, iproute2, openssl and micromamba, or KUBERNETES=a folder of the programs. PHOTOS may name class folders.
# ONLY=s3 runs only the scenario on S3.
KUBERNETES ?= .envs/kubernetes/bin

check-kubernetes: install $(KUBERNETES)/kube-apiserver $(WEED)
	ONLY=$(ONLY) $(BIN)/python -m tests.slow.kubernetes $(KUBERNETES) $(WEED) $(if $(PHOTOS),"$(PHOTOS)")

# The trainer's package in an environment like Google's last pre-built PyTorch container.
check-package: install .envs/prebuilt/installed
	$(BIN)/python -m tests.slow.prebuilt_package .envs/prebuilt/bin/python

# Builds the images with buildah, as root, and runs the template's steps in them.
# BUILD_FLAGS go to `buildah bud`, such as --build-arg BASE=... where the default cannot be pulled.
TARGETS ?= cpu serve gpu tpu

check-images: install
	$(BIN)/python -m tests.slow.images $(TARGETS) -- $(BUILD_FLAGS)
