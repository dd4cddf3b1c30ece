"""Tiny real models, their data, and a trainer that records what it trains."""

import contextlib
import os
import tempfile

import numpy as np
import torch
import transformers
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback, TrainingArguments

from accelerate_ext import BucketTrainer, PadCollator
from tests.ranks import run_ranks
from tests.toy import flat

VOCABULARY = 64
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def on_ranks(function, world, *args):
    """One rank runs in this process, which has transformers loaded already."""
    if world == 1:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), torch.random.fork_rng():
            return [_on_cpu(function, args)]
    return run_ranks(_on_cpu, world, function, args, init=False, timeout=170)


def _on_cpu(function, args):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    transformers.logging.disable_progress_bar()
    return function(*args)


def make(name, **settings):
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    return model_class(model_class.config_class(**settings))


def llama(**settings):
    return make("LlamaForCausalLM", **SMALL | settings)


def classifier(**settings):
    return make("BertForSequenceClassification", **SMALL | NO_DROPOUT | settings).double()


def token_ids(count, longest=30, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(4, VOCABULARY, size).tolist() for size in generator.integers(3, longest + 1, count)]


def texts(count, **options):
    """Some labels are masked, so that counts differ from lengths."""
    return [
        {"input_ids": ids, "labels": [-100 if place % 4 == 2 else token for place, token in enumerate(ids)]}
        for ids in token_ids(count, **options)
    ]


def classes(count, **options):
    return [{"input_ids": ids, "labels": int(len(ids) > 15)} for ids in token_ids(count, **options)]


def arguments(folder=None, kind=TrainingArguments, **settings):
    defaults = {
        "use_cpu": True,
        "disable_tqdm": True,
        "optim": "sgd",
        "max_grad_norm": 0,
        "learning_rate": 0.1,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 3,
        "logging_steps": 1,
        "save_strategy": "steps" if "save_steps" in settings else "no",
        "bf16": False,
    }
    return kind(str(folder or tempfile.mkdtemp(dir=".")), **defaults | settings)


class Record(TrainerCallback):
    """Each optimizer step's examples and gradient, as one rank sees them."""

    def __init__(self):
        self.steps, self.gradients, self.batches, self._open = [], [], [], []

    def on_step_begin(self, *_, **__):
        self._open = []

    def on_substep_end(self, *_, train_dataloader, **__):
        self._open += [] if train_dataloader.filler else train_dataloader.step.indices
        self.batches.append(train_dataloader.step)

    def on_pre_optimizer_step(self, *_, model, train_dataloader, **__):
        self.on_substep_end(train_dataloader=train_dataloader)
        self.gradients.append(gradient_of(model))

    def on_step_end(self, *_, **__):
        self.steps.append(self._open)


def gradient_of(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return joined(torch.zeros_like(one) if one.grad is None else one.grad for one in trained)


def joined(tensors):
    """One vector on the CPU, also of tensors that are sharded over the ranks."""
    whole = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
    return flat(tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float32)) for tensor in whole).clone()


def trainer_for(model, data, args=None, kind=BucketTrainer, **options):
    options = {"data_collator": PadCollator(), "max_tokens": 64, **options}
    return kind(model=model, args=args or arguments(), train_dataset=data, **options)


def train(trainer, resume=None):
    record = Record()
    trainer.add_callback(record)
    output = trainer.train(resume and str(resume))
    trainer.remove_callback(record)
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return {
        "steps": record.steps,
        "gradients": record.gradients,
        "batches": [step.indices for step in record.batches if not step.filler],
        "fillers": sum(step.filler for step in record.batches),
        "losses": [entry["loss"] for entry in logs],
        "rates": [entry["learning_rate"] for entry in logs],
        "weights": joined(trainer.model.parameters()),
        "output": output,
        "epoch": trainer.state.epoch,
    }


def joined_steps(ranks):
    """The examples of each optimizer step, over all ranks."""
    steps = zip(*(rank["steps"] for rank in ranks), strict=True)
    return [sorted(index for part in parts for index in part) for parts in steps]


def all_examples(ranks):
    return sorted(index for step in joined_steps(ranks) for index in step)


def check_gradients(ranks, model, example_loss, examples, tolerance, loss_tolerance=1e-5):
    """Compares a run whose weights stood still with one process that takes one example at a time.

    `example_loss(model, index)` gives an example's summed loss, and the number of its terms.
    """
    assert all_examples(ranks) == list(range(examples))
    gradients, losses, counts = [], [], []
    for step in joined_steps(ranks):
        model.zero_grad()
        sums, terms = zip(*(example_loss(model, index) for index in step), strict=True)
        sum(sums).backward()
        gradients.append(gradient_of(model))
        losses.append(sum(sums).item())
        counts.append(sum(terms))
    expected = torch.stack(gradients)
    for rank in ranks:
        found = torch.stack(rank["gradients"])
        divisor = expected.norm() / found.norm()
        errors = (found * divisor - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < tolerance, errors
        assert 0.5 < divisor / np.mean(counts) < 2, (divisor, counts)  # the gradient has its usual size
        np.testing.assert_allclose(rank["losses"], np.divide(losses, counts), rtol=loss_tolerance)
        np.testing.assert_allclose(rank["output"].training_loss, sum(losses) / sum(counts), rtol=loss_tolerance)
