"""The trials of ``trtquant doctor --gpu``, by name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Trial:
    recipe: str
    cuda_graphs: bool = False
    weight_streaming: bool = False
    kv_cache: bool = False


TRIALS = {
    **{recipe: Trial(recipe) for recipe in ("nvfp4", "fp8", "int8", "int4", "nf4")},
    "int8, CUDA graph": Trial("int8", cuda_graphs=True),
    "int8, streamed weights": Trial("int8", weight_streaming=True),
    "int8, KV cache": Trial("int8-weights", kv_cache=True),
}
