"""Twenty steps of GPT-2 in the Trainer under `memory=`, and the last ten again from a checkpoint.

    python benchmarks/resume.py [LIMIT]

Each run has a process of its own, whose peak includes the writing and the reading of checkpoints.
"""

import sys
import tempfile
from pathlib import Path

from process import MIB, new_process

STEPS, LENGTH = 20, 128


def train(folder, memory, checkpoint=None):
    import jobs
    import torch
    import transformers

    import lastuse
    from lastuse.support.available import status_bytes

    model = jobs.loaded("openai-community/gpt2", memory)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2000, (2 * STEPS, LENGTH))]
    saving = {"save_steps": STEPS // 2} if memory and not checkpoint else {"save_strategy": "no"}
    quiet = {"disable_tqdm": True, "use_cpu": True, "logging_steps": 1}
    args = transformers.TrainingArguments(
        folder, max_steps=STEPS, per_device_train_batch_size=2, **saving, **quiet
    )
    if memory is None:
        trainer = transformers.Trainer(model, args, train_dataset=rows)
    else:
        trainer = lastuse.integrations.Trainer(model, args, train_dataset=rows, memory=memory)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(checkpoint)
    return [entry["loss"] for entry in trainer.state.log_history[:-1]], status_bytes("VmHWM")


def main():
    memory, expected = sys.argv[1] if len(sys.argv) > 1 else "768MiB", None
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = str(Path(folder, f"checkpoint-{STEPS // 2}"))
        for name, args in {"eager": [None], "whole": [memory], "resumed": [memory, checkpoint]}.items():
            with new_process() as process:
                losses, peak = process.submit(train, folder, *args).result()
            expected = expected or losses
            gap = max(abs(own - other) for own, other in zip(losses, expected, strict=True))
            print(
                f"{name}: peak {peak // MIB} MiB; loss {losses[0]:.3f} to {losses[-1]:.3f}, within {gap:.0e}"
            )


if __name__ == "__main__":
    main()
