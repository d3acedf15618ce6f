"""Streams text from an INT8 GPT-2 with a KV cache. Llama and Qwen take the same calls."""

import modelopt.torch.quantization as mtq
from transformers import AutoModelForCausalLM, AutoTokenizer

import trtquant

MODEL, PROMPT = "distilbert/distilgpt2", "The best way to learn a language is"

model = mtq.quantize(AutoModelForCausalLM.from_pretrained(MODEL).eval(), mtq.INT8_WEIGHT_ONLY_CFG)
lowered = trtquant.lower(model, kv_cache=True, tokens=256, target="sm120")
engine = lowered.build()
print(engine.report, f"\n\n{PROMPT}", end="")

# On a GPU: engine.generate
ours = lowered.generate(PROMPT, max_new_tokens=16, on_text=lambda text: print(text, end="", flush=True))

tokenizer = AutoTokenizer.from_pretrained(MODEL)
inputs = tokenizer(PROMPT, return_tensors="pt")
eager = tokenizer.decode(model.generate(**inputs, max_new_tokens=16)[0, inputs.input_ids.shape[1] :])
print(f"\n\nThe eager model continues with {eager!r}.")
