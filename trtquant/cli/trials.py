"""The trials of ``trtquant doctor --gpu``, by name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Trial:
    recipe: str
    cuda_graphs: bool = False
    weight_streaming: bool = False
    kv_cache: bool = False
    blocks: bool = False
    """Whether it runs several blocks through ``compile_blocks``. Without FP8, a GPU gets INT8 for it."""


TRIALS = {
    **{recipe: Trial(recipe) for recipe in ("nvfp4", "fp8", "int8", "int4", "nf4")},
    "int8, CUDA graph": Trial("int8", cuda_graphs=True),
    "int8, streamed weights": Trial("int8", weight_streaming=True),
    "int8, KV cache": Trial("int8-weights", kv_cache=True),
    "blocks, resident": Trial("fp8", blocks=True),
    "blocks, streamed": Trial("fp8", blocks=True, weight_streaming=True),
    **{f"blocks, {recipe}": Trial(recipe, blocks=True) for recipe in ("nvfp4", "nf4")},
}
