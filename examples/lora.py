"""Swaps a PEFT adapter into an INT4 model's engine, with no rebuild. The weights are small and random."""

import tempfile

import modelopt.torch.quantization as mtq
import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import trtquant

torch.manual_seed(0)
sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
model, ids = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=100)).eval(), torch.randint(100, (1, 8))
mtq.quantize(model, mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG)

lowered = trtquant.lower(model, lora_rank=16, target="sm120")
engine = lowered.build()
base = lowered.simulate(ids).logits

config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
tuned = peft.get_peft_model(model, config).eval()
with tempfile.TemporaryDirectory() as adapter:
    tuned.save_pretrained(adapter)
    lowered.set_lora(adapter)  # On a GPU: engine.set_lora(adapter)

# The adapter's effect is the change that it makes to the logits. It is compared with the effect in PEFT.
ours = lowered.simulate(ids).logits - base
with torch.no_grad():
    adapted = tuned(ids).logits
    with tuned.disable_adapter():
        eager = adapted - tuned(ids).logits
print(engine.report, f"\n\nRelative error of the effect: {(ours - eager).norm() / eager.norm():.1e}")
