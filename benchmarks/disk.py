"""Jobs whose files are kept out of the page cache, beside the disk's own time and the same jobs with it.

    python benchmarks/disk.py JOB [LIMIT] [--model NAME] [--dtype D] [--rounds N] [--direct]

Each side has a process of its own. The first round compiles and is not timed; meanwhile the files' pages in
the page cache are counted from outside, and again in a last round. The disk's time is that of the bytes which
the process read and wrote, at the rate of direct reads that are made between the rounds.
"""

import argparse
import os
import time
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import NamedTuple

import process
from process import MIB

SMOL, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = (
    "Why is the sky blue?",
    "How do I boil an egg?",
    "What is the capital of Australia, and why was it chosen?",
    "Write a Python function that reverses a string.",
    "What is the difference between a virus and a bacterium?",
    "Give me three tips for sleeping better.",
    "Who wrote Pride and Prejudice, and what is it about?",
    "How does compound interest work?",
    "Write a short email that asks for a day off.",
    "What should I see on a weekend in Rome?",
)
FIRST_QUESTIONS = (
    "What is 2 + 2?",
    "Tell me, in a few sentences, how bread is made and why it rises in the oven.",
)
REPLY_TOKENS = 32
LIMITS = {
    "generate": "768MiB",
    "assisted": "1GiB",
    "mixture": "1GiB",
    "llama-1b-lora": "768MiB",
    "gpt2-full": "768MiB",
}


class Round(NamedTuple):
    """One run of one phase."""

    seconds: float
    moved_bytes: int  # to and from the disk
    result: list


def language_model(name, memory, dtype, **options):
    import jobs
    import torch

    import lastuse

    return jobs.applied(lastuse.from_pretrained(name, dtype=getattr(torch, dtype), **options), memory)


def generation(model, length):
    """A prompt, and then one token after another."""
    import torch
    import workloads

    torch.manual_seed(0)
    ids, state = workloads.tokens(model, 1, length), {}

    @torch.no_grad()
    def feed(tokens):
        made = model(tokens, past_key_values=state.pop("cache", None), use_cache=True, logits_to_keep=1)
        state.update(cache=made.past_key_values, token=made.logits.argmax(-1))
        return state["token"].item()

    def prompt():
        state.clear()
        return [feed(ids)]

    return {f"prompt of {length}": prompt, "8 tokens": lambda: [feed(state["token"]) for _ in range(8)]}


def replies(name, memory, dtype):
    """Each round replies greedily to one more question, without an assistant and with one."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model, draft = language_model(name, memory, dtype), language_model(DRAFT, memory, dtype)

    def answer(rounds, **options):
        tokens = []
        for question in next(rounds):
            chat = [{"role": "user", "content": question}]
            given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            made = model.generate(**given, do_sample=False, max_new_tokens=REPLY_TOKENS, **options)
            tokens += made[0, given["input_ids"].size(1) :].tolist()
        return tokens

    rounds = [FIRST_QUESTIONS, *([question] for question in QUESTIONS), FIRST_QUESTIONS[:1]]
    return {
        "alone": partial(answer, cycle(rounds)),
        "assisted": partial(answer, cycle(rounds), assistant_model=draft),
    }


def start(options, setting):
    os.environ["LASTUSE_PAGE_CACHE"] = setting
    import checkpoints

    if options.job == "generate":
        phases = generation(language_model(options.model, options.limit, options.dtype), 512)
    elif options.job == "assisted":
        phases = replies(options.model, options.limit, options.dtype)
    elif options.job == "mixture":
        path = checkpoints.encoded_mixture()
        phases = generation(
            language_model(path.parent, options.limit, options.dtype, gguf_file=path.name), 64
        )
    else:
        return process.start(options.job, options.limit)
    process.phases.update(phases)
    return list(phases)


def moved_bytes():
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["read_bytes"]) + int(counts["write_bytes"])


def run(phase):
    before = moved_bytes()
    seconds, result = process.run(phase)
    return Round(seconds, moved_bytes() - before, result)


def pinned_bytes():
    from lastuse.memory.ledger import HOST_LEDGER

    return HOST_LEDGER.pins.bytes


def files_of(pid):
    """The checkpoints and the scratch files, which have no name, that a process has open."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):  # closed meanwhile
            if str(link.readlink()).endswith(" (deleted)") or link.stat().st_size > 64 * MIB:
                found[link.stat().st_ino] = link
    return list(found.values())


def cached_bytes(pid):
    from lastuse.memory import direct

    total = 0
    for link in files_of(pid):
        with suppress(OSError), link.open("rb") as file:
            total += direct.cached_bytes(file.fileno(), 0, os.fstat(file.fileno()).st_size)
    return total


def most_cached(pid, future):
    """The most bytes of its files that are seen in the page cache until a job is done."""
    most = 0
    while not wait([future], timeout=0.05).done:
        most = max(most, cached_bytes(pid))
    return max(most, cached_bytes(pid))


def disk_rate(pid):
    """The bytes a second of direct reads of 8 MiB, through the process's largest file or 1 GiB of that."""
    from lastuse.memory import direct

    link, pages = max(files_of(pid), key=lambda link: link.stat().st_size), direct.new_pages(8 * MIB)
    pages.fill(0)
    descriptor, starts = (
        os.open(link, os.O_RDONLY | os.O_DIRECT),
        range(0, link.stat().st_size, 8 * MIB)[:128],
    )
    began = time.perf_counter()
    count = sum(os.preadv(descriptor, [pages], start) for start in starts)
    seconds = time.perf_counter() - began
    os.close(descriptor)
    return count / seconds


def timed(side, phase):
    return side.submit(run, phase).result()


def measure(options, setting):
    """Prints one side's figures. Returns each phase's seconds, its disk's seconds, and its results."""
    with process.new_process() as side:
        pid, names = side.submit(os.getpid).result(), side.submit(start, options, setting).result()
        cached = [most_cached(pid, side.submit(run, name)) for name in names]
        rounds, rates = {name: [] for name in names}, []
        for _ in range(options.rounds):
            for name in names:
                rounds[name].append(timed(side, name))
                rates.append(disk_rate(pid))
        cached += [most_cached(pid, side.submit(run, name)) for name in names if setting == "0"]
        (_, text), pinned, rate = (
            side.submit(process.peaks).result(),
            side.submit(pinned_bytes).result(),
            median(rates),
        )
    print(f"LASTUSE_PAGE_CACHE={setting}: {text}")
    print(f"  pinned {pinned / MIB:.0f} MiB; at most {max(cached) / MIB:.0f} MiB in the page cache", end="")
    print(f"; the disk reads {rate / 1e9:.1f} GB/s ({min(rates) / 1e9:.1f} to {max(rates) / 1e9:.1f})")
    found = {}
    for name, own in rounds.items():
        times, moved = sorted(item.seconds for item in own), median(item.moved_bytes for item in own)
        print(f"  {name}: {median(times):.2f} s ({times[0]:.2f} to {times[-1]:.2f})", end="")
        print(
            f" for {len(own[0].result)} results; {moved / MIB:.0f} MiB moved, in {moved / rate:.2f} s",
            flush=True,
        )
        found[name] = median(times), moved / rate, [value for item in own for value in item.result]
    if options.job == "assisted":
        alone, assisted = (len(found[name][2]) / sum(item.seconds for item in rounds[name]) for name in names)
        agreement = process.disagreement(found["assisted"][2], found["alone"][2])
        print(f"  {alone:.2f} tokens a second alone and {assisted:.2f} assisted; tokens {agreement}")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=LIMITS)
    parser.add_argument("limit", nargs="?")
    parser.add_argument("--model", default=SMOL, help="for generate and assisted")
    parser.add_argument("--dtype", default="bfloat16", help="for those and mixture")
    parser.add_argument("--rounds", type=int, help="by default 3, or one for each question")
    parser.add_argument("--direct", action="store_true", help="only without the page cache")
    options = parser.parse_args()
    options.limit = options.limit or LIMITS[options.job]
    options.rounds = options.rounds or (len(QUESTIONS) if options.job == "assisted" else 3)
    direct = measure(options, "0")
    for name, (cached, _, expected) in () if options.direct else measure(options, "1").items():
        seconds, disk, results = direct[name]
        print(
            f"{name}: {seconds / max(disk, cached):.2f} times the larger of the disk's time and the cached",
            end="",
        )
        print(f" time; results {process.disagreement(results, expected)}")


if __name__ == "__main__":
    main()
