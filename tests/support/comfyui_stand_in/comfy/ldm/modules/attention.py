import torch
from comfy import ops


def attention_pytorch(q, k, v, **_):
    return ops.scaled_dot_product_attention(q, k, v)


@torch.compiler.disable
def attention_sage(q, k, v, **_):
    """Stands for a kernel that Dynamo cannot trace."""
    return torch.softmax(q @ k.mT * q.shape[-1] ** -0.5, -1) @ v


def optimized_attention(*qkv, transformer_options):
    override = transformer_options.get("optimized_attention_override")
    return override(attention_sage, *qkv) if override else attention_sage(*qkv)
