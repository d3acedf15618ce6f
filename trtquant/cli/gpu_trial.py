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
from trtquant.core.errors import RunError, TrtQuantError, require, summary
from trtquant.core.libraries import EXTRAS, LIBRARIES, key_of
from trtquant.core.logs import progress
from trtquant.recipes.calibration_data import Data
from trtquant.recipes.quantize import Quantization
from trtquant.runtime import timing
from trtquant.runtime.engine import Engine

WIDTH, TOKENS = 1024, 1024
_HEAD, _CHECKED_TOKENS, _WARMUP, _RUNS = 64, 32, 50, 100
_RUINED = 0.5
"""A relative error that no format's rounding comes near in this block."""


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
    for extra in (library.extra, "huggingface" if trial.kv_cache else None):
        if extra and not importlib.util.find_spec(EXTRAS[extra]):
            return {"result": "skipped", "reason": f"it needs {shell_commands.install([extra])}"}
    try:
        torch.manual_seed(0)
        (_try_cache if trial.kv_cache else _try)(trial, figures)
    except Exception as error:  # A broken driver or library can raise anything.
        traceback.print_exc()
        reason = str(error) if isinstance(error, TrtQuantError) else summary(error)
        return figures | {"result": "FAILED", "reason": reason}
    return figures | {"result": "passed"}


def _verify(engine: Engine, figures: dict[str, Any]) -> None:
    fused = [row.fused for row in engine.report.layers]
    figures["fused"] = None if None in fused else f"{fused.count(True)}/{len(fused)}"
    progress.info("Running the sample")
    start, worst = time.perf_counter(), engine.verify().worst[0]
    figures |= {"verify_seconds": time.perf_counter() - start, "verify_error": worst.error}
    if not worst.passed:
        cause = worst.problem or f"the limit is {worst.limit:.2g}"
        raise RunError(f"its {worst.name} differs from the simulator's with {worst.call} ({cause}).")


def _try_cache(trial: Trial, figures: dict[str, Any]) -> None:
    """The sample of a language model switches optimization profiles, and writes to the cache in place."""
    transformers = require("transformers", "A KV cache", "huggingface")
    sizes = {"hidden_size": 2 * _HEAD, "intermediate_size": 4 * _HEAD, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, vocab_size=512, max_position_embeddings=64
    )
    model = Quantization(trial.recipe, keeps_head=True).apply(
        transformers.LlamaForCausalLM(config).half().eval()
    )
    engine = api.build(model, kv_cache=True)
    engine.configure(runtime_cache=False)
    _verify(engine, figures)


@torch.no_grad()
def _try(trial: Trial, figures: dict[str, Any]) -> None:
    dense, x = _Block(WIDTH).half().eval(), torch.randn(1, TOKENS, WIDTH).half()
    few = x[:, :_CHECKED_TOKENS]
    # Random inputs are the only ones that this model ever gets, so they are fit to calibrate on.
    model = Quantization(trial.recipe).apply(copy.deepcopy(dense), Data.of_call(few))
    tokens = ({1: torch.export.Dim("tokens", min=_CHECKED_TOKENS // 2, max=TOKENS)},)
    engine = api.build(model, (x,), dynamic_shapes=tokens, weight_streaming=trial.weight_streaming)
    settings: dict[str, Any] = {"cuda_graphs": trial.cuda_graphs, "runtime_cache": False}
    settings["weight_budget"] = 0 if trial.weight_streaming else None
    engine.configure(**settings)
    _verify(engine, figures)

    engine.configure(**settings, eager_kernels=True)
    # The samples have one shape and different values, so that a CUDA graph is captured and then replayed.
    checked = check(model, (few,), samples=[{"x": few}, {"x": x[:, -_CHECKED_TOKENS:]}], engine=engine)
    figures["check_error"] = max((row.relative_l2 or 0.0 for row in checked.outputs), default=None)
    if not checked.passed:
        raise RunError(checked.failures[0])

    progress.info("Timing")
    x = x.to(device := engine._executor.device)
    for key, subject in (("engine_ms", engine), ("pytorch_ms", dense.to(device))):
        figures[key] = timing.measure(functools.partial(subject, x), _WARMUP, _RUNS, 0).p50_ms
    ours, theirs = engine(x).float(), dense(x).float()
    if not (error := (ours - theirs).norm() / theirs.norm()) < _RUINED:
        raise RunError(f"at the size that was timed, its result is {error:.0%} from the float block's.")
    engine.unload()
