"""Saves the prepared programs that every later release must open. Run it once, with the release's own code:

PYTHONPATH=tests/support python tests/samples/save_programs.py tests/samples/release-VERSION
"""

import sys
from pathlib import Path

import torch
from models import eager, exported, mlp
from safetensors.torch import save_file
from zoo import ZOO

import trtquant

FORMATS = {"nf4": "bitsandbytes NF4, nested", "nvfp4": "ModelOpt NVFP4", "int8": "ModelOpt INT8"}


def main(directory):
    torch.manual_seed(0)
    x, rows = torch.randn(5, 64).half(), {0: torch.export.Dim("rows", min=2, max=8)}
    expected = {"input": x}
    for name, format in FORMATS.items():
        model = ZOO[format].quantize(mlp(), x)
        expected[name] = eager(model, x)
        program = exported(trtquant.prepare(model, target="sm120"), x[:3].clone(), dynamic_shapes=(rows,))
        for node in program.graph.nodes:  # A stack trace has the paths of this machine's files.
            node.meta.pop("stack_trace", None)
        torch.export.save(program, directory / f"{name}.pt2")
    save_file(expected, directory / "expected.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
