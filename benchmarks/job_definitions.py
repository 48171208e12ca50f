"""Whole jobs as users run them: padding, changing lengths, LoRA, mixed precision, decoding and the optimizer.

Each takes the function that compiles, and whether to be tiny enough for the emulator. Weights are random.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

_LLAMA = dict(hidden_size=2048, intermediate_size=8192, num_attention_heads=32, num_key_value_heads=8, vocab_size=32000)
_TINY = dict(hidden_size=64, intermediate_size=64, moe_intermediate_size=16, vocab_size=128)


class Job(NamedTuple):
    steps: Sequence[Callable[[], object]]  # One pass.
    outcome: Callable[[], dict[str, list[float]]]  # What has to agree with eager's. It is not timed.


def _config(name, is_tiny, layers=4, **sizes):
    import transformers

    if is_tiny:
        sizes, layers = sizes | {key: value for key, value in _TINY.items() if key in sizes}, 1
    return getattr(transformers, name)(num_hidden_layers=layers, **sizes)


def _model(config, kind="AutoModelForCausalLM"):
    import transformers

    return getattr(transformers, kind).from_config(config)


def _text(model, is_tiny, rows, length, padded=False):
    rows, length = (2, length // 32) if is_tiny else (rows, length)
    ids = torch.randint(3, model.config.vocab_size, (rows, length))
    if not padded:
        return {"input_ids": ids, "labels": ids}
    mask = torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def _training(model, loss_of, batches, autocast=False):
    model.train() if autocast else model.bfloat16().train()
    device = next(model.parameters()).device.type

    def forward_and_backward(batch):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = loss_of(batch)
        loss.backward()
        return loss

    def step(batch):
        forward_and_backward(batch)
        model.zero_grad()

    def outcome():
        loss = forward_and_backward(batches[0]).item()
        norm = torch.stack([x.grad.float().norm() for x in model.parameters() if x.grad is not None]).norm().item()
        model.zero_grad()
        return {"loss": [loss], "gradient norm": [norm]}

    return Job([partial(step, batch) for batch in batches], outcome)


def _language_training(compile_, model, batches, autocast=False):
    """The model is compiled as a whole, so its logits are among the results."""
    compiled = compile_(model if autocast else model.bfloat16())
    return _training(model, lambda batch: compiled(**batch).loss, batches, autocast)


def _decoder(compile_, is_tiny, config, shapes, padded=False, **sizes):
    model = _model(_config(config, is_tiny, use_cache=False, **sizes))
    batches = [_text(model, is_tiny, *shape, padded) for shape in (shapes[:8] if is_tiny else shapes)]
    return _language_training(compile_, model, batches)


def _loss_only(compile_, is_tiny):
    model = _model(_config("LlamaConfig", is_tiny, use_cache=False, **_LLAMA | dict(vocab_size=128256)))
    return _training(model, compile_(lambda batch: model(**batch).loss), [_text(model, is_tiny, 2, 4096)])


def _lora(compile_, is_tiny):
    import peft

    base = _model(_config("LlamaConfig", is_tiny, use_cache=False, **_LLAMA))
    base.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
    return _language_training(compile_, model, [_text(base, is_tiny, 4, 1024, padded=True)], autocast=True)


def _bert(compile_, is_tiny):
    model = _model(_config("BertConfig", is_tiny, vocab_size=30522), "AutoModelForMaskedLM")
    return _language_training(compile_, model, [_text(model, is_tiny, 32, 512)])


def _t5(compile_, is_tiny):
    import transformers

    sizes = dict(num_layers=1, vocab_size=128) if is_tiny else dict(num_layers=3)
    model = _model(transformers.T5Config(decoder_start_token_id=0, use_cache=False, **sizes), "AutoModelForSeq2SeqLM")
    return _language_training(compile_, model, [_text(model, is_tiny, 16, 512, padded=True)])


def _classifier(compile_, is_tiny, name, **sizes):
    import timm

    model = timm.create_model(name, **sizes).to(memory_format=torch.channels_last)
    images = torch.randn(2 if is_tiny else 64, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    labels, compiled = torch.randint(1000, images.shape[:1]), compile_(model)
    return _training(model, lambda x: torch.nn.functional.cross_entropy(compiled(x), labels), [images], autocast=True)


def _decode(compile_, is_tiny):
    """A step is 32 given tokens after a prompt, with a static cache. Only the forward of one token is compiled."""
    import transformers

    model = _model(_config("LlamaConfig", is_tiny, 8, **_LLAMA)).bfloat16().eval()
    prompt, tokens = torch.randint(3, 100, (1, 64)), torch.randint(3, 100, (4 if is_tiny else 32, 1, 1))
    forward, cache = compile_(model.forward), transformers.StaticCache(config=model.config, max_cache_len=256)

    @torch.no_grad()
    def step():
        cache.reset()
        model(input_ids=prompt, past_key_values=cache)
        for token in tokens:
            torch.compiler.cudagraph_mark_step_begin()
            logits = forward(input_ids=token.clone(), past_key_values=cache).logits
        return logits

    return Job([step], lambda: {"logits": step()[0, 0, :64].tolist()})


def _adamw(compile_, is_tiny):
    """Clips and updates GPT-2's parameters, at a rate that changes. Eager is torch's own fused kernel."""
    parameters = list(_model(_config("GPT2Config", is_tiny, 12, vocab_size=50257), "AutoModel").parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)

    def update():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    def sample():
        return torch.cat([parameter.detach().flatten()[:4] for parameter in parameters])

    compiled, rate, before = compile_(update), torch.tensor(1e-3), sample()
    is_eager = compiled is update
    optimizer = torch.optim.AdamW(parameters, rate, fused=is_eager or None, capturable=rate.is_cuda and not is_eager)

    def step():
        rate.mul_(0.99)
        compiled()

    return Job([step], lambda: {"update": (sample() - before).tolist()})


_llama = partial(_decoder, config="LlamaConfig", **_LLAMA)

JOBS = {
    "llama": partial(_llama, shapes=[(2, 4096)], vocab_size=128256),
    "llama_loss_only": _loss_only,
    "gpt2": partial(_decoder, config="GPT2Config", shapes=[(16, 1024)], vocab_size=50304),
    "bert": _bert,
    "llama_padded": partial(_llama, shapes=[(4, 1024)], padded=True),
    "llama_lengths": partial(_llama, shapes=[(4, n) for n in (731, 512, 1003, 648, 896, 417, 955, 580)], padded=True),
    "llama_200_lengths": partial(_llama, shapes=[(4, 300 + n * 367 % 723) for n in range(200)], padded=True),
    "llama_lora": _lora,
    "llama_16_layers": partial(_llama, shapes=[(2, 2048)], layers=16, hidden_size=1024, intermediate_size=4096),
    "llama_decode": _decode,
    "qwen3_moe": partial(
        _decoder, config="Qwen3MoeConfig", shapes=[(2, 2048)], layers=2, hidden_size=1024, moe_intermediate_size=512,
        num_experts=32, num_experts_per_tok=4, num_attention_heads=16, vocab_size=32000,
    ),
    "t5": _t5,
    "resnet50": partial(_classifier, name="resnet50"),
    "swin": partial(_classifier, name="swin_tiny_patch4_window7_224", depths=(2, 2, 2, 2)),
    "adamw": _adamw,
}  # fmt: skip
