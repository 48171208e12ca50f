"""Generates text with a pretrained Hugging Face model, and checks it against eager.

    python examples/generate.py [--model distilbert/distilgpt2] [--prompt TEXT] [--tokens 20]

Without a GPU, set THUNDER_FUSER_ENABLE=emulator.
"""

import argparse
import functools

import torch
from thunder.dynamo import thunderfx
from transformers import AutoModelForCausalLM, AutoTokenizer

from thunder_fuser import fuser_ex, fusions


def main(arguments: list[str] | None = None) -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="The quickest way to read memory is")
    parser.add_argument("--tokens", type=int, default=20)
    options = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device).eval()
    prompt = tokenizer(options.prompt, return_tensors="pt").to(device)

    def generate() -> torch.Tensor:
        # A static cache keeps the shapes fixed, so Thunder traces twice: for the prompt, and for one more token.
        return model.generate(
            **prompt,
            max_new_tokens=options.tokens,
            do_sample=False,
            cache_implementation="static",
            disable_compile=True,
            pad_token_id=tokenizer.eos_token_id,
        )[0]

    expected = generate()
    compiled = thunderfx(model.forward, executors=[fuser_ex], dynamic=False)
    model.forward = functools.wraps(model.forward)(lambda *args, **kwargs: compiled(*args, **kwargs))
    tokens = generate()

    print(tokenizer.decode(tokens))
    agrees = torch.equal(tokens, expected)
    print(f"{len(fusions(compiled))} fusions; the tokens {'are' if agrees else 'are NOT'} eager's")
    return agrees


if __name__ == "__main__":
    raise SystemExit(not main())
