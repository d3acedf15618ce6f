"""The host's work for one call of a FLUX block, with the engine's own run left out.

A context that only records addresses stands where TensorRT's would. So the figure holds PyTorch's call of the
module, offload's bookkeeping, Dynamo's guards, the allocations and the binding of every tensor, but none of
the time inside TensorRT's and CUDA's own functions. The blocks are narrow, which changes none of that work.
"""

import copy
import statistics
import tempfile
import time

import diffusers
import torch

import trtquant
from trtquant.blocks.model import BlockModel
from trtquant.recipes.calibration_data import Data
from trtquant.recipes.quantize import Quantization
from trtquant.runtime import buffers
from trtquant.runtime.executor import Executor

DEPTH, TOKENS, PATCHES, ROUNDS = 8, 8, 16, 200


class IdleContext:
    """It has the shapes and dtypes of a plan's results, and computes nothing."""

    def __init__(self, signature):
        self._signature, self._addresses = signature, {}

    def tensors(self):
        return {b.name: b.dtype for b in (*self._signature.inputs, *self._signature.outputs)}

    def set_shapes(self, shapes):
        pass

    def output_shape(self, name):
        return tuple(next(b.opt_shape for b in self._signature.outputs if b.name == name))

    def scratch_bytes(self):
        return 0

    def bind(self, name, memory):
        self._addresses[name] = memory.data_ptr()

    def bind_all(self, tensors, addresses):
        self._addresses.update(zip(tensors, addresses, strict=True))

    def set_scratch(self, memory):
        memory.data_ptr()

    def enqueue(self, stream, allocate):
        return {}


def microseconds(recipe, cache):
    config = {"num_attention_heads": 1, "in_channels": 64, "joint_attention_dim": 64}
    model = diffusers.FluxTransformer2DModel(
        num_layers=DEPTH, num_single_layers=DEPTH, pooled_projection_dim=64, **config
    ).eval()
    call = {
        "hidden_states": torch.randn(1, PATCHES, 64),
        "encoder_hidden_states": torch.randn(1, TOKENS, 64),
        "pooled_projections": torch.randn(1, 64),
        "timestep": torch.ones(1),
        "img_ids": torch.zeros(PATCHES, 3),
        "txt_ids": torch.zeros(TOKENS, 3),
    }
    model = Quantization(recipe).apply(model, Data.of_call(**call)) if recipe else model
    fast = trtquant.compile_blocks(model, kwargs=call, target="sm120", simulate=True, cache=cache)
    state, seen = BlockModel.of(fast), {}
    for plans in state.router.backend.used.values():
        for plan in plans:
            context = IdleContext(plan.signature)
            plan.lowered._executor = Executor(context, plan.signature, torch.device("cpu"))
    for block in state.blocks.values():
        block.register_forward_pre_hook(
            lambda block, args, kwargs: seen.update({block: copy.copy(kwargs)}), with_kwargs=True
        )
    with torch.inference_mode():
        fast(**call)
        times = {type(block).__name__: [] for block in seen}
        for block in seen:
            block._forward_pre_hooks.clear()
        for _ in range(ROUNDS):
            for block, kwargs in seen.items():
                start = time.perf_counter()
                block(**kwargs)
                times[type(block).__name__].append(time.perf_counter() - start)
    return [1e6 * statistics.median(found) for found in times.values()]


def main():
    buffers.ALIGNMENT = 16  # PyTorch aligns tensors as TensorRT needs on a GPU, but not on the CPU.
    print("| Format | Double block | Single block |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as cache:
        for recipe in ("fp8", "nvfp4", "nf4", None):
            cells = " | ".join(f"{value:.0f} µs" for value in microseconds(recipe, cache))
            print(f"| {recipe or 'float'} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
