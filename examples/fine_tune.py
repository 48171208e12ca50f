"""Fine-tunes a pretrained language model with the Hugging Face Trainer and LoRA, on padded batches.

    python examples/fine_tune.py [--model distilbert/distilgpt2] [--text FILE] [--steps 40] [--output lora]

It needs transformers and peft. Without a GPU, set THUNDER_FUSER_ENABLE=emulator.
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers as hf

from thunder_fuser import fusions

NUMBERS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


def sentences() -> list[str]:
    """Text of several lengths to learn from, when no file is given."""
    spans = [(first, last) for first in range(len(NUMBERS)) for last in range(first + 1, len(NUMBERS))]
    return [
        f"from {NUMBERS[first]} to {NUMBERS[last]} : {' '.join(NUMBERS[first : last + 1])}" for first, last in spans
    ]


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="a file with one example on each line")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rate", type=float, default=2e-3)
    parser.add_argument("--output", default="lora", help="the folder that gets the adapter")
    options = parser.parse_args(arguments)

    tokenizer = hf.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = options.text.read_text("utf-8").splitlines() if options.text else sentences()
    base = hf.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_cache=False)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))
    model.compile(backend="thunder_fuser")  # The Trainer's own `torch_compile_backend` takes only torch's backends.

    training = hf.TrainingArguments(
        options.output,
        max_steps=options.steps,
        learning_rate=options.rate,
        bf16=torch.cuda.is_available(),
        logging_steps=max(options.steps // 4, 1),
        save_strategy="no",
        report_to=[],
    )
    # Kernels serve a range of lengths, but aligned and unaligned rows need different ones.
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False, pad_to_multiple_of=16)
    rows = [tokenizer(text, truncation=True, max_length=512) for text in texts if text.strip()]
    trainer = hf.Trainer(model, training, collator, rows)
    trainer.train()
    model.save_pretrained(options.output)

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"{len(fusions(model))} fusions; the loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
    return losses


if __name__ == "__main__":
    main()
