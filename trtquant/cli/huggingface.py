"""Hugging Face models, through transformers."""

from typing import Any

import torch
from torch import Tensor, nn

from trtquant.cli.job import Job
from trtquant.errors import InputError, blaming_input, require
from trtquant.report import some

MAX_BATCH, MAX_SEQUENCE = 4, 512
_NEEDS_TRUST = "Check the name or the files. Pickled weights and remote code need --trust."


def load_model(job: Job, dtype: torch.dtype | None) -> nn.Module:
    transformers = require("transformers", "A Hugging Face model", "huggingface")
    unread = "transformers cannot read its configuration"
    with blaming_input(
        unread if job.path.is_dir() else f"no such directory, and {unread} from the hub", _NEEDS_TRUST
    ):
        config = transformers.AutoConfig.from_pretrained(_location(job), trust_remote_code=job.trust)
    _check_quantization(job, getattr(config, "quantization_config", None))
    with blaming_input("transformers cannot load it", _NEEDS_TRUST):
        model, loading = _model_class(transformers, config).from_pretrained(
            _location(job),
            dtype=dtype or "auto",
            trust_remote_code=job.trust,
            use_safetensors=None if job.trust else True,
            output_loading_info=True,
        )
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"its files lack {some(missing)}, which would be random. Use a complete checkpoint.")
    module: nn.Module = model.eval()
    return module


def default_input(model: Any) -> str | None:
    if not _is_causal(model.config):
        return None
    return f"input_ids=1..{MAX_BATCH}x1..{_longest(model)}:int64"


def takes_text(model: Any) -> bool:
    return getattr(model, "main_input_name", None) == "input_ids"


def token_windows(job: Job, model: Any) -> list[Tensor]:
    """The calibration text, cut into rows that the model can take."""
    transformers = require("transformers", "A Hugging Face model", "huggingface")
    with blaming_input("transformers cannot load the tokenizer, which calibration needs", "Add its files."):
        tokenizer = transformers.AutoTokenizer.from_pretrained(_location(job), trust_remote_code=job.trust)
        tokens = tokenizer(job.calibration_text, add_special_tokens=False)["input_ids"]
    if not set(tokens) - set(tokenizer.all_special_ids):
        raise InputError(
            f"{job.source}: its tokenizer makes no tokens of the calibration text. Add its files."
        )
    # A model's largest activations are often at its first token, so one more row starts with that token.
    start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    length = _longest(model) - 2
    rows = [tokens[i : i + length] for i in range(0, len(tokens), length)]
    return [torch.tensor([row]) for row in (*rows, start + rows[0])]


def _model_class(transformers: Any, config: Any) -> Any:
    """The class that saved the checkpoint, so that its head is kept."""
    named = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return named
    return transformers.AutoModelForCausalLM if _is_causal(config) else transformers.AutoModel


def _location(job: Job) -> str:
    return str(job.path) if job.path.is_dir() else job.source


def _longest(model: Any) -> int:
    return min(MAX_SEQUENCE, getattr(model.config, "max_position_embeddings", None) or MAX_SEQUENCE)


def _is_causal(config: Any) -> bool:
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or ())


def _check_quantization(job: Job, quantization: Any) -> None:
    """transformers loads a ModelOpt export with no error, and drops its scales."""
    if (job.path / "hf_quant_config.json").is_file():
        quantization = {"quant_method": "modelopt"}
    if not quantization:
        return
    method = quantization.get(
        "quant_method", "bitsandbytes" if "load_in_4bit" in quantization else "an unknown method"
    )
    if method != "bitsandbytes":
        raise InputError(
            f"trtquant cannot read checkpoints made by {method}. Use the float model with --quantize."
        )
    if job.quantize is not None:
        raise InputError("it is quantized already. Leave out --quantize.")
    require("bitsandbytes", "This checkpoint", "bitsandbytes")
