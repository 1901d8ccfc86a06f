"""A key-value cache that is larger than the limit.

    python benchmarks/long_context.py prompt [--dtype float32] [--model NAME] [--tokens N]
    python benchmarks/long_context.py chat

prompt: SmolLM2-1.7B reads 8,000 tokens and makes 16, under 768 MiB.
chat: SmolLM2-360M has 20 turns of 384 tokens and 16 in reply, on one cache, under 600 MiB.
Each side runs in a new process that is watched from outside.
"""

import argparse
import json
import sys
import time
from itertools import pairwise

from watching import watch

JOBS = {  # the model, the limit in MiB, and the turns
    "prompt": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", 768, 1),
    "chat": ("HuggingFaceTB/SmolLM2-360M-Instruct", 600, 20),
}
REPLY = 16


class Clock:
    """A streamer that notes when the prompt comes, and then each token."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def run_here(options):
    import torch
    import transformers

    import lastuse

    (name, limit, turns), dtype = JOBS[options.job], getattr(torch, options.dtype)
    if options.side == "eager":
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model or name, dtype=dtype)
    else:
        model = lastuse.from_pretrained(options.model or name, dtype=dtype)
        lastuse.apply(model, memory=limit << 20)
    text = transformers.AutoTokenizer.from_pretrained(options.model or name)(argparse.__doc__ * 40).input_ids
    length, ids, cache, waits = options.tokens // turns - (REPLY if turns > 1 else 0), [], None, []
    for turn in range(turns):
        given, clock = torch.tensor([ids + text[turn * length : (turn + 1) * length]]), Clock()
        made = model.generate(
            given,
            attention_mask=torch.ones_like(given),
            past_key_values=cache,
            max_new_tokens=REPLY,
            min_new_tokens=REPLY,
            do_sample=False,
            streamer=clock,
            return_dict_in_generate=True,
        )
        ids, cache = made.sequences[0].tolist(), made.past_key_values
        waits.append([after - before for before, after in pairwise(clock.times)])
    print(json.dumps({"ids": ids, "waits": waits}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--model", help="another model's name or folder")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--alone", action="store_true", help="only with lastuse")
    parser.add_argument("--side", help="run one side in this process")
    options = parser.parse_args()
    if options.side:
        run_here(options)
        return
    found = []
    for side in ["lastuse"] if options.alone else ["lastuse", "eager"]:
        watched = watch([sys.executable, "-Wignore::FutureWarning", *sys.argv, "--side", side])
        ids, waits = json.loads(watched.output.splitlines()[-1]).values()
        found.append(ids)
        print(f"{side}: {len(ids)} tokens, peak {watched.peak:.0f} MiB, {sum(map(sum, waits)):.1f} s")
        print("  each prompt, s:", *(f"{turn[0]:.1f}" for turn in waits))
        print("  each reply's slowest token, s:", *(f"{max(turn[1:]):.2f}" for turn in waits))
        print(f"  the last token: {waits[-1][-1]:.2f} s", watched.errors[-2000:], sep="\n", flush=True)
    if len(found) == 2:
        print("the tokens are", "the same" if found[0] == found[1] else "different")


if __name__ == "__main__":
    main()
