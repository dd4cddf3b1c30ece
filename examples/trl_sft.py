"""Fine-tunes a small chat model with TRL and LoRA. `bucketed` is the only change to an ordinary script.

    pip install trl peft
    python examples/trl_sft.py                          # add --examples 32 for a first try on a CPU
    python examples/trl_sft.py --stock                  # without the change: the same steps, with more padding
    torchrun --nproc-per-node 2 examples/trl_sft.py

Stop it and start it again, on any number of processes: it goes on from its last checkpoint.
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

from accelerate_ext import bucketed, print_once
from rankwise.demo import standard_library_texts


def chat_about(function: str) -> dict:
    first_line = function.strip().splitlines()[0]
    return {
        "prompt": [{"role": "user", "content": f"Write this Python function: {first_line}"}],
        "completion": [{"role": "assistant", "content": function}],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--examples", type=int, default=1000)
    parser.add_argument("--output", type=Path, default=Path("checkpoints/trl_sft"))
    parser.add_argument("--stock", action="store_true", help="use SFTTrainer as it is")
    options = parser.parse_args()

    chats = Dataset.from_list([chat_about(function) for function in standard_library_texts(options.examples)])
    data = chats.train_test_split(test_size=0.1, seed=0)
    output = options.output / ("stock" if options.stock else "bucketed")
    has_gpu = torch.cuda.is_available()
    arguments = SFTConfig(
        str(output),
        num_train_epochs=1,
        learning_rate=5e-4,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_steps=5,
        save_total_limit=2,
        use_cpu=not has_gpu,
        bf16=has_gpu,
    )
    trainer_class = SFTTrainer if options.stock else bucketed(SFTTrainer)
    trainer = trainer_class(
        options.model,
        arguments,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        peft_config=LoraConfig(r=8, task_type="CAUSAL_LM"),
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(output))
    print_once(f"Held-out loss: {trainer.evaluate()['eval_loss']:.3f}")


if __name__ == "__main__":
    main()
