"""A language model from its GGUF files, beside llama.cpp on the same files.

    python benchmarks/published.py FILE.gguf ... [--prompt N] [--sequences N] [--memory SIZE] [--alone]

Each side has a process of its own, in bfloat16, and the sides take turns. They read a prompt of 512 tokens
twice, of which the second time counts; a longer prompt, or several, are read once, with compiling. Then each
has eight turns of eight single tokens for each sequence. The peer is the package `llama-cpp-python`.
"""

import argparse
import os
import time
from pathlib import Path
from statistics import median

from process import new_process

TURNS, TOKENS, USUAL_PROMPT = 8, 8, 512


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
    from llama_cpp import Llama

    threads = len(os.sched_getaffinity(0))
    length = options.prompt + 512
    model = Llama(
        str(path), n_ctx=length, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
    )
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
    context = llama_cpp.llama_init_from_model(model.model, settings)
    batch = llama_cpp.llama_batch_init(512, 0, 1)
    length = 0

    def feed(tokens):
        nonlocal length
        entries = [
            (token, length + at, number) for number in range(sequences) for at, token in enumerate(tokens)
        ]
        length += len(tokens)
        for start in range(0, len(entries), 512):
            for at, (token, position, number) in enumerate(entries[start : start + 512]):
                batch.token[at], batch.pos[at] = token, position
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, number
                batch.logits[at], batch.n_tokens = position == length - 1, at + 1
            assert llama_cpp.llama_decode(context, batch) == 0

    feed.model = model  # whose weights the context uses
    return feed


SIDES = {"lastuse": with_lastuse, "llama.cpp": with_llama_cpp}


def start(side, path, options):
    global feed_here
    feed_here = SIDES[side](path, options)


def seconds_of(calls):
    """The median time of feeding each list of tokens."""
    times = []
    for tokens in calls:
        began = time.perf_counter()
        feed_here(tokens)
        times.append(time.perf_counter() - began)
    return median(times)


def peak_mib():
    """Read without lastuse, whose import would add to the peer's."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def compare(path, options):
    sides = {side: new_process() for side in (["lastuse"] if options.alone else SIDES)}

    def in_turn(*task):
        return {side: process.submit(*task).result() for side, process in sides.items()}

    for side, process in sides.items():
        process.submit(start, side, path, options).result()
    ids = [1000 + 37 * at % 9000 for at in range(options.prompt)]
    for _ in range(2 if options.prompt * options.sequences <= USUAL_PROMPT else 1):
        prompt = in_turn(seconds_of, [ids])
    turns = [in_turn(seconds_of, [[token] for token in ids[:TOKENS]]) for _ in range(TURNS)]
    for side, peak in in_turn(peak_mib).items():
        first = options.sequences * len(ids) / prompt[side]
        later = options.sequences / median(turn[side] for turn in turns)
        print(f"{path.name}, {side}: peak {peak:.0f} MiB; a second, {first:.0f} tokens", end="")
        print(f" of the prompt and {later:.1f} after it", flush=True)
        sides[side].shutdown()
    if not options.alone:
        ratios = sorted(turn["llama.cpp"] / turn["lastuse"] for turn in turns)
        print(f"  {median(ratios):.2f} times its tokens ({ratios[0]:.2f} to {ratios[-1]:.2f})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--prompt", type=int, default=USUAL_PROMPT)
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--memory", default="auto")
    parser.add_argument("--alone", action="store_true", help="only with lastuse")
    options = parser.parse_args()
    for path in options.files:
        compare(path, options)


if __name__ == "__main__":
    main()
