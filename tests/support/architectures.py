"""transformers' real classes, small and with random weights."""

import transformers

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "gpt2": lambda: transformers.GPT2Model(transformers.GPT2Config(**TEXT)),
    "phi3": lambda: transformers.Phi3Model(transformers.Phi3Config(**TEXT)),
    "bert": lambda: transformers.BertModel(transformers.BertConfig(**TEXT)),
    "vit": lambda: transformers.ViTModel(transformers.ViTConfig(**SIZES, image_size=64)),
}
