#!/usr/bin/env bash
# Installs the last commit as a user would, from a wheel and from git, and builds an engine with each.
# Another installation, with only what serving takes, opens the first one's engine.
# Each gets a new environment under TMPDIR (about 7 GB, deleted afterwards), and no constraints file.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d -t trtquant-install-XXXXXX)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

new_environment() {
    rm -rf venv
    "${PYTHON:-python3}" -m venv venv
}

lacks() {
    venv/bin/python "$checkout/scripts/lacks.py" "$@"
}

builds() {
    rm -rf engine
    venv/bin/pip check
    venv/bin/trtquant --version
    venv/bin/trtquant build "$@" --target rtx5090 -o engine
    venv/bin/trtquant inspect engine
    test -s engine/model.plan
}

echo "==> From a wheel, with no extra but rtx"
new_environment
git clone --quiet "$checkout" clone
venv/bin/pip wheel --quiet --no-deps --wheel-dir dist ./clone
rm -rf clone
venv/bin/pip install --quiet "$(echo dist/*.whl)[rtx]"
lacks converters transformers accelerate diffusers bitsandbytes optimum comfy_kitchen torchao
cp "$checkout/scripts/mlp.py" .
builds mlp.py:model --quantize nvfp4
venv/bin/trtquant check mlp.py:model --quantize nvfp4 --target rtx5090

echo "==> From that wheel, with no extra but rtx-runtime"
new_environment
venv/bin/pip install --quiet "$(echo dist/*.whl)[rtx-runtime]"
venv/bin/pip check
lacks torch_tensorrt modelopt onnx ml_dtypes
venv/bin/trtquant inspect engine
status=0
CUDA_VISIBLE_DEVICES='' venv/bin/trtquant verify engine > verify.log 2>&1 || status=$?
cat verify.log
test $status = 2
grep --quiet "needs a GPU" verify.log

echo "==> From git, with transformers and bitsandbytes"
new_environment
# The pip that comes with Python 3.11 refuses a file URL with no host here.
venv/bin/pip install --quiet "trtquant[rtx,huggingface,bitsandbytes] @ git+file://localhost${checkout// /%20}"
lacks converters diffusers optimum comfy_kitchen torchao
builds HuggingFaceTB/SmolLM2-135M-Instruct --quantize nf4

echo "==> Two installations built an engine, and the one for serving opened it."
