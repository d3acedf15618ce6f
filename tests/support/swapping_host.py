"""A stand-in for mmgp, Wan2GP's offloader. It has the attributes by which trtquant knows mmgp's wrappers.

It lists every tensor once, wraps every module's forward, and swaps new tensors in when a block is first
called. Between its turns a block holds noise, so that a weight which is read at the wrong time shows.
"""

import functools

import torch
from torch import nn


class Swapper:
    def __init__(self, model, blocks, device="cpu"):
        self.device, self.loaded, self.loads = device, None, []
        homes = {module: block for block in blocks for module in block.modules()}
        self.held = {home: [] for home in (None, *blocks)}
        for module in model.modules():
            tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
            self.held[homes.get(module)] += [(module, name, x) for name, x in tensors]
            module._mm_forward = module.forward
            wrapper = functools.partial(self._wrapper(homes.get(module), module.forward), module)
            module.forward = functools.update_wrapper(wrapper, module.forward)
        self._show(None, self._copy)
        for block in blocks:
            self._show(block, self._noise)

    def _wrapper(self, home, inner):
        def forward(module, *args, **kwargs):
            self._load(home)
            return inner(*args, **kwargs)

        return forward

    @torch.compiler.disable
    def _load(self, home):
        if home is not None and home is not self.loaded:
            if self.loaded is not None:
                self._show(self.loaded, self._noise)
            self._show(home, self._copy)
            self.loaded = home
            self.loads.append(home)

    def _copy(self, x):
        return x.to(self.device, copy=True)

    def _noise(self, x):
        return torch.randint(1, 100, x.shape, device="cpu").to(x.dtype)

    def _show(self, home, made):
        for module, name, x in self.held[home]:
            wrapped = nn.Parameter(made(x), False) if isinstance(x, nn.Parameter) else nn.Buffer(made(x))
            setattr(module, name, wrapped)
