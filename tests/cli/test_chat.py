"""`lastuse chat`, and the conversation behind it."""

import re
import signal
import subprocess
import sys
import threading

import hf_support
import pytest
import transformers
from memory_support import on_linux

from lastuse import UsageError
from lastuse.integrations.conversation import Conversation, open_chat_model

pytestmark = on_linux
TURNS = ["Hello there", "And then", "Why"]
SUMMARY = re.compile(r"lastuse: (\d+) tokens at [\d.]+ tokens/s, peak [\d.]+ MiB.*")


def eager_replies(folder, turns):
    """Each from the whole conversation, with no cache kept."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(folder), []
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        made = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(made, skip_special_tokens=True)})
    return [message["content"] for message in messages[1::2]]


def converse(folder, turns, assistant=None):
    """The replies, and the number of tokens that the model read at the first call of each."""
    main = open_chat_model(str(folder), None, None)
    conversation = Conversation(main, assistant and open_chat_model(str(assistant), None, None))
    prepare, lengths, replies, firsts = main.model.prepare_inputs_for_generation, [], [], []

    def watched(*args, **kwargs):
        inputs = prepare(*args, **kwargs)
        lengths.append(inputs["input_ids"].shape[1])
        return inputs

    watched.__wrapped__ = prepare
    main.model.prepare_inputs_for_generation = watched
    for turn in turns:
        lengths.clear()
        conversation.reply(turn, threading.Event())
        replies.append(conversation.messages[-1]["content"])
        firsts.append(lengths[0])
    return replies, firsts


def start(*arguments):
    command = [sys.executable, "-m", "lastuse", "chat", *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes)


def test_a_turn_reads_only_its_new_tokens(tmp_path):
    hf_support.save_chat_model(tmp_path)
    replies, read = converse(tmp_path, TURNS)
    assert replies == eager_replies(tmp_path, TURNS)
    assert read[1:] == [len(f"xU{turn}A") for turn in TURNS[1:]]  # with the last token of the reply before


@pytest.mark.parametrize(
    "build", [hf_support.llama, lambda **sizes: hf_support.mistral(sliding_window=8, **sizes)]
)
def test_a_template_that_rewrites_earlier_turns(tmp_path, build):
    template = hf_support.CHAT_TEMPLATE.replace("message.content", "message.content[:4]")
    hf_support.save_chat_model(tmp_path, build, template)
    assert converse(tmp_path, TURNS[:2])[0] == eager_replies(tmp_path, TURNS[:2])


def test_an_assistant_changes_no_reply(tmp_path):
    hf_support.save_chat_model(tmp_path / "large")
    hf_support.save_chat_model(tmp_path / "small", intermediate_size=32)
    replies, _ = converse(tmp_path / "large", TURNS[:2], assistant=tmp_path / "small")
    assert replies == eager_replies(tmp_path / "large", TURNS[:2])


def test_a_full_context_forgets_the_earliest_turns(tmp_path, capsys):
    hf_support.save_chat_model(tmp_path, max_position_embeddings=24)
    replies, _ = converse(tmp_path, TURNS[:2])
    assert replies[1:] == eager_replies(tmp_path, TURNS[1:2])
    assert "forgets the earliest turns" in capsys.readouterr().err
    with pytest.raises(UsageError, match="that message is 42 tokens"):
        converse(tmp_path, ["long" * 10])


def test_what_cannot_chat_is_refused(tmp_path):
    hf_support.t5().save_pretrained(tmp_path / "t5")
    hf_support.gpt2().save_pretrained(tmp_path / "gpt2")
    for name, reason in {"t5": "continues text", "gpt2": "tokenizer", "absent": "cannot open"}.items():
        with pytest.raises(UsageError, match=reason):
            open_chat_model(str(tmp_path / name), None, None)


def test_one_interrupt_ends_the_reply_and_the_next_the_chat(tmp_path):
    hf_support.save_chat_model(tmp_path, reply_tokens=None, max_position_embeddings=100_000)
    with start(tmp_path, "--memory", "2GiB") as process:
        try:
            for turn in TURNS[:2]:
                print(turn, file=process.stdin, flush=True)
                assert process.stdout.read(3)
                process.send_signal(signal.SIGINT)
                assert process.stdout.readline().endswith("\n")
                assert next(filter(None, map(SUMMARY.search, process.stderr)))
            process.send_signal(signal.SIGINT)
            assert process.wait() == 130 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()
