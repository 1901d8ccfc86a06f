"""Whole jobs, each as a user would write it, with `memory=` or in eager with resident float32 weights.

A job is a function of the limit, which is None for eager. It returns its phases: functions that are called
in turn, round after round, and give tokens or losses that both sides should agree on.
"""

from functools import partial
from pydoc_data.topics import topics

import checkpoints
import torch
import transformers
import workloads

import lastuse

GREEDY = {"do_sample": False, "return_dict_in_generate": True, "pad_token_id": 0}
plans = []  # objects whose `plan` is the side's last


def loaded(name, memory, cls=transformers.AutoModelForCausalLM, **options):
    name = checkpoints.folder_of(name) if name in checkpoints.CONFIGS else name
    load = cls.from_pretrained if memory in (None, "offload") else partial(lastuse.from_pretrained, cls=cls)
    if memory == "offload":
        options |= {"device_map": {"": "disk"}, "offload_folder": checkpoints.HOME / "offload"}
    model = load(name, dtype=torch.float32, **options)
    torch.manual_seed(0)
    return model


def applied(model, memory):
    if memory not in (None, "offload"):
        plans.append(lastuse.apply(model, memory=memory))
    return model


def generation(name, length, count, memory):
    """A prompt with its first token, and then `count` more."""
    model, state = applied(loaded(name, memory), memory), {}
    ids = workloads.tokens(model, 1, length)

    def prompt():
        state.clear()
        state.update(model.generate(ids, max_new_tokens=1, **GREEDY))
        return state["sequences"][0, length:].tolist()

    def tokens():
        amount = {"max_new_tokens": count, "min_new_tokens": count}
        made = model.generate(state.pop("sequences"), **state, **amount, **GREEDY)  # the rest is the cache
        return made.sequences[0, length:].tolist()

    return {"prompt": prompt, f"{count} tokens": tokens}


def chat(memory):
    """Four turns, with prompts that grow from about 40 to 350 tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(workloads.SMOL)
    model = applied(loaded(workloads.SMOL, memory), memory)
    pipeline, words = (
        transformers.pipeline("text-generation", model, tokenizer=tokenizer),
        topics["while"].split(),
    )

    def turns():
        messages = []
        for length in (8, 50, 50, 50):
            messages.append({"role": "user", "content": "Explain: " + " ".join(words[:length])})
            streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
            options = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False, "streamer": streamer}
            messages = pipeline(messages, **options)[0]["generated_text"]
        return [message["content"] for message in messages[1::2]]

    return {"4 turns": turns}


def training(model, shape, memory):
    """AdamW with clipping, on a new batch at each step."""
    optimizer = torch.optim.AdamW([item for item in model.train().parameters() if item.requires_grad], 1e-4)
    batches = torch.Generator().manual_seed(0)

    def eager(ids):
        loss = workloads.language_loss(model, ids)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    step = eager
    if memory is not None:
        options = {"optimizer": optimizer, "clip_grad_norm": 1.0, "memory": memory}
        plans.append(step := lastuse.train_step(model, loss=workloads.language_loss, **options))
    return {"step": lambda: [step(torch.randint(model.config.vocab_size, shape, generator=batches)).item()]}


def llama_lora(memory):
    import peft

    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    return training(peft.get_peft_model(loaded("llama-1b", memory), config), (1, 512), memory)


def gpt2_full(memory):
    checkpointing, memory = (True, None) if memory == "checkpointing" else (False, memory)
    model = loaded("openai-community/gpt2", memory, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    if checkpointing:
        model.gradient_checkpointing_enable()
    return training(model, (2, 512), memory)


def llama_full(memory):
    return training(loaded("llama-1b", memory), (1, 256), memory)


def encoder_decoder(memory):
    model = applied(loaded("google/flan-t5-base", memory, transformers.AutoModelForSeq2SeqLM), memory)
    ids, amount = workloads.tokens(model, 2, 256), {"max_new_tokens": 16, "min_new_tokens": 16}
    return {"generate": lambda: model.generate(ids, **amount, **GREEDY).sequences.flatten().tolist()}


def vision(memory):
    kind = transformers.AutoModelForImageClassification
    model, images = (
        applied(loaded("google/vit-base-patch16-224", memory, kind), memory),
        torch.randn(8, 3, 224, 224),
    )
    return {"8 images": torch.no_grad()(lambda: model(images).logits.argmax(1).tolist())}


def plain_module(memory):
    """Sixteen layers of 64 MiB, from a file that `torch.save` wrote."""
    with torch.device("meta"):
        model = torch.nn.Sequential(
            *(f for _ in range(16) for f in (torch.nn.Linear(4096, 4096), torch.nn.Tanh()))
        )
    torch.manual_seed(0)
    rows, path = torch.randn(256, 4096), checkpoints.saved_state(model)
    if memory is None:
        model.load_state_dict(torch.load(path), assign=True)
    else:
        applied(lastuse.map_weights(model, path), memory)
    return {"256 rows": torch.no_grad()(lambda: model(rows).argmax(1).tolist())}


# Each with the limit that it is measured at.
JOBS = {
    "llama-1b": (partial(generation, "llama-1b", 512, 8), "640MiB"),
    "chat": (chat, "600MiB"),
    "llama-7b": (partial(generation, "llama-7b", 64, 2), "768MiB"),
    "mixture": (partial(generation, "mixture", 128, 8), "640MiB"),
    "encoder-decoder": (encoder_decoder, "600MiB"),
    "vision": (vision, "560MiB"),
    "plain-module": (plain_module, "560MiB"),
    "llama-1b-lora": (llama_lora, "768MiB"),
    "gpt2-full": (gpt2_full, "768MiB"),
    "llama-1b-full": (llama_full, "1GiB"),
}
