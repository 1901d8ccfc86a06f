"""What `gpu.py` measures: models built from configurations, and each way to run them. One case a process.

    python benchmarks/gpu_cases.py CASE SIDE... [--simulated] [--card SIZE] [--halvings N]

A case is halved until eager fits on the card, and every side is compared with eager at that size. Prints one
line of JSON for the size, and one for each side as soon as it is measured.
"""

import argparse
import gc
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

import lastuse
from lastuse.memory.access import pins_of
from lastuse.support.units import parse_bytes

ROUNDS = 5
SHARE = 5  # the budgeted plan gets eager's working memory divided by this
EAGER_SHARE = 0.8  # of the card, in which eager must fit, so that the other sides have some room
MOST_HALVINGS = 10
LASTUSE_SIDES = ("default", "budget", "memory")


class Case(NamedTuple):
    """`build(small, halvings)` gives a model on the current device and its keyword arguments.

    It may also give a twin of the model, which lastuse's sides take. Those must then come last.
    """

    build: Callable
    trains: bool = False
    autocast: bool = False


def transformers():
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers


def halved(halvings, *sizes):
    """Each size comes with its least. The first is halved until it is there, and then the next."""
    found = []
    for size, least in sizes:
        while halvings and size >= 2 * least:
            size, halvings = size // 2, halvings - 1
        found.append(size)
    return found


def llama(small, halvings, shape, **arguments):
    """The sizes of Llama 3.2 1B, in bfloat16."""
    width, layers, words, heads = (128, 2, 2000, 8) if small else (2048, 16, 128256, 32)
    *shape, layers = halved(halvings, (shape[0], 1), (shape[1], 512), (layers, 2))
    config = transformers().LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        max_position_embeddings=shape[1],
        tie_word_embeddings=True,
    )
    ids = torch.randint(words, (shape[0], shape[1] // 32) if small else shape)
    model = transformers().AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model, {"input_ids": ids, "use_cache": False, **(arguments or {"labels": ids})}


def lora_on_4_bits(small, halvings):
    """The Llama from one checkpoint in NF4, twice: with bitsandbytes' layers, and as lastuse opens it."""
    import bitsandbytes
    import peft

    model, inputs = llama(small, halvings, shape=(4, 2048))
    tensors = {key: item.cpu() for key, item in model.state_dict().items() if key != "lm_head.weight"}
    layers = [
        path for path, item in model.model.named_modules(prefix="model") if type(item) is torch.nn.Linear
    ]
    for path in layers:
        weight = model.get_submodule(path).weight.detach()
        packed, state = bitsandbytes.functional.quantize_4bit(
            weight, compress_statistics=True, quant_type="nf4"
        )
        parts = state.as_dict(packed=True)
        tensors |= {f"{path}.weight.{key}": item.cpu().clone() for key, item in parts.items()}
        tensors[f"{path}.weight"] = packed.cpu()
        new = bitsandbytes.nn.Linear4bit(
            *weight.shape[::-1], False, weight.dtype, quant_type="nf4", device="meta"
        )
        new.weight = bitsandbytes.nn.Params4bit.from_prequantized(packed, parts, device="cuda", module=new)
        model.set_submodule(path, new)
    with tempfile.TemporaryDirectory() as folder, torch.device("cpu"):  # the model keeps its file open
        save_file(tensors, Path(folder, "model.safetensors"))
        settings = {"architectures": [type(model).__name__], "quantization_config": {"load_in_4bit": True}}
        Path(folder, "config.json").write_text(json.dumps(model.config.to_dict() | settings))
        encoded = lastuse.from_pretrained(folder, device="cuda", dtype=torch.bfloat16)
    model.is_loaded_in_4bit = True  # by which peft chooses its layers for bitsandbytes
    options = {"r": 16, "target_modules": "all-linear", "init_lora_weights": False}
    model, encoded = (peft.get_peft_model(item, peft.LoraConfig(**options)) for item in (model, encoded))
    peft.set_peft_model_state_dict(encoded, peft.get_peft_model_state_dict(model))
    return model, inputs, encoded


def gpt2(small, halvings):
    """With its dropout."""
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 2000} if small else {}
    model = transformers().GPT2LMHeadModel(transformers().GPT2Config(**sizes))
    batch, length = (4, 64) if small else (16, 1024)
    ids = torch.randint(model.config.vocab_size, halved(halvings, (batch, 1), (length, 64)))
    return model, {"input_ids": ids, "labels": ids, "use_cache": False}


def bert(small, halvings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    model = transformers().BertForSequenceClassification(transformers().BertConfig(**sizes if small else {}))
    batch, length = (16, 64) if small else (256, 512)
    ids = torch.randint(model.config.vocab_size, halved(halvings, (batch, 2), (length, 64)))
    mask = torch.ones_like(ids)
    mask[::2, ids.size(1) // 2 :] = 0
    return model.half(), {"input_ids": ids, "attention_mask": mask}


def resnet50(small, halvings):
    sizes = {"embedding_size": 8, "hidden_sizes": [32, 64], "depths": [1, 1]} if small else {}
    model = transformers().ResNetForImageClassification(transformers().ResNetConfig(num_labels=1000, **sizes))
    batch, side = (8, 48) if small else (128, 224)
    images = torch.randn(*halved(halvings, (batch, 2)), 3, side, side)
    return model, {"pixel_values": images, "labels": torch.randint(1000, images.shape[:1])}


CASES = {
    "llama-1b-train": Case(partial(llama, shape=(8, 2048)), trains=True),
    "llama-1b-prefill": Case(partial(llama, shape=(2, 8192), logits_to_keep=1)),
    "gpt2-train": Case(gpt2, trains=True, autocast=True),
    "bert-padded": Case(bert),
    "resnet50-train": Case(resnet50, trains=True, autocast=True),
}
if find_spec("bitsandbytes") and find_spec("peft"):
    CASES["llama-1b-qlora"] = Case(lora_on_4_bits, trains=True)


def sample(tensor):
    """About a thousand elements from all over it, on the host."""
    return tensor.flatten()[:: tensor.numel() // 1000 | 1].cpu().float()


class Runner:
    """The sides of one case. Each gives a function that makes one call and returns a tensor to compare."""

    def __init__(self, case, small, halvings):
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model, self.inputs, *self.twins = case.build(small, halvings)
        self.model.train(case.trains)
        self.case, self.planned, self.eager_bytes, self.expected = case, None, None, {}

    def autocast(self):
        return torch.autocast("cuda", torch.bfloat16, enabled=self.case.autocast)

    def called(self, model):
        def call():
            with self.autocast(), torch.set_grad_enabled(self.case.trains):
                result = model(**self.inputs)[0]
            if self.case.trains:
                result.backward()
            return result.detach()

        return call

    def with_lastuse(self, **options):
        self.planned = (lastuse.train_step if self.case.trains else lastuse.compile)(self.model, **options)

        def call():
            with self.autocast():
                result = self.planned(**self.inputs)
            return result if self.case.trains else result[0]

        return call

    @contextmanager
    def side(self, name):
        self.planned = None
        if name == "checkpointing":
            self.model.gradient_checkpointing_enable()
            try:
                yield self.called(self.model)
            finally:
                self.model.gradient_checkpointing_disable()
                self.model.disable_input_require_grads()
        elif name in ("eager", "inductor"):
            yield self.called(torch.compile(self.model) if name == "inductor" else self.model)
        elif name == "budget":
            yield self.within("budget", self.budget())
        elif name == "memory":  # room for half of the weights, beside the budget
            yield self.within("memory", self.with_half_of_the_weights() + self.budget())
        else:
            yield self.with_lastuse()

    def with_half_of_the_weights(self):
        """What the device would then hold. A weight that is in its file counts as its pin."""
        pins = [pin for item in self.model.parameters() for pin in pins_of(item)]
        weights = sum(item.nbytes for item in self.model.parameters() if not pins_of(item))
        absent = sum(pin.pin_bytes for pin in pins if not pin.is_pinned)
        return torch.cuda.memory_allocated() + absent - (weights + sum(pin.pin_bytes for pin in pins)) // 2

    def budget(self):
        return self.eager_bytes // SHARE

    def within(self, option, size):
        """At that size, or else at the smallest that works."""
        try:
            (call := self.with_lastuse(**{option: size}))()
        except lastuse.BudgetError as error:
            call = self.with_lastuse(**{option: (size := error.smallest)})
        self.asked = {option: size}
        return call

    def timed(self, call):
        self.model.zero_grad()
        torch.manual_seed(0)
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = call()
        torch.cuda.synchronize()
        return result, time.perf_counter() - start

    def measure(self, name, rounds):
        if self.twins and name in LASTUSE_SIDES:
            self.model = self.twins.pop().train(self.case.trains)  # for good, so that the other is freed
            gc.collect()
        self.model.zero_grad()  # of the side before, which `memory` would count
        self.asked, start = {}, time.perf_counter()
        with self.side(name) as call:
            self.timed(call)
            first_seconds = time.perf_counter() - start
            self.model.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            times = [self.timed(call)[1] for _ in range(rounds)]
            result = self.timed(call)[0].float().cpu()
        working_bytes = torch.cuda.max_memory_allocated() - before
        figures = {
            **self.asked,
            "max_memory_allocated": torch.cuda.max_memory_allocated(),
            "max_memory_reserved": torch.cuda.max_memory_reserved(),
            "working_bytes": working_bytes,
            "seconds": statistics.median(times),
            "first_call_seconds": first_seconds,
        }
        found = {"relative_error": result}
        if self.case.trains:
            found["gradient_error"] = torch.cat(
                [sample(item.grad) for item in self.model.parameters() if item.requires_grad]
            )
        if name == "eager":
            self.eager_bytes, self.expected = working_bytes, found
        else:
            for key, expected in self.expected.items():
                figures[key] = float((found[key] - expected).norm() / expected.norm())
        if self.planned is not None:
            figures["planned_bytes"] = self.planned.plan.peak_bytes
        return figures


def allow(card_bytes):
    torch.cuda.set_per_process_memory_fraction(min(card_bytes / torch.cuda.mem_get_info()[1], 1.0))


def fitted(case, small, first_halvings, rounds):
    """The runner of the largest size at which eager fits, how often that is halved, and eager's figures."""
    for halvings in range(first_halvings, MOST_HALVINGS + 1):
        with suppress(torch.OutOfMemoryError):
            runner = Runner(case, small, halvings)
            return runner, halvings, runner.measure("eager", rounds)
        runner = None
        gc.collect()
        torch.cuda.empty_cache()
    raise SystemExit("eager does not fit on this card at the smallest size")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("sides", nargs="+")
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--card", help="use no more of the GPU than this")
    parser.add_argument("--halvings", type=int, default=0, help="of the first size to try")
    options = parser.parse_args()
    if options.simulated:
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        import simulated_gpu

        simulated_gpu.install()
    rounds, card_bytes = 1 if options.simulated else ROUNDS, torch.cuda.mem_get_info()[0]
    if options.card:
        card_bytes = min(card_bytes, parse_bytes(options.card, "--card"))
    allow(EAGER_SHARE * card_bytes)
    runner, halvings, eager = fitted(CASES[options.case], options.simulated, options.halvings, rounds)
    allow(card_bytes)
    shapes = {name: list(item.shape) for name, item in runner.inputs.items() if torch.is_tensor(item)}
    weights = sum(item.numel() for item in runner.model.parameters())
    print(json.dumps({"size": {"halvings": halvings, "weights": weights, **shapes}}), flush=True)
    for side in options.sides:
        try:
            figures = eager if side == "eager" else runner.measure(side, rounds)
        except Exception as error:  # such as running out of memory, which the next side may not
            figures = {"error": f"{type(error).__name__}: {error}"[:2000]}
        print(json.dumps({side: figures}), flush=True)


if __name__ == "__main__":
    main()
