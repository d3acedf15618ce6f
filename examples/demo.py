"""Builds SmolLM2 as NVFP4 for sm120 with no GPU, and continues a prompt on the simulated network."""

import argparse
import warnings

import modelopt.torch.quantization as mtq
import torch
from torch.export import Dim
from transformers import AutoModelForCausalLM, AutoTokenizer

import trtquant

# Private helpers: ModelOpt's NVFP4 forward needs CUDA, and calibration needs some text.
from trtquant.accuracy.modelopt_in_pytorch import QuantizersInPyTorch
from trtquant.recipes.calibration_text import read_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def continuation(forward, prompt, tokens):
    """Decodes greedily with no KV cache, so each step runs the whole text again."""
    ids = prompt
    for _ in range(tokens):
        ids = torch.cat([ids, forward(ids).logits[:, -1:].argmax(-1)], dim=1)
    return ids


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="The president of the United States of")
    parser.add_argument("--tokens", type=int, default=12)
    parser.add_argument("-o", "--output", default="build/smollm2-nvfp4")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch_tensorrt")

    print(f"Quantizing {MODEL} with ModelOpt...", flush=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float16).eval()
    text = tokenizer(read_text(None), return_tensors="pt").input_ids
    model = mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda m: [m(row) for row in text.split(512, dim=1)])

    print("Lowering and building...", flush=True)
    lengths = {1: Dim("length", min=1, max=512)}
    lowered = trtquant.lower(model, (text[:, :64],), dynamic_shapes=(lengths,), target="sm120")
    engine = lowered.build()
    engine.save(args.output)
    print(f"\n{engine.report}\n\nSaved to {args.output}. Generating on the CPU...\n", flush=True)

    prompt = tokenizer(args.prompt, return_tensors="pt").input_ids
    with QuantizersInPyTorch(is_frozen=True):
        eager = continuation(model, prompt, args.tokens)
    print(f"eager:     {tokenizer.decode(eager[0])!r}", flush=True)
    simulated = continuation(lowered.simulate, prompt, args.tokens)
    print(f"simulated: {tokenizer.decode(simulated[0])!r}")
    print("\nThe texts can differ, because 16-bit rounding moves some activations to the next 4-bit code.")


if __name__ == "__main__":
    main()
