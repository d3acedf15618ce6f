"""Runs Whisper's INT8 encoder in TensorRT. Pass its result to the decoder as ``encoder_outputs``."""

import torch
from optimum import quanto
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

import trtquant

MODEL = "openai/whisper-tiny"

model = WhisperForConditionalGeneration.from_pretrained(MODEL).eval()
quanto.quantize(model.get_encoder(), weights="qint8")
quanto.freeze(model)

lowered = trtquant.lower(model, target="sm120")
engine = lowered.build()

seconds = torch.arange(3 * 16000) / 16000
sweep = torch.sin(2 * torch.pi * 200 * seconds**2).numpy()
features = WhisperFeatureExtractor.from_pretrained(MODEL)(sweep, sampling_rate=16000, return_tensors="pt")
ours = lowered.simulate(features.input_features).last_hidden_state  # On a GPU: engine(...)
with torch.no_grad():
    eager = model.get_encoder()(features.input_features).last_hidden_state
print(engine.report, f"\n\nThe relative error against eager is {(ours - eager).norm() / eager.norm():.1e}.")
