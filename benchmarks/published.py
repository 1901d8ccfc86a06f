"""A language model from its GGUF files, beside llama.cpp on the same files.

    python benchmarks/published.py FILE.gguf ... [--prompt N] [--sequences N] [--memory SIZE] [--alone]

Each side runs in a new process that is watched from outside, in bfloat16. It reads a prompt of 512 tokens
and then 32 single tokens for each sequence, twice; the second time counts. A longer prompt, or several, are
read once, with compiling. The peer is the package `llama-cpp-python`.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

from watching import watch

TOKENS, USUAL_PROMPT = 32, 512


def with_lastuse(path, options):
    import torch

    import lastuse

    model = lastuse.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.bfloat16)
    lastuse.apply(model, memory=options.memory)
    caches = [None]

    @torch.no_grad()
    def feed(tokens):
        cache = caches[0] if len(tokens) == 1 else None
        caches[0] = None
        ids = torch.tensor([tokens] * options.sequences)
        caches[0] = model(ids, past_key_values=cache, logits_to_keep=1).past_key_values

    return feed


def with_llama_cpp(path, options):
    import os

    from llama_cpp import Llama

    threads = len(os.sched_getaffinity(0))
    length = options.prompt + 512
    model = Llama(str(path), n_ctx=length, n_threads=threads, n_threads_batch=threads, flash_attn=True)
    if options.sequences > 1:
        return in_batches(model, options.sequences)

    def feed(tokens):
        if len(tokens) > 1:
            model.reset()
        model.eval(tokens)

    return feed


def in_batches(model, sequences):
    """`Llama` itself has only one sequence, so this makes a context of its own."""
    import llama_cpp

    settings = model.context_params
    settings.n_seq_max, settings.n_ctx = sequences, sequences * settings.n_ctx
    context, batch = (
        llama_cpp.llama_init_from_model(model.model, settings),
        llama_cpp.llama_batch_init(512, 0, 1),
    )
    length = 0

    def feed(tokens):
        nonlocal length
        entries = [
            (token, length + at, number) for number in range(sequences) for at, token in enumerate(tokens)
        ]
        length += len(tokens)
        for start in range(0, len(entries), 512):
            for at, (token, position, number) in enumerate(entries[start : start + 512]):
                batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0] = (
                    token,
                    position,
                    1,
                    number,
                )
                batch.logits[at], batch.n_tokens = position == length - 1, at + 1
            assert llama_cpp.llama_decode(context, batch) == 0

    return feed


SIDES = {"lastuse": with_lastuse, "llama.cpp": with_llama_cpp}


def run_here(path, options):
    feed, ids = SIDES[options.side](path, options), [1000 + 37 * at % 9000 for at in range(options.prompt)]

    def timed(tokens):
        began = time.perf_counter()
        feed(tokens)
        return time.perf_counter() - began

    for _ in range(2 if options.prompt * options.sequences <= USUAL_PROMPT else 1):
        prompt, each = timed(ids), [timed([token]) for token in ids[:TOKENS]]
    print(json.dumps([options.sequences * len(ids) / prompt, options.sequences / statistics.median(each)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--prompt", type=int, default=USUAL_PROMPT)
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--memory", default="auto")
    parser.add_argument("--alone", action="store_true", help="only with lastuse")
    parser.add_argument("--side", choices=SIDES, help="run one side in this process")
    options = parser.parse_args()
    for path in options.files:
        if options.side:
            run_here(path, options)
            continue
        for side in ["lastuse"] if options.alone else SIDES:
            given = [f"--{name}={getattr(options, name)}" for name in ("memory", "prompt", "sequences")]
            watched = watch([sys.executable, __file__, path, "--side", side, *given])
            prompt, tokens = json.loads(watched.output.splitlines()[-1])
            print(f"{path.name}, {side}: peak {watched.peak:.0f} MiB; a second, {prompt:.0f} tokens", end="")
            print(f" of the prompt and {tokens:.1f} after it", flush=True)


if __name__ == "__main__":
    main()
