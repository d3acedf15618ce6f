"""A ComfyUI node pack. Copy this folder to ComfyUI/custom_nodes/trtquant-nodes, as docs/comfyui.md says."""


class TensorRTBlocks:
    CATEGORY = "advanced/model"
    DESCRIPTION = (
        "Runs the model's blocks on TensorRT. The first run builds the engines, which are then cached."
    )
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        tooltip = (
            "For weights in this format whose inputs ComfyUI leaves as floats: rounds the inputs too, to "
            "reach the low-precision matmul. It changes the result a little."
        )
        formats = ["none", "fp8", "int8", "nvfp4"]
        return {"required": {"model": ("MODEL",), "quantize_inputs": (formats, {"tooltip": tooltip})}}

    def patch(self, model, quantize_inputs="none"):
        from trtquant import comfyui  # It takes seconds, which ComfyUI's start should not.

        return (comfyui.accelerate(model, None if quantize_inputs == "none" else quantize_inputs),)


NODE_CLASS_MAPPINGS = {"TrtquantBlocks": TensorRTBlocks}
NODE_DISPLAY_NAME_MAPPINGS = {"TrtquantBlocks": "TensorRT Blocks (trtquant)"}
