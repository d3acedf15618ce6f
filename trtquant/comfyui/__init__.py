"""Private. The logic of the ComfyUI node in ``examples/comfyui``. Start reading at ``patcher.py``.

ComfyUI keeps its model, and with it the weights, the LoRAs and the offload. For each call of a block,
``binding.py`` makes a traceable copy that holds the tensors which the block's layers would get just then, and
that copy runs as any block of ``compile_blocks`` does. Nothing here imports ComfyUI, which is running.
"""

from trtquant.comfyui.patcher import accelerate

__all__ = ["accelerate"]
