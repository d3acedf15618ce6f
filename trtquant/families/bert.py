"""BERT, and the encoders that take the same inputs: DistilBERT, ELECTRA and RoBERTa."""

from typing import Any

import torch

from trtquant.core.sizes import SizeRange
from trtquant.families.family import Family, Input, SizeOptions, constant, model_type, uniform

# RoBERTa's positions start after its padding index.
_SPARE_POSITIONS = {"bert": 0, "distilbert": 0, "electra": 0, "roberta": 2, "xlm-roberta": 2}


class Bert(Family):
    name = "BERT"

    def matches(self, model: Any) -> bool:
        return model_type(model) in _SPARE_POSITIONS and "MultipleChoice" not in type(model).__name__

    def inputs(self, model: Any, asked: SizeOptions) -> dict[str, Input]:
        config = model.config
        limit = config.max_position_embeddings - _SPARE_POSITIONS[config.model_type]
        axes = asked.batch(4), asked.axis("tokens", SizeRange(1, 128, 512), limit=limit)
        inputs = {
            "input_ids": Input(axes, torch.int64, uniform(config.vocab_size)),
            "attention_mask": Input(axes, torch.int64, constant(1), absent=1),
        }
        if getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = Input(axes, torch.int64, constant(0), absent=0)
        return inputs
