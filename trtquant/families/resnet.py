"""ResNet, which takes images of any size."""

from typing import Any

from trtquant.core.sizes import SizeRange
from trtquant.families.family import Family, Input, SizeOptions, model_type
from trtquant.ops.modules import float_type

_SIDE = SizeRange(224, 224, 224)


class ResNet(Family):
    name = "ResNet"

    def matches(self, model: Any) -> bool:
        return model_type(model) == "resnet"

    def inputs(self, model: Any, asked: SizeOptions) -> dict[str, Input]:
        sides = (asked.axis(name, _SIDE) for name in ("height", "width"))
        return {"pixel_values": Input((asked.batch(8), model.config.num_channels, *sides), float_type(model))}
