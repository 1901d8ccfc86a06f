"""Hugging Face's trainers, with forward and backward planned inside a budget.

The loss is one differentiable planned call. The original's loop does everything else, so backward,
accumulation, scaling, clipping, schedules, checkpoints and other processes are its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lastuse.compiled.forwards import Forwards, PlannedCall
from lastuse.compiled.group import Group
from lastuse.errors import UsageError
from lastuse.integrations import resuming
from lastuse.integrations.methods import reading
from lastuse.jit.settings import Settings
from lastuse.memory.access import is_in_scratch
from lastuse.memory.gradients import clip_gradients
from lastuse.plan.plan import Plan
from lastuse.support.patching import patched
from lastuse.training.optimizers import innermost
from lastuse.updates.hooks import slice_steps
from lastuse.updates.updater import Updater

# The accelerator counts batches as they pass, but what a loss asks of it is fixed for the whole run.
_FIXED = ("accelerator",)


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with the options of `lastuse.train_step`. See `docs/training.md`."""

    def __init__(
        self,
        *args: Any,
        budget: int | str | None = None,
        memory: int | str | None = None,
        whole: bool = False,
        **kwargs: Any,
    ) -> None:
        self._lastuse_settings = Settings.read(budget, dynamic=True, memory=memory, whole=whole)
        self._lastuse_calls: dict[str, PlannedCall] = {}  # by the name of the method that each plans
        self._lastuse_optimizer: Any = None
        self._lastuse_preprocess: Any = None
        super().__init__(*args, **kwargs)
        _check(self)
        if self._lastuse_settings.is_limited:
            self.accelerator.clip_grad_norm_ = self._clip_within_limit
        # Set on the instance, these surround a subclass's own steps too.
        self.__dict__.update(training_step=self._training_step, prediction_step=self._prediction_step)

    @property
    def plan(self) -> Plan | None:
        """The plan of the last training step."""
        call = self._lastuse_calls.get("compute_loss")
        return call.group.plan if call else None

    @property
    def evaluation_plan(self) -> Plan | None:
        """The plan of the last evaluation step."""
        call = self._lastuse_calls.get("prediction_step")
        return call.group.plan if call else None

    def _training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """A model that is wrapped for several processes is planned inside its wrapper, without the loss."""
        loss = self._planned("compute_loss", self.compute_loss, train=True)
        if (optimizer := innermost(self.optimizer)) not in (None, self._lastuse_optimizer):
            _check(self)
            self._lastuse_optimizer = optimizer
            slice_steps(Updater(optimizer, self._lastuse_settings.budget))
        method = loss if model is self.model else self.compute_loss
        with loss.forwards.installed(), patched(self, "compute_loss", method):
            return type(self).training_step(self, model, *args, **kwargs)

    def _clip_within_limit(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Any:
        accelerator, parameters = self.accelerator, list(parameters)
        if norm_type != 2 or not any(map(is_in_scratch, parameters)):
            return type(accelerator).clip_grad_norm_(accelerator, parameters, max_norm, norm_type)
        accelerator.unscale_gradients()
        return clip_gradients(parameters, max_norm)

    def _prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._planned("prediction_step", self._predict, train=False).forwards.installed():
            return type(self).prediction_step(self, *args, **kwargs)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: Any = None,
        **options: Any,
    ) -> Any:
        """Evaluate a batch as one planned call, which never makes logits that the loop does not collect."""
        generates = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
        planned = self._planned("prediction_step", self._predict, train=False)
        predict = self._predict if generates or model is not self.model else planned
        inputs = dict(self._prepare_inputs(inputs))
        with torch.no_grad():
            return predict(
                model, inputs, prediction_loss_only, ignore_keys, self._lastuse_preprocess, options
            )

    def _predict(
        self, model: nn.Module, inputs: Any, loss_only: bool, ignored: Any, preprocess: Any, options: Any
    ) -> Any:
        loss, logits, labels = super().prediction_step(model, inputs, loss_only, ignored, **options)
        return loss, preprocess(logits, labels) if preprocess and logits is not None else logits, labels

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate, with `preprocess_logits_for_metrics` inside the planned step where that is possible."""
        if type(self).prediction_step is not Trainer.prediction_step or self.args.world_size > 1:
            return super().evaluation_loop(*args, **kwargs)
        with (
            patched(self, "_lastuse_preprocess", self.preprocess_logits_for_metrics),
            patched(self, "preprocess_logits_for_metrics", None),
        ):
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Save the model.

        Saving puts new but equal lists into the configuration, which would cost a capture each time.
        """
        attributes = getattr(getattr(self.model, "config", None), "__dict__", {})
        lists = {name: value for name, value in attributes.items() if isinstance(value, list)}
        super().save_model(*args, **kwargs)
        attributes.update({name: value for name, value in lists.items() if attributes.get(name) == value})

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self._load_within_limit(resume_from_checkpoint, self.model if model is None else model):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self._load_within_limit(self.state.best_model_checkpoint, self.model):
            super()._load_best_model()

    def _load_within_limit(self, folder: str, model: nn.Module) -> bool:
        settings, path = self._lastuse_settings, resuming.weights_file(folder)
        if not settings.is_limited or path is None:
            return False
        self._issue_warnings_after_load(resuming.load_weights(model, path, settings.limit))
        return True

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        load = partial(super()._load_optimizer_and_scheduler, checkpoint)
        if not self._lastuse_settings.is_limited or checkpoint is None:
            load()
        else:
            resuming.load_state(self.model, innermost(self.optimizer), load, self._lastuse_settings.limit)

    def _planned(self, name: str, method: Callable[..., Any], train: bool) -> PlannedCall:
        """The planned form of a method. A new model, as in a search for hyperparameters, gets a new one."""
        known = self._lastuse_calls.get(name)
        if known is None or known.forwards.root.model is not self.model:
            group = Group(replace(self._lastuse_settings, train=train))
            known = self._lastuse_calls[name] = PlannedCall(reading(method, self, name, _FIXED), group, ())
            known.forwards = Forwards(self.model, group)
        return known


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with the same options. Its generation is planned too."""


def _check(trainer: Trainer) -> None:
    args = trainer.args
    unsupported = {
        "deepspeed": trainer.is_deepspeed_enabled,
        "fsdp": trainer.is_fsdp_enabled or args.fsdp,
        "DataParallel over several GPUs": args.n_gpu > 1,
        "torch_compile": args.torch_compile,
        "neftune_noise_alpha": args.neftune_noise_alpha is not None,  # its hook fixes the length of a batch
        "use_liger_kernel": args.use_liger_kernel,
        f"optim={args.optim.value!r}": args.optim.value.endswith(("lomo", "_layerwise")),
    }
    for name, is_asked in unsupported.items():
        if is_asked:
            raise UsageError(
                f"lastuse's Trainer does not support {name}; turn it off, or use transformers' own"
            )
