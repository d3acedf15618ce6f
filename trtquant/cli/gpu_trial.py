"""One row of ``trtquant doctor --gpu``: builds, runs, checks and times a small transformer in one format."""

import copy
import functools
import importlib.util
import tempfile
import time
import traceback
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trtquant import api
from trtquant.accuracy.check import check
from trtquant.blocks.finding import weight_bytes
from trtquant.blocks.model import BlockModel
from trtquant.cli import block_tasks
from trtquant.cli.trials import TRIALS, Trial
from trtquant.core import shell_commands
from trtquant.core.errors import RunError, TrtQuantError, require, summary
from trtquant.core.libraries import EXTRAS, LIBRARIES, key_of
from trtquant.core.logs import progress
from trtquant.core.target import Target
from trtquant.manifest.report import Report
from trtquant.recipes.calibration_data import Data
from trtquant.recipes.quantize import Quantization
from trtquant.runtime import timing
from trtquant.runtime.engine import Engine

WIDTH, TOKENS, DEPTH, WARMUP, RUNS = 1024, 1024, 8, 50, 100
_HEAD, _CHECKED_TOKENS = 64, 32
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


class _Residual(_Block):
    """A block that can be stacked: its input passes through, so that no later block hides its errors."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def run(name: str) -> dict[str, Any]:
    """The row as JSON data. A failure keeps the figures that were found before it."""
    trial, figures = TRIALS[name], dict[str, Any]()
    library = LIBRARIES[key_of(trial.recipe)]
    for extra in (library.extra, "huggingface" if trial.kv_cache else None):
        if extra and not importlib.util.find_spec(EXTRAS[extra]):
            return {"result": "skipped", "reason": f"it needs {shell_commands.install([extra])}"}
    try:
        torch.manual_seed(0)
        (_try_cache if trial.kv_cache else _try_blocks if trial.blocks else _try)(trial, figures)
    except Exception as error:  # A broken driver or library can raise anything.
        traceback.print_exc()
        reason = str(error) if isinstance(error, TrtQuantError) else summary(error)
        return figures | {"result": "FAILED", "reason": reason}
    return figures | {"result": "passed"}


def _fused(report: Report) -> str | None:
    fused = [row.fused for row in report.layers]
    return None if None in fused else f"{fused.count(True)}/{len(fused)}"


def _distance(ours: Tensor, theirs: Tensor) -> float:
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())


def _verify(engine: Engine, figures: dict[str, Any]) -> None:
    figures["fused"] = _fused(engine.report)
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
        figures[key] = timing.measure(functools.partial(subject, x), WARMUP, RUNS, 0).p50_ms
    if not (error := _distance(engine(x), dense(x))) < _RUINED:
        raise RunError(f"at the size that was timed, its result is {error:.0%} from the float block's.")
    engine.unload()


@torch.no_grad()
def _try_blocks(trial: Trial, figures: dict[str, Any]) -> None:
    dense = nn.Sequential(*(_Residual(WIDTH) for _ in range(DEPTH))).half().eval()
    x = torch.randn(1, TOKENS, WIDTH).half()
    has_format = trial.recipe != "fp8" or Target.resolve(None).has_fp8
    recipe = figures["format"] = trial.recipe if has_format else "int8"
    model = Quantization(recipe).apply(copy.deepcopy(dense), Data.of_call(x[:, :_CHECKED_TOKENS]))
    prepared = api.prepare(model)
    # That is room for the two slots and for one block that stays.
    offload = round(3.5 * weight_bytes(prepared) / DEPTH) if trial.weight_streaming else False
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        fast = api.compile_blocks(model, (x,), cache=cache, offload=offload)
        state = BlockModel.of(fast)
        assert state is not None
        figures["fused"] = _fused(api.inspect(fast))
        for engine in block_tasks.engines_of(state):
            engine.configure(runtime_cache=False, eager_kernels=True)
        try:
            x = x.to(timing.gpu())
            _time_blocks(fast.to(x.device), state, x, figures)
            change = fast(x) - x
        finally:
            block_tasks.release(state)

    expected, unquantized = (subject.to(x.device)(x) - x for subject in (prepared, dense))
    figures["pytorch_ms"] = timing.measure(functools.partial(dense, x), WARMUP, RUNS, 0).p50_ms
    error = figures["check_error"] = _distance(change, expected)
    # Over many blocks, two runs may come to round their inputs independently, but they stay this close.
    if not error < (limit := 2 * _distance(expected, unquantized)):
        raise RunError(
            f"after the timed calls, it is {error:.1%} from PyTorch, and the limit is {limit:.1%}."
        )


def _time_blocks(fast: nn.Module, state: BlockModel, x: Tensor, figures: dict[str, Any]) -> None:
    progress.info("Making the first call")  # That compares the plan with PyTorch, and raises if they differ.
    figures["first_call_seconds"] = timing.milliseconds(call := functools.partial(fast, x)) / 1000
    progress.info("Timing")
    figures["engine_ms"] = timing.measure(call, WARMUP, RUNS, 0).p50_ms
    figures["host_microseconds"] = 1000 * timing.host_milliseconds(call, RUNS) / DEPTH
    if nbytes := state.placement.streamed_bytes:  # With few tokens, the copies take nearly all the time.
        short = functools.partial(fast, x[:, :_CHECKED_TOKENS].clone())
        figures["copy_gb_per_second"] = nbytes / timing.measure(short, WARMUP, RUNS, 0).p50_ms / 1e6
