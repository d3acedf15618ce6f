"""Whisper's encoder, which takes 30 seconds of mel spectrogram."""

from typing import Any

from torch import nn

from trtquant.core.libraries import is_from
from trtquant.core.options import Options
from trtquant.families.family import Family, Input, SizeOptions, model_type, unwrapped
from trtquant.ops.modules import float_type


class Whisper(Family):
    name = "Whisper"

    def matches(self, model: Any) -> bool:
        return model_type(model) == "whisper" and model.main_input_name == "input_features"

    def part(self, model: Any) -> nn.Module:
        has_decoder = is_from(
            type(unwrapped(model)), "transformers", "WhisperModel", "WhisperForConditionalGeneration"
        )
        module: nn.Module = model.get_encoder() if has_decoder else model
        return module

    def notes(self, model: Any, options: Options) -> list[str]:
        is_encoder = is_from(model, "transformers", "WhisperEncoder")
        return ["The engine is Whisper's encoder. Its decoder stays in PyTorch."] if is_encoder else []

    def inputs(self, model: Any, asked: SizeOptions) -> dict[str, Input]:
        frames = 2 * model.config.max_source_positions
        shape = asked.batch(4), model.config.num_mel_bins, frames
        return {"input_features": Input(shape, float_type(model))}
