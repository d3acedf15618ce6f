#!/usr/bin/env bash
# Builds the three images of docker/rtx.Dockerfile, uses each with no GPU, and prints their sizes.
# Usage: scripts/test_image.sh [BUILD_OPTION...]
# BUILDER is docker (the default) or buildah. RUN_OPTIONS holds more options for its `run`, split at spaces.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
builder=${BUILDER:-docker}
read -ra run_options <<< "${RUN_OPTIONS:-}"
stages=(serve run build)

# in_image STAGE ARGUMENT... runs the image's entry point as the image's user, unless `program` or `user` is set.
in_image() {
    local image=trtquant-test:$1 container entrypoint status=0
    local options=(--volume "$work:/work" ${user:+--user "$user"} "${run_options[@]}")
    shift
    echo "==> $image${user:+, as $user}: ${program:+$program }$*" >&2
    if [[ $builder != *buildah ]]; then
        "$builder" run --rm "${options[@]}" ${program:+--entrypoint "$program"} "$image" "$@"
        return
    fi
    # buildah's `run` takes the image's user, environment and folder, but not its entry point.
    entrypoint=${program:-$("$builder" inspect --format '{{index .OCIv1.Config.Entrypoint 0}}' "$image")}
    container=$("$builder" from --pull=never "$image")
    "$builder" run "${options[@]}" "$container" -- "$entrypoint" "$@" || status=$?
    "$builder" rm "$container" > /dev/null
    return $status
}

needs_a_gpu() {
    local output status=0
    output=$("$@" 2>&1) || status=$?
    echo "$output"
    [[ $status == 2 && $output =~ needs\ (a|its)\ GPU ]] && return
    echo "That should have exited with 2 and said that it needs a GPU. It exited with $status." >&2
    return 1
}

unset program user
for stage in "${stages[@]}"; do
    [[ $builder == *buildah ]] && layers=--layers || layers=
    "$builder" build $layers --file "$checkout/docker/rtx.Dockerfile" --target "$stage" \
        --tag "trtquant-test:$stage" "$@" "$checkout"
done
echo "==> Sizes, uncompressed. Each includes the one before."
for stage in "${stages[@]}"; do
    echo "$stage: $("$builder" images --format '{{.Size}}' "trtquant-test:$stage")"
done

work=$(mktemp -d -t trtquant-image-XXXXXX)
# The files there belong to the containers' users, so a container deletes them.
trap 'user=0 program=find in_image serve /work -mindepth 1 -delete; rmdir "$work"' EXIT
install --mode 644 "$checkout/scripts/mlp.py" "$checkout/scripts/lacks.py" "$work"
chmod 777 "$work"

in_image build build HuggingFaceTB/SmolLM2-135M-Instruct --quantize nvfp4 --target sm120 -o engine

# A uid with no account, as `docker run --user` may give.
user=4321:4321
in_image run generate distilbert/distilgpt2 --quantize int8-weights --target sm89 --simulate \
    --prompt Once --max-new-tokens 4
for recipe in nf4 quanto-int4 comfy-fp8 torchao-int8; do
    in_image build check mlp.py:model --quantize "$recipe" --target sm120
done
unset user

program=python in_image serve lacks.py torch_tensorrt modelopt onnx ml_dtypes transformers
in_image serve inspect engine
in_image serve doctor
needs_a_gpu in_image serve verify engine
needs_a_gpu in_image serve bench engine
echo "==> All three images work, as far as they can with no GPU."
