"""Long runs under one limit: whether the peak stays inside, and whether memory and speed stay level.

    python benchmarks/endurance.py service [--minutes 30] [--memory 700MiB]
    python benchmarks/endurance.py lora [--steps 2000] [--memory 700MiB]

The service has four threads, each of which sends prompts of 8 to 300 tokens to SmolLM2-135M in bfloat16, for
8 new tokens, and to MiniLM. The other job trains LoRA on that SmolLM2, on texts of 8 to 128 tokens. Any
warning or refusal ends the run. It is watched from outside, and reported in six parts.
"""

import argparse
import json
import random
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

from watching import watch

SMOL, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
THREADS, NEW_TOKENS, PARTS = 4, 8, 6


def finished(tokens):
    """One line for each request or step: when it ended, and its tokens."""
    sys.stdout.write(json.dumps([time.monotonic(), tokens]) + "\n")


def service(options):
    import torch

    import lastuse

    language, encoder = lastuse.from_pretrained(SMOL, dtype=torch.bfloat16), lastuse.from_pretrained(MINILM)
    planned = [lastuse.apply(model, memory=options.memory, whole=True) for model in (language, encoder)]
    end = time.monotonic() + 60 * options.minutes

    @torch.no_grad()
    def serve(seed):
        lengths, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        while time.monotonic() < end:
            ids = torch.randint(1000, 30000, (1, lengths.randint(8, 300)), generator=generator)
            mask = torch.ones_like(ids)
            lengthened = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
            reply = language.generate(ids, attention_mask=mask, **lengthened)
            embedding = encoder(ids, attention_mask=mask).last_hidden_state.mean(1)
            assert reply.size(1) == ids.size(1) + NEW_TOKENS and embedding.isfinite().all()
            finished(ids.numel())

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(serve, range(THREADS)))
    assert all(item.plan.memory_bytes for item in planned)


def lora(options):
    import peft
    import torch

    import lastuse

    torch.manual_seed(0)
    adapter = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(lastuse.from_pretrained(SMOL, dtype=torch.bfloat16), adapter).train()
    optimizer = torch.optim.AdamW([item for item in model.parameters() if item.requires_grad], 1e-4)
    lastuse.apply(model, train=True, memory=options.memory, dynamic=True, whole=True)
    lengths = random.Random(0)
    for _ in range(options.steps):
        ids = torch.randint(1000, 30000, (1, lengths.randint(8, 128)))
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite()
        finished(ids.numel())


def report(watched, by_count):
    """The parts have equal times, or with `by_count` equal numbers of steps."""
    done = sorted(map(json.loads, watched.output.splitlines()))
    began, ended = watched.samples[0].at, done[-1][0]
    if by_count:
        ends = [done[len(done) * part // PARTS - 1][0] for part in range(1, PARTS + 1)]
    else:
        ends = [began + (ended - began) * part / PARTS for part in range(1, PARTS + 1)]
    print(f"peak {watched.peak:.0f} MiB; {len(done)} done in {ended - began:.0f} s")
    print("| Until, s | Done | A second | Tokens a second | Mean resident, MiB | Most | Mean anonymous |")
    for start, end in zip([began, *ends], ends, strict=False):
        tokens = [count for at, count in done if start < at <= end]
        samples = [sample for sample in watched.samples if start < sample.at <= end]
        resident = [sample.resident for sample in samples]
        print(
            f"| {end - began:.0f} | {len(tokens)} | {len(tokens) / (end - start):.2f} "
            f"| {sum(tokens) / (end - start):.0f} | {mean(resident):.0f} | {max(resident):.0f} "
            f"| {mean(sample.anonymous for sample in samples):.0f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["service", "lora"])
    parser.add_argument("--memory", default="700MiB")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--watched", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.watched:
        warnings.simplefilter("error", RuntimeWarning)
        {"service": service, "lora": lora}[options.job](options)
    else:
        report(watch([sys.executable, *sys.argv, "--watched"]), by_count=options.job == "lora")


if __name__ == "__main__":
    main()
