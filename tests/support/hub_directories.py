"""Small language models, saved as Hugging Face directories by the libraries that quantize them."""

import torch
import transformers
import zoo
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers

from trtquant.accuracy.modelopt_in_pytorch import QuantizersInPyTorch

IDS = torch.arange(24).view(2, 12) * 7


def llama():
    """One block, so that rounding does not pile up."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=300, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    config.architectures = ["LlamaForCausalLM"]
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()


def export(directory, config, change=None):
    """The export gives Q, K and V one scale, so the reference is taken after that step."""
    model = zoo.modelopt(config, change=change)(llama(), IDS)
    with QuantizersInPyTorch(), torch.no_grad():
        requantize_resmooth_fused_llm_layers(model)
        expected = model(IDS).logits
        export_hf_checkpoint(model, export_dir=directory)
    return expected


def by_transformers(directory, model, **options):
    model.save_pretrained(directory / "float")
    config = transformers.BitsAndBytesConfig(**options)
    model = type(model).from_pretrained(directory / "float", quantization_config=config, device_map="cpu")
    model.save_pretrained(directory, max_shard_size="200KB")
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
