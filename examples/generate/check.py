#!/usr/bin/env python3
"""Checks that `generate` gives the same tokens as transformers. It needs torch and transformers."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = [
    "The capital of France is",
    "Hello",
    "def fibonacci(n):\n    if n < 2:",
    "Café au lait ☕, 日本語の",
    # Longer than a block of threads, so that attention needs several.
    " ".join(f"Day {day} was cold and wet." for day in range(1, 21)),
]


def reference(name: str, prompts: list[str], count: int) -> list[tuple[list[int], str]]:
    """Gives each prompt's new tokens and text."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name).eval()
    results = []
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        with torch.no_grad():
            output = model.generate(
                **inputs,
                max_new_tokens=count,
                do_sample=False,
                pad_token_id=tokenizer.eos_token_id,
            )
        tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
        text = tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        results.append((tokens, text))
    return results


def main() -> int:
    built = Path(__file__).resolve().parents[2] / "target/release/generate"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="+", help="such as cpu, opencl or vulkan")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--prompt", action="append", help="in place of the usual ones")
    parser.add_argument("--program", type=Path, default=built)
    options = parser.parse_args()

    prompts = options.prompt or PROMPTS
    expected = reference(options.model, prompts, options.tokens)
    failed = False
    for device in options.devices:
        for prompt, (tokens, text) in zip(prompts, expected, strict=True):
            command = [options.program, prompt, "--json", "--device", device]
            command += ["--model", options.model, "--tokens", str(options.tokens)]
            ours = json.loads(subprocess.check_output(command))
            same = (ours["tokens"], ours["text"]) == (tokens, text)
            verdict = "same" if same else "DIFFERENT"
            print(f"{verdict}: {device}, {len(tokens)} tokens after {prompt[:30]!r}")
            if not same:
                print(f"  transformers {tokens} {text!r}")
                print(f"  generate     {ours['tokens']} {ours['text']!r}")
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
