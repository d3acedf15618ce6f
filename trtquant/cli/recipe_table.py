"""The values of ``--quantize``. Apart from the code that applies them, which imports the libraries."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    library: str
    setting: str
    """The library's own name for it."""
    calibrates: bool = False


RECIPES = {
    "nvfp4": Recipe("modelopt", "NVFP4_DEFAULT_CFG", calibrates=True),
    "nvfp4-weights": Recipe("modelopt", "W4A16_NVFP4_CFG"),
    "fp8": Recipe("modelopt", "FP8_DEFAULT_CFG", calibrates=True),
    "fp8-per-token": Recipe("modelopt", "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "fp8-block": Recipe("modelopt", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "int8": Recipe("modelopt", "INT8_DEFAULT_CFG", calibrates=True),
    "int8-weights": Recipe("modelopt", "INT8_WEIGHT_ONLY_CFG"),
    "int8-smoothquant": Recipe("modelopt", "INT8_SMOOTHQUANT_CFG", calibrates=True),
    "int4": Recipe("modelopt", "INT4_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "int4-awq": Recipe("modelopt", "INT4_AWQ_CFG", calibrates=True),
    "w4a8-awq": Recipe("modelopt", "W4A8_AWQ_BETA_CFG", calibrates=True),
    "mxfp8": Recipe("modelopt", "MXFP8_DEFAULT_CFG"),
    "mxfp4": Recipe("modelopt", "MXFP4_DEFAULT_CFG"),
    "nf4": Recipe("bitsandbytes", "nf4"),
    "bnb-fp4": Recipe("bitsandbytes", "fp4"),
    "llm-int8": Recipe("bitsandbytes", "int8"),
    "quanto-int2": Recipe("optimum.quanto", "qint2"),
    "quanto-int4": Recipe("optimum.quanto", "qint4"),
    "quanto-int8": Recipe("optimum.quanto", "qint8"),
    "quanto-fp8": Recipe("optimum.quanto", "qfloat8"),
    "comfy-fp8": Recipe("comfy_kitchen.tensor", "TensorCoreFP8Layout"),
    "comfy-nvfp4": Recipe("comfy_kitchen.tensor", "TensorCoreNVFP4Layout"),
    "comfy-mxfp8": Recipe("comfy_kitchen.tensor", "TensorCoreMXFP8Layout"),
    "comfy-int8": Recipe("comfy_kitchen.tensor", "TensorWiseINT8Layout"),
    "torchao-int8": Recipe("torchao.quantization", "Int8WeightOnlyConfig"),
    "torchao-int8-dynamic": Recipe("torchao.quantization", "Int8DynamicActivationInt8WeightConfig"),
    "torchao-fp8": Recipe("torchao.quantization", "Float8WeightOnlyConfig"),
}
CALIBRATING = [name for name, recipe in RECIPES.items() if recipe.calibrates]
