"""A language model from its GGUF files, beside llama.cpp on the same files.

    python benchmarks/published.py FILE.gguf ... [--memory SIZE] [--alone]

Each side runs in a new process that is watched from outside, in bfloat16. It reads a prompt of 512 tokens
and then 32 single tokens, twice; the second time counts. The peer is the package `llama-cpp-python`.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

from watching import watch

PROMPT, TOKENS = [1000 + 37 * at % 9000 for at in range(512)], 32


def with_lastuse(path, memory):
    import torch

    import lastuse

    model = lastuse.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.bfloat16)
    lastuse.apply(model, memory=memory)
    caches = [None]

    @torch.no_grad()
    def feed(tokens):
        cache = caches[0] if len(tokens) == 1 else None
        caches[0] = None
        caches[0] = model(torch.tensor([tokens]), past_key_values=cache, logits_to_keep=1).past_key_values

    return feed


def with_llama_cpp(path, memory):
    import os

    from llama_cpp import Llama

    threads = len(os.sched_getaffinity(0))
    model = Llama(str(path), n_ctx=1024, n_threads=threads, n_threads_batch=threads, flash_attn=True)

    def feed(tokens):
        if len(tokens) > 1:
            model.reset()
        model.eval(tokens)

    return feed


SIDES = {"lastuse": with_lastuse, "llama.cpp": with_llama_cpp}


def run_here(side, path, memory):
    feed = SIDES[side](path, memory)

    def timed(tokens):
        began = time.perf_counter()
        feed(tokens)
        return time.perf_counter() - began

    for _ in range(2):
        prompt, each = timed(PROMPT), [timed([token]) for token in PROMPT[:TOKENS]]
    print(json.dumps([len(PROMPT) / prompt, 1 / statistics.median(each)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--memory", default="auto")
    parser.add_argument("--alone", action="store_true", help="only with lastuse")
    parser.add_argument("--side", choices=SIDES, help="run one side in this process")
    options = parser.parse_args()
    for path in options.files:
        if options.side:
            run_here(options.side, path, options.memory)
            continue
        for side in ["lastuse"] if options.alone else SIDES:
            watched = watch([sys.executable, __file__, path, "--side", side, "--memory", options.memory])
            prompt, tokens = json.loads(watched.output.splitlines()[-1])
            print(f"{path.name}, {side}: peak {watched.peak:.0f} MiB; a second, {prompt:.0f} tokens", end="")
            print(f" of the prompt and {tokens:.1f} after it", flush=True)


if __name__ == "__main__":
    main()
