import hf_support
import peft
import pytest
import torch
import transformers
from memory_support import MIB, on_linux, tight
from torch.testing import assert_close

import lastuse
from lastuse.integrations import Seq2SeqTrainer, Trainer
from lastuse.memory.access import is_in_scratch


def sentences(count):
    generator = torch.Generator().manual_seed(count)
    lengths = torch.randint(5, 40, (count,), generator=generator).tolist()
    return [torch.randint(2, hf_support.VOCABULARY, (length,), generator=generator) for length in lengths]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def make(cls, model, folder, options=(), **arguments):
    kind = (
        transformers.Seq2SeqTrainingArguments if "Seq2Seq" in cls.__name__ else transformers.TrainingArguments
    )
    usual = {
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    args = kind(folder, use_cpu=True, disable_tqdm=True, **usual | arguments)
    trainer = cls(model, args, padded, sentences(42), sentences(11), **dict(options))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logged(trainer, **options):
    trainer.train(**options)
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss")
    return [{key: entry[key] for key in keys if key in entry} for entry in trainer.state.log_history]


def test_twenty_steps_log_the_originals_figures_and_resume(tmp_path):
    arguments = {"max_steps": 20, "gradient_accumulation_steps": 3, "warmup_steps": 3, "optim": "adamw_torch"}
    arguments |= {"eval_strategy": "steps", "eval_steps": 8, "save_strategy": "steps", "save_steps": 15}
    expected = logged(make(transformers.Trainer, hf_support.gpt2(), tmp_path / "eager", **arguments))
    trainer = make(Trainer, hf_support.gpt2(), tmp_path, {"budget": "800KiB"}, **arguments)
    assert_close(logged(trainer), expected, atol=1e-4, rtol=1e-4)
    assert trainer.plan.peak_bytes <= 800 * 1024 < trainer.plan.eager_bytes
    assert trainer.evaluation_plan.peak_bytes <= 800 * 1024
    resumed = logged(trainer, resume_from_checkpoint=str(tmp_path / "checkpoint-15"))
    assert_close(resumed, expected, atol=1e-4, rtol=1e-4)
    # The first checkpoint writes the model's class and dtype into its configuration.
    assert trainer._lastuse_calls["compute_loss"].differentiator.captures.count <= 2
    assert trainer._lastuse_calls["prediction_step"].dispatcher.captures.count <= 2


@on_linux
def test_under_a_limit_a_checkpoint_is_read_into_scratch_files(tmp_path):
    def model():
        return hf_support.gpt2(n_embd=512)

    arguments = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    eager = make(transformers.Trainer, model(), tmp_path, **arguments)
    expected, folder = logged(eager), tmp_path / "checkpoint-2"
    mapped = lastuse.from_pretrained(tmp_path / "checkpoint-4")
    trainer = make(Trainer, mapped, tmp_path, {"memory": tight() + 64 * MIB}, **arguments)
    trainer.add_callback(Truncating(folder))
    assert_close(logged(trainer, resume_from_checkpoint=str(folder)), expected, atol=1e-3, rtol=1e-3)
    weight = mapped.transformer.h[0].mlp.c_fc.weight
    assert is_in_scratch(weight) and is_in_scratch(trainer.optimizer.state[weight]["exp_avg"])


class Truncating(transformers.TrainerCallback):
    """Empties the checkpoint once it has been read, which kills a process that still maps it."""

    def __init__(self, folder):
        self.folder = folder

    def on_train_begin(self, *args, **kwargs):
        for name in ("optimizer.pt", "model.safetensors"):
            (self.folder / name).write_bytes(b"")


def test_lora_in_bfloat16(tmp_path):
    def train(cls):
        config = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        trainer = make(cls, peft.get_peft_model(hf_support.gpt2(), config), tmp_path, max_steps=4, bf16=True)
        return trainer, logged(trainer)

    trainer, figures = train(Trainer)
    assert_close(figures, train(transformers.Trainer)[1], atol=1e-3, rtol=2e-2)
    assert trainer._lastuse_calls["compute_loss"].differentiator.captures.count == 1


class Regression(torch.nn.Linear):
    def forward(self, input_ids, attention_mask, labels):
        return {"logits": super().forward(input_ids[:, :4].float())}


class Annealed:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = (outputs["logits"] * self.weights).square().mean() / self.temperature()
        return (loss, outputs) if return_outputs else loss

    def temperature(self):
        return 1 + self.state.global_step


def test_what_an_own_loss_reads_from_the_trainer_is_never_stale(tmp_path):
    def train(base):
        torch.manual_seed(0)
        trainer = make(type("Own", (Annealed, base), {}), Regression(4, 2), tmp_path, max_steps=3)
        trainer.weights = torch.tensor([1.0, 2.0])
        figures, first = logged(trainer), trainer.predict(sentences(3))
        trainer.weights = torch.tensor([3.0, 0.0])
        return figures, first.predictions, first.metrics["test_loss"], trainer.evaluate()["eval_loss"]

    assert_close(train(Trainer), train(transformers.Trainer), atol=1e-4, rtol=1e-4)


def test_prediction_by_generation(tmp_path):
    arguments = {"predict_with_generate": True, "generation_max_length": 2}
    trainer = make(Seq2SeqTrainer, hf_support.t5(), tmp_path, **arguments)
    found = trainer.predict(sentences(3))
    expected = make(transformers.Seq2SeqTrainer, hf_support.t5(), tmp_path, **arguments).predict(sentences(3))
    assert_close(found.predictions, expected.predictions)
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-4)
    assert trainer.evaluation_plan is not None


@pytest.mark.parametrize("option", [{"torch_compile": True}, {"neftune_noise_alpha": 5.0}])
def test_what_is_not_supported_is_refused_by_name(tmp_path, monkeypatch, option):
    monkeypatch.setattr("os.environ", {})  # the arguments leave their settings there
    with pytest.raises(lastuse.Error, match=next(iter(option))):
        make(Trainer, hf_support.gpt2(), tmp_path, **option)


class OwnSteps:
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.accelerator.backward(loss := model(**inputs).loss)
        return loss.detach()

    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
        with torch.no_grad():
            return model(**inputs).loss, None, None


def test_steps_that_do_not_call_the_inherited_ones_run_planned(tmp_path):
    def train(base):
        trainer = make(type("Own", (OwnSteps, base), {}), hf_support.gpt2(), tmp_path, max_steps=2)
        return trainer, (logged(trainer), trainer.evaluate(sentences(3))["eval_loss"])

    trainer, figures = train(Trainer)
    assert_close(figures, train(transformers.Trainer)[1], atol=1e-4, rtol=1e-4)
    assert trainer.plan.breakdown["gradients"]
    assert trainer.evaluation_plan is not None


def test_logits_are_preprocessed_before_they_are_ever_whole(tmp_path):
    def predict(cls, **options):
        options["preprocess_logits_for_metrics"] = lambda logits, labels: logits.argmax(-1)
        model = hf_support.gpt2(vocab_size=4096, use_cache=False)
        return make(cls, model, tmp_path, options).predict(sentences(4)).predictions

    assert_close(predict(Trainer, budget="400KiB"), predict(transformers.Trainer))


def test_a_scaler_unscales_and_skips_before_any_update(tmp_path):
    arguments = {"max_steps": 5, "optim": "sgd", "max_grad_norm": 0}

    def train(base):
        torch.manual_seed(0)
        trainer = make(type("Own", (Annealed, base), {}), Regression(4, 2), tmp_path, **arguments)
        trainer.weights, trainer.temperature = torch.ones(2), lambda: 1
        trainer.accelerator.scaler = scaler = torch.amp.GradScaler("cpu", 2.0**124, backoff_factor=2.0**-8)
        trainer.train()
        assert 2.0**84 < scaler.get_scale() < 2.0**124
        return list(trainer.model.parameters())

    assert_close(train(Trainer), train(transformers.Trainer))
