# Peers and other runtimes, each kept apart from .venv.
PYTHON310 ?= python3.10

PACKAGES_tensorflow := tensorflow
PACKAGES_dali := nvidia-dali-cuda130 numpy
PACKAGES_xla := torch==2.9.0 torchvision==0.24.0 torch-xla==2.9.0 -r pipelines/docker/requirements/trainer.txt
PACKAGES_prebuilt := torch==2.4.0 torchvision==0.19.0 "numpy<2" protobuf==3.20.3 google-cloud-storage==2.19.0
PACKAGES_cleanlab := "cleanlab[datalab]>=2.8"
PACKAGES_onnx := onnxruntime pillow numpy
PACKAGES_autogluon := autogluon.multimodal==1.6.3 "torch==2.12.*" "torchvision==0.27.*"
PACKAGES_uv := uv
PACKAGES_mosaic := mosaicml-streaming
PACKAGES_litdata := litdata

.envs/%/installed:
	$(if $(filter prebuilt,$*),$(PYTHON310),$(PYTHON)) -m venv .envs/$*
	.envs/$*/bin/pip install --quiet $(PACKAGES_$*)
	touch $@

# WebDataset is timed with the same torch as Shardline.
.envs/webdataset/installed: | install
	$(BIN)/pip install --quiet --upgrade --no-deps --target .envs/webdataset webdataset braceexpand
	touch $@

# These two get their own versions of whatever they pin, and find the rest in .venv, so they use Shardline's torch.
SITE_PACKAGES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
.envs/mosaic/installed .envs/litdata/installed: .envs/%/installed: | install
	$(BIN)/python -m venv --clear .envs/$*
	$(BIN)/python $(SITE_PACKAGES) > "$$(.envs/$*/bin/python $(SITE_PACKAGES))/shardline.pth"
	.envs/$*/bin/pip install --quiet $(PACKAGES_$*)
	touch $@

.envs/kubernetes/bin/kube-apiserver:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.envs/kubernetes" --channel conda-forge kubernetes-server etcd bubblewrap

.envs/seaweedfs/bin/weed:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.envs/seaweedfs" --channel conda-forge seaweedfs

.envs/geckodriver/bin/geckodriver:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.envs/geckodriver" --channel conda-forge geckodriver
