"""One row of ``trtquant doctor --gpu``: builds, runs, checks and times a small transformer in one format."""

import copy
import functools
import importlib.util
import time
import traceback
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trtquant import api
from trtquant.accuracy.check import check
from trtquant.cli.trials import TRIALS, Trial
from trtquant.core import shell_commands
from trtquant.core.errors import RunError, TrtQuantError, summary
from trtquant.core.libraries import LIBRARIES, key_of
from trtquant.core.logs import progress
from trtquant.recipes.calibration_data import Data
from trtquant.recipes.quantize import Quantization
from trtquant.runtime import timing

WIDTH, TOKENS = 1024, 1024
_HEAD, _CHECKED_TOKENS, _WARMUP, _RUNS = 64, 32, 50, 100


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        heads = (part.unflatten(-1, (-1, _HEAD)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        x = x + self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        y: Tensor = self.down(functional.gelu(self.up(self.norm(x))))
        return y


def run(name: str) -> dict[str, Any]:
    """The row as JSON data. A failure keeps the figures that were found before it."""
    trial, figures = TRIALS[name], dict[str, Any]()
    library = LIBRARIES[key_of(trial.recipe)]
    if library.extra and not importlib.util.find_spec(str(library.package)):
        return {"result": "skipped", "reason": f"it needs {shell_commands.install([library.extra])}"}
    try:
        _try(trial, figures)
    except Exception as error:  # A broken driver or library can raise anything.
        traceback.print_exc()
        reason = str(error) if isinstance(error, TrtQuantError) else summary(error)
        return figures | {"result": "FAILED", "reason": reason}
    return figures | {"result": "passed"}


@torch.no_grad()
def _try(trial: Trial, figures: dict[str, Any]) -> None:
    torch.manual_seed(0)
    dense, x = _Block(WIDTH).half().eval(), torch.randn(1, TOKENS, WIDTH).half()
    few = x[:, :_CHECKED_TOKENS]
    # On the CPU, ModelOpt compiles no extension, and the model has no other inputs than such random ones.
    model = Quantization(trial.recipe).apply(copy.deepcopy(dense), Data.of_call(few))
    tokens = ({1: torch.export.Dim("tokens", min=_CHECKED_TOKENS // 2, max=TOKENS)},)
    engine = api.build(model, (x,), dynamic_shapes=tokens, weight_streaming=trial.weight_streaming)
    fused = [row.fused for row in engine.report.layers]
    figures["fused"] = None if None in fused else f"{fused.count(True)}/{len(fused)}"
    budget = 0 if trial.weight_streaming else None
    engine.configure(cuda_graphs=trial.cuda_graphs, runtime_cache=False, weight_budget=budget)

    start, verified = time.perf_counter(), engine.verify()
    figures |= {"first_call_seconds": time.perf_counter() - start, "verify_error": verified.worst[0].error}
    if not verified.passed:
        worst = verified.worst[0]
        raise RunError(
            f"its result differs from the simulator's ({worst.problem or f'the limit is {worst.limit:.2g}'})."
        )
    # The second sample has the same shape and other values, so that a CUDA graph is replayed.
    samples = [{"x": few}, {"x": x[:, -_CHECKED_TOKENS:]}]
    checked = check(model, (few,), samples=samples, engine=engine)
    figures["check_error"] = max((row.relative_l2 or 0.0 for row in checked.outputs), default=None)
    if not checked.passed:
        raise RunError(checked.failures[0])

    progress.info("Timing")
    x = x.to(device := engine._executor.device)
    for key, subject in (("engine_ms", engine), ("pytorch_ms", dense.to(device))):
        figures[key] = timing.measure(functools.partial(subject, x), _WARMUP, _RUNS, 0).p50_ms
    engine.unload()
