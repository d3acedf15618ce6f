"""``trtquant generate``: passes the command's options to ``generate``. It runs in the child process."""

from collections.abc import Callable
from typing import Any

import torch

from trtquant.cli.job import Job
from trtquant.core.logs import progress
from trtquant.core.paths import expanded
from trtquant.runtime.base import Runnable
from trtquant.runtime.generation import tokenizers


def generate(model: Runnable, job: Job, send: Callable[[str], object]) -> dict[str, Any]:
    """Returns the completions as JSON data. A single prompt's text is also streamed to ``send``."""
    asked = job.generation
    if asked["lora"]:
        base = model._base
        if asked["lora_base"] is not None:
            from trtquant.compiler.lora_paths import Weights  # Only this needs the compiler.

            base = Weights.of(asked["lora_base"], trust=job.trust)
        model._set_lora(asked["lora"], asked["strengths"], asked["alphas"], base)
    tokenizer = asked["tokenizer"] and tokenizers.load(str(expanded(asked["tokenizer"])), trust=job.trust)
    prompts: list[Any] = asked["prompts"]
    if (system := asked["system"]) is not None:
        prompts = [[{"role": "system", "content": system}, {"role": "user", "content": p}] for p in prompts]
    torch.seed() if asked["seed"] is None else torch.manual_seed(asked["seed"])
    progress.info("Generating")
    on_text = send if asked["streams"] else None
    completions = model._complete(prompts, asked["chat"], tokenizer or None, on_text, asked["options"])
    pairs = zip(asked["prompts"], completions, strict=True)
    return {"completions": [{"prompt": prompt, **vars(completion)} for prompt, completion in pairs]}
