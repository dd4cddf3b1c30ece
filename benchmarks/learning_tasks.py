"""The tasks of the `learning` benchmark, on the standard library's docstrings and code."""

import ast
import random
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from rankwise import PadCollator
from rankwise.demo import LanguageModel, TokenDataset, count_labels

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_CALIBRATION_BINS = 10
_EVALUATION_ROWS = 32

collate = PadCollator()
Batch = dict[str, torch.Tensor]


@dataclass
class Task:
    """A model, its data and its training settings. The model maps a batch to its mean loss."""

    name: str
    train: Sequence[dict[str, Any]]
    held_out: Sequence[dict[str, Any]]
    make_model: Callable[[], nn.Module]
    count: Callable[[Batch], Any]  # the terms that the loss is a mean of
    evaluate: Callable[[nn.Module, list[Batch]], dict[str, float]]
    learning_rate: float
    epochs: int
    steps_per_epoch: int
    evaluations: int  # in a run

    def __post_init__(self) -> None:
        self.lengths = np.array([len(example["tokens"]) for example in self.train])
        by_length = sorted(self.held_out, key=lambda example: len(example["tokens"]))
        starts = range(0, len(by_length), _EVALUATION_ROWS)
        self.held_out_batches = [collate(by_length[start : start + _EVALUATION_ROWS]) for start in starts]

    def batch(self, indices: Sequence[int]) -> Batch:
        return collate([self.train[index] for index in indices])

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, lr=self.learning_rate)


class Function(NamedTuple):
    docstring: str | None
    code: str  # without the docstring


@cache
def library_functions() -> list[Function]:
    """Every function of the standard library, in a fixed random order."""
    root = Path(sysconfig.get_path("stdlib"))
    functions = []
    for file in sorted(root.rglob("*.py")):
        if _NOT_THE_LIBRARY & set(file.relative_to(root).parts):
            continue
        source = file.read_text(encoding="utf-8")
        lines = source.split("\n")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef):
                docstring = ast.get_docstring(node)
                head = lines[node.lineno - 1 : node.body[0].lineno - 1]
                first_of_body = node.body[0].end_lineno if docstring else node.body[0].lineno - 1
                functions.append(Function(docstring, "\n".join(head + lines[first_of_body : node.end_lineno])))
    random.Random(0).shuffle(functions)
    return functions


def count_examples(batch: Batch) -> int:
    return len(batch["tokens"])


class LossByExample(LanguageModel):
    """Its loss is the mean over examples of each example's own mean, as in speech recognition or retrieval."""

    def forward(self, batch: Batch) -> torch.Tensor:
        labels_in_row = (batch["labels"] != -100).sum(dim=1)
        return (self.label_losses(batch).sum(dim=1) / labels_in_row).mean()


def _mean_loss(count: Callable[[Batch], Any], model: nn.Module, batches: list[Batch]) -> dict[str, float]:
    summed = sum(model(batch) * count(batch) for batch in batches)
    return {"loss": float(summed / sum(map(count, batches)))}


def language_tasks(examples: int, steps_per_epoch: int) -> list[Task]:
    """Next-token prediction on two kinds of text whose lengths differ: prose, which is short, and code."""
    longest = 512
    texts = list(dict.fromkeys(text for function in library_functions() for text in function if text))
    random.Random(0).shuffle(texts)
    data = TokenDataset(texts[: examples + examples // 5], longest)
    rows = [data[index] for index in range(len(data))]
    losses = {"Loss by token": (LanguageModel, count_labels), "Loss by example": (LossByExample, count_examples)}
    return [
        Task(
            name,
            train=rows[:examples],
            held_out=rows[examples:],
            make_model=partial(model_class, width=48, layers=1, longest=longest),
            count=count,
            evaluate=partial(_mean_loss, count),
            learning_rate=2.5e-2,
            epochs=2,
            steps_per_epoch=steps_per_epoch,
            evaluations=8,
        )
        for name, (model_class, count) in losses.items()
    ]


class Classifier(nn.Module):
    """The pretrained model's frozen embeddings and its first layer, mean-pooled into one logit."""

    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}  # only the batches may differ
        self.encoder = AutoModel.from_pretrained(PRETRAINED, num_hidden_layers=1, add_pooling_layer=False, **no_dropout)
        self.encoder.embeddings.requires_grad_(False)
        self.head = nn.Linear(self.encoder.config.hidden_size, 1)

    def logits(self, batch: Batch) -> torch.Tensor:
        mask = batch["attention_mask"]
        hidden = self.encoder(batch["tokens"], attention_mask=mask).last_hidden_state
        pooled = (hidden * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
        return self.head(pooled).squeeze(1)

    def forward(self, batch: Batch) -> torch.Tensor:
        return functional.binary_cross_entropy_with_logits(self.logits(batch), batch["label"])


def _classifier_scores(model: Classifier, batches: list[Batch]) -> dict[str, float]:
    logits = torch.cat([model.logits(batch) for batch in batches])
    labels = torch.cat([batch["label"] for batch in batches])
    errors = logits.sigmoid() - labels
    bins = errors[logits.argsort()].tensor_split(_CALIBRATION_BINS)
    return {
        "loss": float(functional.binary_cross_entropy_with_logits(logits, labels)),
        "accuracy": float((errors.abs() < 0.5).float().mean()),
        "calibration error": float(sum(errors_in_bin.sum().abs() for errors_in_bin in bins) / len(errors)),
        "bias": float(errors.mean()),
    }


def classifier_task(examples: int, steps_per_epoch: int) -> Task:
    """Tells from a docstring whether its function's code is longer than the median. Long docstrings make it likely."""
    import transformers

    transformers.logging.set_verbosity_error()  # it would list the layers that are left out
    transformers.logging.disable_progress_bar()
    code_sizes = {function.docstring: len(function.code) for function in library_functions() if function.docstring}
    docstrings = list(code_sizes)[: examples + examples // 3]
    median = np.median([code_sizes[docstring] for docstring in docstrings])
    encoded = transformers.AutoTokenizer.from_pretrained(PRETRAINED)(docstrings, truncation=True, max_length=256)
    rows = [
        {
            "tokens": torch.tensor(tokens),
            "attention_mask": torch.ones(len(tokens), dtype=torch.long),
            "label": torch.tensor(float(code_sizes[docstring] > median)),
        }
        for docstring, tokens in zip(docstrings, encoded["input_ids"], strict=True)
    ]
    return Task(
        "Pretrained classifier",
        train=rows[:examples],
        held_out=rows[examples:],
        make_model=Classifier,
        count=count_examples,
        evaluate=_classifier_scores,
        learning_rate=1e-3,
        epochs=1,
        steps_per_epoch=steps_per_epoch,
        evaluations=3,
    )
