"""Classifies scikit-image's photograph of a cat with an FP8 Vision Transformer."""

import modelopt.torch.quantization as mtq
import skimage.data
import torch
from transformers import AutoImageProcessor, AutoModelForImageClassification

import trtquant

MODEL = "google/vit-base-patch16-224"

processor = AutoImageProcessor.from_pretrained(MODEL)
model = AutoModelForImageClassification.from_pretrained(MODEL)
images = [skimage.data.chelsea(), skimage.data.coffee(), skimage.data.rocket(), skimage.data.astronaut()]
pixels = processor(images, return_tensors="pt").pixel_values
mtq.quantize(model.eval(), mtq.FP8_DEFAULT_CFG, lambda model: model(pixels[1:]))

lowered = trtquant.lower(model, target="sm120")
engine = lowered.build()

ours = lowered.simulate(pixels[:1]).logits  # On a GPU: engine(pixels[:1])
with torch.no_grad():
    eager = model(pixels[:1]).logits
labels = [model.config.id2label[int(logits.argmax())] for logits in (ours, eager)]
print(engine.report, f"\n\nSimulated: {labels[0]}. Eager: {labels[1]}.")
