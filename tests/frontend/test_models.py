import copy
import math
import os
import tracemalloc
from pathlib import Path

import pytest
import torch
from thunder.tests import llama2_model, nanogpt_model

from tests.frontend.support import error, fx, jit
from tests.frontend.test_examples import example
from thunder_fuser import fusions, why_unfused

TINY = {"layers": 1, "width": 32, "heads": 2, "vocabulary": 50, "batch": (2, 8)}
REAL = {"layers": 2, "width": 768, "heads": 12, "vocabulary": 50257, "batch": (4, 512)}
SIZES = [pytest.param(TINY, id="tiny"), pytest.param(REAL, id="real", marks=pytest.mark.gpu)]


def gradients(model):
    found = [p.grad for p in model.parameters() if p.grad is not None]
    model.zero_grad()
    return found


def assert_same_step(model, loss_of, batch):
    compiled = jit(model)
    expected = loss_of(model, batch)
    expected.backward()
    expected_gradients = gradients(model)
    actual = loss_of(compiled, batch)
    actual.backward()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(gradients(model), expected_gradients, atol=1e-5, rtol=1e-3)
    assert len(fusions(compiled)) > 8


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES)
def test_nanogpt(size, device):
    config = nanogpt_model.GPTConfig(
        block_size=size["batch"][1],
        vocab_size=size["vocabulary"],
        n_layer=size["layers"],
        n_head=size["heads"],
        n_embd=size["width"],
        dropout=0.0,
    )
    tokens = torch.randint(size["vocabulary"], size["batch"], device=device)
    assert_same_step(nanogpt_model.GPT(config).to(device), lambda model, x: model(x, x)[1], tokens)


@pytest.mark.parametrize("size", SIZES)
def test_llama2(size, device):
    config = llama2_model.ModelArgs(
        dim=size["width"],
        n_layers=size["layers"],
        n_heads=size["heads"],
        n_kv_heads=size["heads"] // 2,
        vocab_size=size["vocabulary"],
        max_seq_len=size["batch"][1],
    )
    tokens = torch.randint(size["vocabulary"], size["batch"], device=device)

    def loss_of(model, x):
        return torch.nn.functional.cross_entropy(model(x, x).flatten(0, 1), x.flatten())

    assert_same_step(llama2_model.Transformer(config).to(device), loss_of, tokens)


def hugging_face(name, large):
    """A model without dropout, and a batch for it."""
    hf = pytest.importorskip("transformers")
    width, heads, layers, vocabulary, rows = (512, 8, 2, 8192, (4, 256)) if large else (64, 4, 1, 96, (2, 16))
    common = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    common["intermediate_size"] = 4 * width
    decoder = common | {"num_key_value_heads": heads // 2, "vocab_size": vocabulary, "use_cache": False}
    encoder = common | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    gpt2 = {"n_layer": layers, "n_embd": width, "n_head": heads, "vocab_size": vocabulary, "use_cache": False}
    classifier = {"num_labels": 10, "problem_type": "single_label_classification"}
    resnet = {"embedding_size": 32, "hidden_sizes": [64, 128], "depths": [1, 1]}
    model = {
        "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**decoder)),
        "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(head_dim=64, **decoder)),
        "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **gpt2)),
        "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=vocabulary, **encoder)),
        "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=64, **encoder, **classifier)),
        "resnet": lambda: hf.ResNetForImageClassification(hf.ResNetConfig(**resnet, **classifier)),
    }[name]()
    if name in ("vit", "resnet"):
        count = 64 if large else 4
        batch = {"pixel_values": torch.randn(count, 3, 64, 64), "labels": torch.randint(10, (count,))}
    else:
        batch = dict.fromkeys(("input_ids", "labels"), torch.randint(vocabulary, rows))
    if name == "resnet":
        model.to(memory_format=torch.channels_last)
        batch["pixel_values"] = batch["pixel_values"].contiguous(memory_format=torch.channels_last)
    return model.train(), batch


def training_step(model, batch, device, dtype, wrap=lambda model: model):
    model = copy.deepcopy(model).to(device, dtype)
    batch = {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in batch.items()}
    compiled = wrap(model)
    output = compiled(**batch)
    output.loss.backward()
    found = {"loss": output.loss.detach(), "logits": output.logits.detach()}
    found |= {f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
    found |= {name: buffer for name, buffer in model.named_buffers() if "running" in name}
    return compiled, found


def assert_as_close_to_float32_as_eager(model, batch, device, wrap):
    """Judges each result, gradient and running statistic of a bfloat16 step alone, so that none can drown another."""
    # All three runs start from the same numbers.
    model.bfloat16()
    batch = {name: x.bfloat16() if x.is_floating_point() else x for name, x in batch.items()}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        _, exact = training_step(model, batch, device, torch.float32)
    _, eager = training_step(model, batch, device, torch.bfloat16)
    compiled, ours = training_step(model, batch, device, torch.bfloat16, wrap)
    assert ours.keys() == exact.keys()
    too_far = {}
    for key, reference in exact.items():
        eager_error = error(eager[key], reference)
        if key == "loss":  # It is one number, so eager's error may be near zero by chance. The logits are what it sums.
            allowed = 1.5 * max(eager_error, error(eager["logits"], exact["logits"]))
        else:  # The log of the ratio of two equally good errors over n elements varies by about 1 / sqrt(n).
            allowed = max(1.5, math.exp(4 / math.sqrt(reference.numel()))) * eager_error
        if not (our_error := error(ours[key], reference)) <= allowed:
            too_far[key] = f"{our_error:.2g}, and eager {eager_error:.2g}"
    assert not too_far, f"relative errors: {too_far}"
    return compiled


MODELS = ("llama", "qwen3", "gpt2", "bert", "vit", "resnet")
QUICK_MODELS = ("llama", "gpt2")  # One for each kind of norm.


@pytest.mark.parametrize(
    ("name", "large"),
    [
        *(pytest.param(n, False, id=f"tiny-{n}", marks=() if n in QUICK_MODELS else pytest.mark.slow) for n in MODELS),
        *(pytest.param(n, True, id=f"large-{n}", marks=pytest.mark.gpu) for n in MODELS),
    ],
)
def test_hugging_face_in_bfloat16_is_as_close_to_float32_as_eager(name, large, device):
    torch._dynamo.reset()
    model, batch = hugging_face(name, large)
    compiled = assert_as_close_to_float32_as_eager(model, batch, device, fx)
    assert len(fusions(compiled)) > 8
    assert not any(info.split_reasons for info in compiled._backend.subgraph_infos)


def encoder_decoder(name):
    """A model without dropout, and a function from a length to its encoder's input."""
    hf = pytest.importorskip("transformers")
    common = {"vocab_size": 64, "d_model": 16, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 1}
    if name == "t5":
        config = hf.T5Config(d_kv=8, d_ff=32, num_layers=1, num_heads=2, dropout_rate=0.0, **common)
        return hf.T5ForConditionalGeneration(config), lambda length: torch.randint(3, 64, (2, length + 1))
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    common |= {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in sizes.items()}
    config = hf.WhisperConfig(num_mel_bins=8, max_source_positions=8, bos_token_id=1, **common)
    return hf.WhisperForConditionalGeneration(config), lambda length: torch.randn(2, 8, 16)


def named_gradients(model, loss):
    loss.backward()
    found = {name: p.grad for name, p in model.named_parameters()}
    model.zero_grad()
    return found


@pytest.mark.slow
@pytest.mark.usefixtures("eager_for_inductor")
@pytest.mark.parametrize("name", ["whisper", "t5"])
def test_an_encoder_decoder_trains_at_changing_lengths(name, device):
    model, source = encoder_decoder(name)
    compiled = fx(model.to(device).train())
    for length in (5, 7):
        x, labels = source(length).to(device), torch.randint(3, 64, (2, length), device=device)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            ours, eager = (named_gradients(model, call(x, labels=labels).loss) for call in (compiled, model))
        torch.testing.assert_close(ours, eager, atol=1e-5, rtol=1e-3)
    assert len(fusions(compiled)) > 8


@pytest.mark.slow
@pytest.mark.usefixtures("eager_for_inductor")
def test_checkpointed_layers_under_autocast_are_fused_at_changing_lengths(device):
    model, batch = hugging_face("llama", large=False)
    model.to(device).gradient_checkpointing_enable({"use_reentrant": False})
    compiled = fx(model)
    for length in (16, 12):
        tokens = batch["input_ids"][:, :length].contiguous().to(device)
        with torch.autocast(device, torch.bfloat16):
            losses = [call(tokens, labels=tokens).loss for call in (compiled, model)]
        ours, eager = (named_gradients(model, loss) for loss in losses)
        assert [name for name in eager if not error(ours[name], eager[name]) < 0.03] == []
    assert len(fusions(compiled)) > 16 and not any("Inductor" in reason for reason in why_unfused(compiled))


def test_a_gradient_of_one_norm_that_is_3_percent_high_is_caught(device):
    def with_fault(model):
        model.model.layers[0].input_layernorm.weight.register_hook(lambda gradient: gradient * 1.03)
        return model

    with pytest.raises(AssertionError, match=r"errors: {'model.layers.0.input_layernorm.weight.grad': '[^']*'}"):
        assert_as_close_to_float32_as_eager(*hugging_face("llama", large=False), device, with_fault)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.gpu
def test_200_steps_follow_eager_in_flat_memory():
    gpt = example("train_gpt")
    model = gpt["GPT"](dropout=0.0).cuda()
    expected = list(gpt["train"](copy.deepcopy(model), 200, "cuda"))
    losses, memory = [], {}
    for step, loss in enumerate(gpt["train"](jit(model), 200, "cuda")):
        losses.append(loss)
        if step == 20:
            tracemalloc.start()
        if step in (50, 199):
            memory[step] = torch.cuda.memory_allocated(), tracemalloc.get_traced_memory()[0], resident_bytes()
    tracemalloc.stop()
    torch.testing.assert_close(losses[:20], expected[:20], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(losses, expected, atol=0.05, rtol=0.05)
    device_growth, python_growth, process_growth = (late - early for early, late in zip(*memory.values(), strict=True))
    assert device_growth <= 0 and python_growth < 2**20 and process_growth < 2**24
