"""Predicts the masked word with an INT8 BERT, on a padded batch."""

import torch
from optimum import quanto
from transformers import AutoModelForMaskedLM, AutoTokenizer

import trtquant

MODEL = "google-bert/bert-base-uncased"

tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForMaskedLM.from_pretrained(MODEL).eval()
quanto.quantize(model.bert, weights="qint8")
quanto.freeze(model)

lowered = trtquant.lower(model, target="sm120")
engine = lowered.build()

sentences = ["The capital of France is [MASK].", "She poured a cup of hot [MASK] and sat down to read."]
inputs = tokenizer(sentences, padding=True, return_tensors="pt")
gaps = inputs.input_ids == tokenizer.mask_token_id
ours = lowered.simulate(**inputs).logits[gaps]  # On a GPU: engine(**inputs)
with torch.no_grad():
    eager = model(**inputs).logits[gaps]
print(engine.report)
print(f"\nSimulated: {tokenizer.decode(ours.argmax(1))}. Eager: {tokenizer.decode(eager.argmax(1))}.")
