"""Wrote v1/trainer, under `torchrun --nproc-per-node 2` with version 0.1 (commit 83d3bd4) on the path.

That folder is checkpoint-2, without its random states and arguments. unbroken.json lists both ranks' records.
"""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from accelerate_ext import BucketTrainer, PadCollator


def build(folder):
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
        gradient_accumulation_steps=2,
    )
    return BucketTrainer(model, args, PadCollator(), rows, lengths=[len(ids) for ids in texts], max_tokens=64)


if __name__ == "__main__":
    trainer, steps = build("output"), {}

    def record(module, args, inputs):
        steps.setdefault(trainer.state.global_step, []).extend((inputs["input_ids"][:, 0] - 4).tolist())

    trainer.model.register_forward_pre_hook(record, with_kwargs=True)
    trainer.train()
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "loss" in entry]
    report = json.dumps({"steps": list(steps.values()), "rates": rates})
    Path(f"rank{trainer.args.process_index}.json").write_text(report, encoding="utf-8")
