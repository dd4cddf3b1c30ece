"""Wrote the trainers' checkpoints, under `torchrun --nproc-per-node 2` with a released version on the path.

Version 0.1 (commit 83d3bd4) wrote v1/trainer. Version 0.2 (commit 10aec52) wrote v2/trainer, and v2/trainer_step_tokens
with `step_tokens=400`. Each folder is checkpoint-2, without its random states and arguments. Its unbroken.json lists
both ranks' records.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from accelerate_ext import BucketTrainer, PadCollator


def build(folder, **options):
    generator = np.random.default_rng(0)
    texts = [generator.integers(4, 64, size).tolist() for size in generator.integers(3, 31, 60)]
    rows = [{"input_ids": [index + 4, *ids[1:]], "labels": ids} for index, ids in enumerate(texts)]
    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))
    args = TrainingArguments(
        folder,
        use_cpu=True,
        disable_tqdm=True,
        optim="sgd",
        max_grad_norm=0,
        learning_rate=0.1,
        num_train_epochs=2,
        logging_steps=1,
        save_steps=2,
        gradient_accumulation_steps=1 if "step_tokens" in options else 2,
    )
    options = {"lengths": [len(ids) for ids in texts], "max_tokens": 64, **options}
    return BucketTrainer(model, args, PadCollator(), rows, **options)


if __name__ == "__main__":
    trainer = build("output", **({"step_tokens": int(sys.argv[1])} if sys.argv[1:] else {}))
    steps = {}

    def record(module, args, inputs):
        if not getattr(trainer.callback_handler.train_dataloader, "filler", False):
            steps.setdefault(trainer.state.global_step, []).extend((inputs["input_ids"][:, 0] - 4).tolist())

    trainer.model.register_forward_pre_hook(record, with_kwargs=True)
    trainer.train()
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "loss" in entry]
    report = json.dumps({"steps": list(steps.values()), "rates": rates})
    Path(f"rank{trainer.args.process_index}.json").write_text(report, encoding="utf-8")
