# docs/performance.md says what each one measures. Most need PHOTOS=a/folder/of/jpegs.
BENCHMARKS := loaders prepare bucket steps checkpoint incremental packed serve accuracy full-size many-entries gate \
	quality small-batches fixed-cost labels copies audit-scale production many-labels error-rates augmentation \
	scale scale-entries scale-workers scale-streaming scale-accuracy heatmaps grades costs judging-rates \
	sharding sharding-memory sharding-kills two-tower selection selection-speed pages
.PHONY: bench faults gpu check-gpu-tests $(BENCHMARKS:%=benchmark-%)

NEED_PHOTOS = "$(or $(PHOTOS),$(error Set PHOTOS to a folder of JPEGs))"
NEED_DATA = $(or $(DATA),$(error Set DATA to labelled images))

bench: benchmark-loaders benchmark-prepare benchmark-bucket benchmark-steps benchmark-checkpoint

benchmark-loaders: install .envs/tensorflow/installed .envs/dali/installed .envs/webdataset/installed
	$(BIN)/python -m benchmarks.loaders $(NEED_PHOTOS)

benchmark-prepare: install .envs/tensorflow/installed
	$(BIN)/python -m benchmarks.prepare_speed $(NEED_PHOTOS) --tensorflow-python .envs/tensorflow/bin/python

benchmark-bucket: install
	$(BIN)/python -m benchmarks.bucket_epoch $(NEED_PHOTOS)

benchmark-steps: install
	$(BIN)/python -m benchmarks.step_rate $(if $(PHOTOS),"$(PHOTOS)")

benchmark-pages: install
	$(BIN)/python -m benchmarks.pages $(NEED_PHOTOS)

benchmark-checkpoint: install
	$(BIN)/python -m benchmarks.checkpoint_stall

benchmark-scale: benchmark-scale-workers benchmark-scale-entries benchmark-scale-streaming benchmark-scale-accuracy

benchmark-scale-entries: install
	$(BIN)/python -m benchmarks.scale.entries $(if $(ENTRIES),--entries $(ENTRIES))

benchmark-scale-workers: install
	$(BIN)/python -m benchmarks.scale.workers $(if $(PHOTOS),"$(PHOTOS)") $(OPTIONS)

benchmark-incremental: install
	$(BIN)/python -m benchmarks.incremental_prepare $(NEED_PHOTOS)

benchmark-packed: install
	$(BIN)/python -m benchmarks.packed_prepare $(NEED_PHOTOS) $(OPTIONS)

benchmark-serve: install
	$(BIN)/python -m benchmarks.serve_load $(NEED_PHOTOS)

# Here PHOTOS must be class folders.
benchmark-accuracy: install
	$(BIN)/python -m benchmarks.accuracy $(NEED_PHOTOS) $(OPTIONS)

benchmark-quality: install .envs/autogluon/installed
	$(BIN)/python -m benchmarks.quality "$(or $(SETS),$(error Set SETS to the folder that holds the sets))" $(OPTIONS)

# DATA is class folders or a table of file names and classes, or several of these.
benchmark-augmentation: install
	$(BIN)/python -m benchmarks.augmentation $(NEED_DATA) $(OPTIONS)

benchmark-selection: install
	$(BIN)/python -m benchmarks.selection.labels $(NEED_DATA) $(OPTIONS)

benchmark-selection-speed: install
	$(BIN)/python -m benchmarks.selection.speed $(NEED_PHOTOS) $(OPTIONS)

benchmark-small-batches: install
	$(BIN)/python -m benchmarks.small_batches $(NEED_PHOTOS) $(OPTIONS)

benchmark-fixed-cost: install
	$(BIN)/python -m benchmarks.fixed_cost $(OPTIONS)

benchmark-labels: install .envs/cleanlab/installed
	$(BIN)/python -m benchmarks.audit.labels $(NEED_DATA) --cleanlab-python .envs/cleanlab/bin/python $(OPTIONS)

benchmark-copies: install
	$(BIN)/python -m benchmarks.audit.copies $(NEED_PHOTOS) $(OPTIONS)
	$(BIN)/python -m benchmarks.audit.hash_cost $(NEED_PHOTOS)

benchmark-audit-scale: install
	$(BIN)/python -m benchmarks.audit.scale

# FOREIGN is a folder of JPEGs of something else.
benchmark-production: install .envs/onnx/installed
	$(BIN)/python -m benchmarks.production $(NEED_DATA) "$(FOREIGN)" --onnx-python .envs/onnx/bin/python $(OPTIONS)

benchmark-heatmaps: install
	$(BIN)/python -m benchmarks.heatmaps "$(or $(SETS),$(error Set SETS to the folder that holds the sets))" $(OPTIONS)

# Here DATA is a CSV of files and whole grades.
benchmark-grades: install
	$(BIN)/python -m benchmarks.grades $(NEED_DATA) $(OPTIONS)

benchmark-costs: install
	$(BIN)/python -m benchmarks.costs $(NEED_DATA) $(OPTIONS)

benchmark-judging-rates: install
	$(BIN)/python -m benchmarks.judging_rates $(OPTIONS)

benchmark-many-labels: install
	$(BIN)/python -m benchmarks.many_labels

benchmark-full-size: install
	$(BIN)/python -m benchmarks.full_size $(NEED_PHOTOS)

benchmark-many-entries: install
	$(BIN)/python -m benchmarks.many_entries

benchmark-gate: install
	$(BIN)/python -m benchmarks.gate_weeks $(OPTIONS)

benchmark-error-rates: install
	$(BIN)/python -m benchmarks.error_rates $(OPTIONS)

benchmark-scale-streaming: install .envs/mosaic/installed .envs/litdata/installed
	$(BIN)/python -m benchmarks.scale.streaming $(NEED_PHOTOS) $(OPTIONS)

# Debian's package dataset-fashion-mnist puts the images in this folder.
FASHION_MNIST ?= /usr/share/datasets/fashion-mnist
benchmark-scale-accuracy: install
	$(BIN)/python -m benchmarks.scale.window_accuracy "$(FASHION_MNIST)" $(OPTIONS)

benchmark-two-tower: install
	$(BIN)/python -m benchmarks.two_tower "$(or $(RATINGS),$(error Set RATINGS to MovieLens's ratings.csv))" $(OPTIONS)

benchmark-sharding: benchmark-sharding-memory benchmark-sharding-kills

# Needs Linux, 16 GB of memory and 40 GB of disk.
benchmark-sharding-memory: install
	$(BIN)/python -m benchmarks.sharding.memory $(OPTIONS)

benchmark-sharding-kills: install
	$(BIN)/python -m benchmarks.sharding.kills $(OPTIONS)

faults: install
	$(BIN)/python -m benchmarks.faults
	$(BIN)/python -m benchmarks.faults_auto

# Installs nothing, so that it runs with no network. BIN may name another environment's folder of programs.
GPU_TESTS = PYTHONPATH="$(CURDIR)" $(BIN)/python -m pytest -q --confcutdir tests/gpu --durations 3 tests/gpu

gpu:
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch sees no GPU.')"
	SHARDLINE_REHEARSE_GPU= $(GPU_TESTS); status=$$?; \
	$(BIN)/python -m benchmarks.step_rate $(if $(PHOTOS),"$(PHOTOS)") && exit $$status

check-gpu-tests: install
	SHARDLINE_REHEARSE_GPU=1 $(GPU_TESTS)
