"""Jobs whose calls keep changing, beside the same job without lastuse, with compiling included.

    python benchmarks/varied.py [JOB ...] [--memory SIZE] [--alone]

Each side runs once in a new process that is watched from outside, with no plans on disk. The side without
lastuse trains with its library's gradient checkpointing. `unet` takes that side's peak as its limit.
The jobs without a limit are timed from their third second on, over the same calls on both sides.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from bisect import bisect_left
from functools import partial
from pydoc_data.topics import topics

from watching import watch

SMOL, LARGER_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
WARM_UP_SECONDS = 3


class Side:
    """One run of a job: with lastuse if it `is_planned`, and when each of its steps ended."""

    def __init__(self, is_planned, memory):
        self.is_planned, self.memory = is_planned, memory
        self.ends, self.results, self._began = [], [], 0.0

    def language_model(self, name, dtype):
        import torch
        import transformers

        import lastuse

        load = lastuse.from_pretrained if self.memory else transformers.AutoModelForCausalLM.from_pretrained
        return load(name, dtype=getattr(torch, dtype))

    def start(self, *models, **options):
        import lastuse

        self._began = time.perf_counter()
        for model in models if self.is_planned else ():
            lastuse.apply(model, memory=self.memory, **options)

    def step(self, *results):
        self.ends.append(time.perf_counter() - self._began)
        self.results += results


def texts(tokenizer, count, shortest, longest, seed=0):
    """Passages of Python's reference manual."""
    lengths = random.Random(seed)
    tokens = tokenizer(" ".join(" ".join(topics.values()).split())[:200_000], verbose=False).input_ids
    starts = [lengths.randrange(len(tokens) - longest) for _ in range(count)]
    return [tokenizer.decode(tokens[at : at + lengths.randint(shortest, longest)]) for at in starts]


def with_trl(side, method, steps, rows, settings, **options):
    import datasets
    import peft
    import transformers
    import trl

    class Steps(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                side.step(logs["loss"])

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    args = getattr(trl, f"{method}Config")(
        tempfile.gettempdir(),
        max_steps=steps,
        gradient_checkpointing=not side.is_planned,
        **{"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1, **settings},
    )
    transformers.set_seed(0)
    trainer = getattr(trl, f"{method}Trainer")(
        side.language_model(SMOL, "bfloat16"),
        args=args,
        train_dataset=datasets.Dataset.from_dict(rows(partial(texts, tokenizer))),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
        callbacks=[Steps()],
        **options,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    side.start(trainer.model, train=True)
    trainer.train()


def sft(side):
    """40 steps of two texts of 30 to 400 tokens."""
    with_trl(side, "SFT", 40, lambda texts: {"text": texts(80, 30, 400)}, {"per_device_train_batch_size": 2})


def dpo(side):
    """20 steps of two prompts of 10 to 60 tokens, each with two replies of 20 to 140."""

    def rows(texts):
        return {
            "prompt": texts(40, 10, 60),
            "chosen": texts(40, 20, 140, 1),
            "rejected": texts(40, 20, 140, 2),
        }

    with_trl(side, "DPO", 20, rows, {"per_device_train_batch_size": 2})


def grpo(side):
    """20 steps of four replies of up to 32 tokens to a prompt of 10 to 100."""

    def brevity(completions, **_):
        return [-len(text) / 100 for text in completions]

    settings = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 32}
    with_trl(side, "GRPO", 20, lambda texts: {"prompt": texts(20, 10, 100)}, settings, reward_funcs=brevity)


def unet(side):
    """40 steps of LoRA on a UNet with random weights, each on two latents of 24 to 64 by 24 to 64."""
    import diffusers
    import peft
    import torch

    torch.manual_seed(0)
    model = diffusers.UNet2DConditionModel(block_out_channels=(64, 128, 256, 256), cross_attention_dim=256)
    model.requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=8, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    if not side.is_planned:
        model.enable_gradient_checkpointing()
    optimizer = torch.optim.AdamW([item for item in model.parameters() if item.requires_grad], 1e-4)
    sizes = random.Random(0)
    side.start(model.train(), train=True)
    for _ in range(40):
        latents, noise = torch.randn(2, 2, 4, 8 * sizes.randint(3, 8), 8 * sizes.randint(3, 8))
        predicted = model(latents + noise, torch.randint(1000, (2,)), torch.randn(2, 77, 256)).sample
        loss = torch.nn.functional.mse_loss(predicted, noise)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        side.step(loss.item())


def trees(side):
    """Ten passes of training over 200 trees of 10 to 49 words."""
    import torch
    from torch import nn

    class Recursive(nn.Module):
        def __init__(self):
            super().__init__()
            self.word, self.join, self.score = nn.Linear(300, 150), nn.Linear(300, 150), nn.Linear(150, 1)

        def encode(self, tree):
            if isinstance(tree, tuple):
                return self.join(torch.cat([self.encode(child) for child in tree], 1)).tanh()
            return self.word(tree)

        def forward(self, tree):
            return self.score(self.encode(tree)).square().sum()

    def grow(words):
        if words == 1:
            return torch.randn(1, 300)
        return grow(left := shapes.randrange(1, words)), grow(words - left)

    torch.manual_seed(0)
    model, shapes = Recursive(), random.Random(0)
    forest, optimizer = (
        [grow(shapes.randrange(10, 50)) for _ in range(200)],
        torch.optim.SGD(model.parameters()),
    )
    side.start(model, train=True)
    for tree in 10 * forest:
        (loss := model(tree)).backward()
        optimizer.step()
        optimizer.zero_grad()
        side.step(loss.item())


def replies(side, model, others=(), **options):
    """Twelve greedy replies of 48 tokens, to passages of 30 to 200."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    side.start(model, *others)
    for text in texts(tokenizer, 12, 30, 200):
        message = [{"role": "user", "content": f"Repeat this text, and mend its punctuation: {text}"}]
        inputs = tokenizer.apply_chat_template(message, add_generation_prompt=True, return_tensors="pt")
        side.step(*model.generate(**inputs, max_new_tokens=48, do_sample=False, **options)[0].tolist())


def lookup(side):
    replies(side, side.language_model(SMOL, "float32"), prompt_lookup_num_tokens=10)


def assisted(side):
    assistant = side.language_model(SMOL, "float32")
    replies(side, side.language_model(LARGER_SMOL, "float32"), [assistant], assistant_model=assistant)


PEAK_WITHOUT = "the peak without lastuse"
LIMITS = {
    sft: "900MiB",
    dpo: "1GiB",
    grpo: "1GiB",
    unet: PEAK_WITHOUT,
    trees: None,
    lookup: None,
    assisted: None,
}
JOBS = {job.__name__: job for job in LIMITS}


def run_here(name, is_planned, memory):
    from lastuse.support.progress import waited_seconds

    JOBS[name](side := Side(is_planned, memory))
    print(json.dumps({"ends": side.ends, "results": side.results, "compiling": waited_seconds()}))


def run(name, *options):
    with tempfile.TemporaryDirectory() as plans:
        command = [sys.executable, __file__, name, *options]
        watched = watch(command, env={**os.environ, "LASTUSE_PLAN_CACHE": plans})
    told = [line for line in watched.errors.splitlines() if "lastuse" in line]
    return {**json.loads(watched.output.splitlines()[-1]), "peak": watched.peak, "told": told}


def compare(name, memory, alone):
    plain = None if alone else run(name, "--side", "plain")
    memory = memory or LIMITS[JOBS[name]]
    memory = f"{plain['peak']:.0f}MiB" if memory == PEAK_WITHOUT else memory
    planned = run(name, "--side", "planned", *(["--memory", memory] if memory else []))
    ends = planned["ends"]
    print(f"{name} under {memory}: peak {planned['peak']:.0f} MiB, {ends[-1]:.1f} s", end="")
    print(f", of which {planned['compiling']:.1f} s compiling", *planned["told"], sep="\n  ")
    if plain:
        others = plain["ends"]
        ratio = f"{ends[-1] / others[-1]:.2f} in all"
        if memory is None and (first := bisect_left(ends, WARM_UP_SECONDS)) < len(ends) - 1:
            ratio += f", {(ends[-1] - ends[first]) / (others[-1] - others[first]):.2f} after the warm-up"
        pairs = list(zip(planned["results"], plain["results"], strict=False))
        error = max(abs(one - other) for one, other in pairs) / max(abs(other) for _, other in pairs)
        print(f"  without: peak {plain['peak']:.0f} MiB, {others[-1]:.1f} s; time {ratio}; error {error:.0e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--memory")
    parser.add_argument("--alone", action="store_true", help="only with lastuse")
    parser.add_argument("--side", choices=["plain", "planned"], help="run one side in this process")
    options = parser.parse_args()
    for name in options.jobs:
        if options.side:
            run_here(name, options.side == "planned", options.memory)
        else:
            compare(name, options.memory, options.alone)


if __name__ == "__main__":
    main()
