"""Whole models and the frameworks that drive them, against eager."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
import transformers as hf

from tests.backend import models
from tests.backend.support import assert_same_step, backend, launches

QUICK = ("llama", "graph_network")
SLOW = ("gemma3", "qwen3_moe", "t5", "whisper", "bert", "mamba", "resnet", "swin", "unet")


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_each_parameter_gets_eagers_gradient(name, device):
    model, loss_of = getattr(models, name)(device)
    assert_same_step(model.to(device).train(), loss_of)


def test_the_judge_sees_one_wrong_gradient(device):
    def planted(model):
        model.norm.bias.register_hook(lambda gradient: gradient * 1.01)
        return model

    model, loss_of = models.graph_network(device)
    with pytest.raises(AssertionError, match=r"norm\.bias\.grad"):
        assert_same_step(model.to(device), loss_of, planted)


@pytest.mark.slow
def test_of_many_padded_lengths_few_of_the_later_ones_compile_anything(device, compilations, nothing_is_small):
    model = models.llama(device)[0].to(device)
    compiled, parameters, compiling = backend(model), list(model.parameters()), []
    for turn in range(24):
        batch = models.padded(17 + turn * 7 % 16, device)
        del compilations[:]
        ours, theirs = (torch.autograd.grad(each(**batch).loss, parameters) for each in (compiled, model))
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)
        if compilations:
            compiling.append(turn)
    assert launches(compiled) and compiling[:2] == [0, 1] and len(compiling) <= 4 and compiling[-1] < 6


def test_generate_compiles_only_for_its_first_tokens(device, compilations):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(initializer_range=0.3, **models.DECODER | {"use_cache": True}))
    prompt, counts = models.padded(6, device), []
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    options |= {"attention_mask": prompt["attention_mask"].flip(1)}
    expected = model.to(device).eval().generate(prompt["input_ids"], **options)
    model.forward = backend(model.forward)
    model.register_forward_hook(lambda *_: counts.append(len(compilations)))
    assert torch.equal(model.generate(prompt["input_ids"], **options), expected)
    assert launches(model) and counts[1] < counts[2] == counts[-1]


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache, device):
    config = hf.LlamaConfig(initializer_range=0.3, **models.DECODER | {"use_cache": True})
    model, prompt = hf.LlamaForCausalLM(config).to(device).eval(), models.padded(6, device)
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "cache_implementation": cache, "disable_compile": True}
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}

    def generate():
        output = model.generate(prompt["input_ids"], attention_mask=prompt["attention_mask"].flip(1), **options)
        return output.sequences, output.logits

    expected = generate()
    model.forward = backend(model.forward)
    torch.testing.assert_close(generate(), expected, atol=1e-4, rtol=1e-4)
    assert launches(model)


def rows(count):
    ids = torch.randint(3, 64, (count, 8))
    return [{"input_ids": row, "labels": row} for row in ids]


@pytest.mark.slow
def test_a_trainer_resumes_from_its_checkpoint(device, tmp_path):
    start, data = models.llama(device)[0], rows(16)

    def train(folder, wrap, resume=None):
        arguments = hf.TrainingArguments(
            tmp_path / folder, max_steps=4, save_steps=2, optim="sgd", learning_rate=0.5, report_to=[]
        )
        trainer = hf.Trainer(wrap(copy.deepcopy(start)), arguments, train_dataset=data)
        trainer.train(resume)
        return trainer

    def in_place(model):
        model.compile(backend="thunder_fuser")
        return model

    expected = train("eager", lambda model: model).model.state_dict()
    whole = train("whole", in_place)
    resumed = train("resumed", in_place, tmp_path / "whole/checkpoint-2")
    for trainer in (whole, resumed):
        torch.testing.assert_close(trainer.model.state_dict(), expected, atol=1e-5, rtol=1e-4)
        assert launches(trainer.model)
    assert not torch.allclose(start.lm_head.weight, expected["lm_head.weight"].cpu(), atol=1e-3)


@pytest.mark.slow
def test_a_lightning_run(device, tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            loss = self.model(**batch).loss
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    start, loader = models.llama(device)[0], torch.utils.data.DataLoader(rows(12), batch_size=4)

    def fit(wrap):
        module = Module(copy.deepcopy(start))
        options = {"accelerator": device, "devices": 1, "logger": False, "enable_progress_bar": False}
        lightning.Trainer(max_epochs=1, default_root_dir=tmp_path, **options).fit(wrapped := wrap(module), loader)
        return wrapped, module.state_dict()

    compiled, actual = fit(backend)
    torch.testing.assert_close(actual, fit(lambda module: module)[1], atol=1e-5, rtol=1e-4)
    assert launches(compiled)


@pytest.mark.slow
def test_the_fine_tuning_example_learns_on_padded_batches(tmp_path, capsys):
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel

    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/fine_tune.py"))
    words = sorted({word for text in example["sentences"]() for word in text.split()})
    tokenizer = Tokenizer(WordLevel({word: at for at, word in enumerate(["<end>", *words])}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(tmp_path)
    config = hf.LlamaConfig(initializer_range=0.2, **models.DECODER | {"vocab_size": len(words) + 1})
    hf.LlamaForCausalLM(config).save_pretrained(tmp_path)
    losses = example["main"](["--model", str(tmp_path), "--steps", "12", "--rate", "0.03", "--output", str(tmp_path)])
    assert losses[-1] < 0.85 * losses[0] and (tmp_path / "adapter_model.safetensors").exists()
    assert int(capsys.readouterr().out.splitlines()[-1].split()[0]) > 0
