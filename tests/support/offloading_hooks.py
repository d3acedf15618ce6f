"""Each library's ways to move a model's weights, and a model for them whose blocks share one small plan."""

import accelerate
import torch
from diffusers.hooks import apply_group_offloading
from small_blocks import WIDTH, Block
from swapping_host import Swapper
from torch import nn
from zoo import ZOO


class Gained(Block):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(WIDTH))
        self.register_buffer("shift", torch.rand(WIDTH))

    def branch(self, x):
        return super().branch(x + self.shift) * self.gain


class Hosted(nn.Module):
    """Its convolution reads a packed weight as a tensor, outside the blocks."""

    def __init__(self):
        super().__init__()
        self.first, self.gain = nn.Conv2d(1, 1, 3, padding=1), nn.Parameter(torch.rand(WIDTH))
        self.layers, self.head = nn.ModuleList(Gained() for _ in range(3)), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = self.first(x[None])[0] * self.gain
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def hosted(format="quanto int8"):
    model = Hosted().eval()
    return ZOO[format].quantize(model, None) if format else model


def dispatched(model, device, folder):
    places = dict.fromkeys(("first", "gain", "layers.0", "layers.2.up"), device)
    places |= dict.fromkeys(("layers.1", "head", "layers.2.down"), "disk")
    places |= {"layers.2.gain": device, "layers.2.shift": device}
    accelerate.dispatch_model(model, places, offload_dir=folder, offload_buffers=True)


def in_groups(kind, *, on_disk=False):
    def apply(model, device, folder):
        options = {"num_blocks_per_group": 2, "offload_to_disk_path": str(folder) if on_disk else None}
        apply_group_offloading(model, device, offload_type=kind, **options)

    return apply


HOOKS = {
    "cpu_offload": lambda model, device, _: accelerate.cpu_offload(model, device, offload_buffers=True),
    "cpu_offload_with_hook": lambda model, device, _: accelerate.cpu_offload_with_hook(model, device),
    "dispatch_model": dispatched,
    "groups of blocks": in_groups("block_level"),
    "groups of layers": in_groups("leaf_level"),
    "groups of blocks, on disk": in_groups("block_level", on_disk=True),
    "groups of layers, on disk": in_groups("leaf_level", on_disk=True),
    "mmgp": lambda model, device, _: Swapper(model, list(model.layers), device),
}
