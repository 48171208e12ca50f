"""Tiny models with random weights and no dropout. Each function returns one, and the function that gives its loss."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "vocab_size": 64}
DECODER = SIZES | {"num_key_value_heads": 2, "num_hidden_layers": 1, "use_cache": False}


def padded(length, device):
    ids = torch.randint(3, 64, (2, length), device=device)
    mask = torch.arange(length, device=device) < torch.tensor([[length], [length - 3]], device=device)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def with_batch(model, **batch):
    return model, lambda model: model(**batch).loss


def llama(device):
    ids = torch.randint(64, (2, 8), device=device)
    return with_batch(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), input_ids=ids, labels=ids)


def gemma3(device):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
    config = hf.Gemma3TextConfig(head_dim=8, final_logit_softcapping=30.0, **DECODER | layers)
    return with_batch(hf.Gemma3ForCausalLM(config), **padded(8, device))


def qwen3_moe(device):
    config = hf.Qwen3MoeConfig(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, head_dim=8, **DECODER)
    return with_batch(hf.Qwen3MoeForCausalLM(config), **padded(8, device))


def t5(device):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "vocab_size": 64}
    model = hf.T5ForConditionalGeneration(hf.T5Config(dropout_rate=0.0, decoder_start_token_id=0, **sizes))
    batches = padded(8, device), padded(11, device)
    return model, lambda model: sum(model(**batch).loss for batch in batches)


def whisper(device):
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
    config = hf.WhisperConfig(
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
        d_model=32,
        vocab_size=64,
        num_mel_bins=8,
        max_source_positions=10,
        max_target_positions=16,
    )
    features, labels = torch.randn(2, 8, 20, device=device), padded(6, device)["labels"]
    return with_batch(hf.WhisperForConditionalGeneration(config), input_features=features, labels=labels)


def bert(device):
    config = hf.BertConfig(num_hidden_layers=1, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **SIZES)
    return with_batch(hf.BertForMaskedLM(config), **padded(8, device))


def mamba(device):
    config = hf.MambaConfig(hidden_size=16, state_size=4, num_hidden_layers=1, vocab_size=64, use_cache=False)
    return with_batch(hf.MambaForCausalLM(config), **padded(5, device))


def images(model, device):
    pixels = torch.randn(4, 3, 32, 32, device=device).contiguous(memory_format=torch.channels_last)
    model.config.problem_type = "single_label_classification"
    labels = torch.randint(2, (4,), device=device)
    return with_batch(model.to(memory_format=torch.channels_last), pixel_values=pixels, labels=labels)


def resnet(device):
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic")
    return images(hf.ResNetForImageClassification(config), device)


def swin(device):
    config = hf.SwinConfig(
        image_size=32, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4, drop_path_rate=0.0
    )
    return images(hf.SwinForImageClassification(config), device)


def unet(device):
    import diffusers

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    x, noise, text = (torch.randn(shape, device=device) for shape in ((2, 4, 8, 8), (2, 4, 8, 8), (2, 3, 8)))
    steps = torch.tensor([3, 70], device=device)
    return model, lambda model: F.mse_loss(model(x, steps, text).sample, noise)


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.norm = nn.Linear(16, 8), nn.LayerNorm(8)

    def forward(self, nodes, sources, targets):
        for _ in range(2):
            messages = F.silu(self.message(torch.cat([nodes[sources], nodes[targets]], 1)))
            degrees = nodes.new_zeros(len(nodes)).index_add_(0, targets, messages.new_ones(len(targets)))
            summed = torch.zeros_like(nodes).index_add(0, targets, messages)
            nodes = self.norm(nodes + summed / degrees.clamp(min=1)[:, None])
        return nodes


def graph_network(device):
    nodes, edges = torch.randn(10, 8, device=device), torch.randint(10, (2, 30), device=device)
    return GraphNetwork(), lambda model: F.mse_loss(model(nodes, *edges), nodes)
