#!/usr/bin/env bash
# Builds an engine in a container with no GPU, into ./engine, and runs it in another if there is a GPU.
# Usage: examples/docker.sh [TARGET]
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
as_host_user=(--rm --user "$(id -u):$(id -g)" --volume "$PWD:/work" --volume trtquant-cache:/cache)

docker build --file "$checkout/docker/rtx.Dockerfile" --target build --tag trtquant-build "$checkout"
docker run "${as_host_user[@]}" trtquant-build \
    build HuggingFaceTB/SmolLM2-135M-Instruct --quantize nvfp4 --kv-cache --target "${1:-rtx5090}" -o engine

if command -v nvidia-smi > /dev/null; then
    docker build --file "$checkout/docker/rtx.Dockerfile" --target run --tag trtquant-run "$checkout"
    docker run "${as_host_user[@]}" --gpus all trtquant-run generate engine --prompt "Name three rivers."
fi
