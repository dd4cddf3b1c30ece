"""Fine-tuning and generation with a pretrained chat model, beside TRL's own ways of batching."""

import contextlib
import copy
import io
import random
import tempfile
import time
from functools import partial

import numpy as np
import torch

from benchmarks.tables import heading, row
from rankwise.demo import standard_library_texts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 2
BATCH_SIZE, MAX_LENGTH = 8, 1024  # TRL's defaults
BUDGET = BATCH_SIZE * MAX_LENGTH  # the memory that those need, in padded tokens
LONGEST = 2048
NEW_TOKENS = 32


def load(count: int) -> tuple[torch.nn.Module, object, list[list[int]], list[list[int]]]:
    """The model, its tokenizer, and `count` chats and prompts about the standard library's functions, as token ids.

    The model keeps its first layers. It also keeps only the tokens in use, or its output layer would be most of it.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    functions = standard_library_texts(5000)
    random.Random(0).shuffle(functions)
    chats, prompts = [], []
    for source in functions:
        question = {"role": "user", "content": f"Write this function: {source.strip().splitlines()[0]}"}
        chat = tokenizer.apply_chat_template([question, {"role": "assistant", "content": source}])["input_ids"]
        asked = [{"role": "user", "content": f"Explain this function:\n{source}"}]
        if len(chat) <= LONGEST:
            chats.append(chat)
            prompts.append(tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"])
        if len(chats) == count:
            break

    special = range(tokenizer.pad_token_id + 1)  # these keep their ids
    used = np.unique(np.concatenate([special, *chats, *prompts]))
    model = AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=LAYERS, dtype=torch.float32)
    embeddings = model.get_input_embeddings().weight.data[used].clone()
    model.resize_token_embeddings(len(used))
    model.get_input_embeddings().weight.data.copy_(embeddings)
    return model, tokenizer, *([np.searchsorted(used, ids).tolist() for ids in part] for part in (chats, prompts))


def held_out_loss(model: torch.nn.Module, chats: list[list[int]]) -> float:
    """The mean loss of a token, from one whole chat at a time."""
    with torch.no_grad():
        losses = [model.eval()(ids, labels=ids).loss.item() for ids in (torch.tensor([chat]) for chat in chats)]
    return float(np.average(losses, weights=[len(chat) - 1 for chat in chats]))


def fine_tune(model: torch.nn.Module, tokenizer: object, chats: list[list[int]], held_out: list[list[int]]) -> None:
    """One script as it is, with each of TRL's own remedies for padding, and with our one line."""
    import datasets
    from trl import SFTConfig, SFTTrainer

    from accelerate_ext import bucketed

    datasets.disable_progress_bars()
    data = datasets.Dataset.from_dict({"input_ids": chats})
    ways = {
        "unchanged": (SFTTrainer, {}),
        "group_by_length": (SFTTrainer, {"train_sampling_strategy": "group_by_length"}),
        # With eight packed rows to a batch an epoch has a fifth of the steps, and without flash attention is slower.
        "packing, one row a batch": (SFTTrainer, {"packing": True, "per_device_train_batch_size": 1}),
        "bucketed(SFTTrainer)": (bucketed(SFTTrainer), {}),
    }
    title = f"One epoch of {len(chats)} chats, in TRL's default batches of {BATCH_SIZE}"
    heading(title, "Script", "Steps", "Largest batch", "Padding", "Seconds", "Speed", "Held-out loss")
    unchanged_seconds = None
    for name, (trainer_class, settings) in ways.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            common = {"num_train_epochs": 1, "learning_rate": 3e-4, "save_strategy": "no", "disable_tqdm": True}
            args = SFTConfig(folder, use_cpu=True, bf16=False, **common, **settings)
            trainer = trainer_class(copy.deepcopy(model), args, train_dataset=data, processing_class=tokenizer)
            sizes = note_batch_sizes(trainer.model)
            start = time.perf_counter()  # measuring and planning are a part of `train`
            steps = trainer.train().global_step
            seconds = time.perf_counter() - start
        unchanged_seconds = unchanged_seconds or seconds
        largest, padding = max(sizes), 1 - sum(map(len, trainer.train_dataset["input_ids"])) / sum(sizes)
        speed, loss = unchanged_seconds / seconds, held_out_loss(trainer.model, held_out)
        row(name, steps, f"{largest:,}", f"{padding:.0%}", f"{seconds:.1f}", f"{speed:.2f}x", f"{loss:.3f}")


def note_batch_sizes(model: torch.nn.Module) -> list[int]:
    """A list that gets the padded size of each batch that the model is given."""
    sizes: list[int] = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    return sizes


def generate(model: torch.nn.Module, pad: int, prompts: list[list[int]]) -> None:
    from accelerate import Accelerator

    from accelerate_ext import BucketLoader, PadCollator, predict, prepare_loader

    rows = [{"input_ids": ids} for ids in prompts]
    lengths = [len(ids) + NEW_TOKENS for ids in prompts]
    collator = PadCollator(pad, padding_side="left")

    def continuation(batch: dict[str, torch.Tensor]) -> list[list[int]]:
        return model.generate(**batch, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)[:, -NEW_TOKENS:].tolist()

    def in_file_order() -> list[list[int]]:
        size = BUDGET // max(lengths)  # the largest that is safe
        batches = (collator(rows[start : start + size]) for start in range(0, len(rows), size))
        return [tokens for batch in batches for tokens in continuation(batch)]

    def by_length(budget: int) -> list[list[int]]:
        loader = BucketLoader(rows, lengths, max_tokens=budget, oversize="alone", collate_fn=collator)
        return predict(prepare_loader(Accelerator(cpu=True), loader), continuation)

    title = f"{NEW_TOKENS} new tokens for each of {len(rows)} prompts, in at most {BUDGET:,} tokens of memory"
    heading(title, "Batches", "Prompts/s", "To file order", "Same outputs")
    first = None
    ours = {f"bucketed, max_tokens={budget}": partial(by_length, budget) for budget in (BUDGET, 2048)}
    for name, way in {"file order": in_file_order, **ours}.items():
        start = time.perf_counter()
        outputs = way()
        rate = len(rows) / (time.perf_counter() - start)
        first = first or (rate, outputs)
        same = sum(own == other for own, other in zip(outputs, first[1], strict=True))
        row(name, f"{rate:.1f}", f"{rate / first[0]:.2f}x", f"{same} of {len(rows)}")


def run(chats: int = 192, held_out: int = 64, prompts: int = 200) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, tokenizer, all_chats, all_prompts = load(max(chats + held_out, prompts))
    fine_tune(model, tokenizer, all_chats[:chats], all_chats[chats : chats + held_out])
    generate(model.eval(), tokenizer.pad_token_id, all_prompts[:prompts])
