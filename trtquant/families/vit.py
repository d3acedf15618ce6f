"""The Vision Transformer (ViT and DeiT), whose position embeddings fix the image size."""

from typing import Any

from trtquant.families.family import Family, Input, SizeOptions, model_type
from trtquant.ops.modules import float_type


class ViT(Family):
    name = "ViT"

    def matches(self, model: Any) -> bool:
        return model_type(model) in ("vit", "deit")

    def inputs(self, model: Any, asked: SizeOptions) -> dict[str, Input]:
        size = model.config.image_size
        sides = (size, size) if isinstance(size, int) else size
        return {"pixel_values": Input((asked.batch(8), model.config.num_channels, *sides), float_type(model))}
