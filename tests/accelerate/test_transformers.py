import os

import datasets
import pytest
import torch
from transformers import DataCollatorWithFlattening, LlamaConfig, LlamaForCausalLM, TrainingArguments

from accelerate_ext import BucketLoader, BucketTrainer, PadCollator
from tests.ranks import run_ranks
from tests.toy import flat, lengths_of, relative_error


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=128, use_cache=False, **sizes))


def texts(lengths):
    """The first token is the example's index."""
    rows = [[index, *(torch.arange(length) * index % 128).tolist()] for index, length in enumerate(lengths)]
    return [{"input_ids": row, "labels": row} for row in rows]


def test_a_packed_batch_has_the_loss_of_the_padded_one():
    data, model, lengths = texts(lengths_of(40)), language_model(), lengths_of(40) + 1
    loader = BucketLoader(data, lengths, max_tokens=64, packed=True, collate_fn=DataCollatorWithFlattening())
    for batch in loader:
        padded = PadCollator()([data[index] for index in loader.step.indices])
        assert batch["input_ids"].shape == (1, lengths[loader.step.indices].sum())
        assert model(**batch).loss.item() == pytest.approx(model(**padded).loss.item(), rel=1e-6)


def _train(world, folder, lengths, resume=None, sums_loss=True, **options):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    seen, model = [], language_model()
    settings = {
        "num_train_epochs": 2,
        "save_steps": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.1,
        **options,
    }
    args = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, optim="sgd", max_grad_norm=0, **settings)
    data = datasets.Dataset.from_list(texts(lengths)).add_column("unused", ["text"] * len(lengths))
    trainer = BucketTrainer(model, args, PadCollator(), data, lengths=[n + 1 for n in lengths], max_tokens=42)
    trainer.model_accepts_loss_kwargs = sums_loss
    model.register_forward_pre_hook(
        lambda _, __, inputs: seen.append((trainer.state.global_step, inputs["input_ids"][:, 0].tolist())),
        with_kwargs=True,
    )
    trainer.train(resume)
    assert trainer.accelerator.num_processes == world
    return seen, flat(model.parameters()), trainer.state.epoch


def _train_and_resume(folder):
    whole = _train(2, folder / "whole", lengths_of(60))
    return whole, _train(2, folder / "again", lengths_of(60), str(folder / "whole/checkpoint-2"))


def test_the_trainer_reshuffles_and_resumes_on_any_ranks(tmp_path):
    ranks = run_ranks(_train_and_resume, 2, tmp_path, init=False)
    for (seen, weights, _), (resumed, resumed_weights, _) in ranks:
        assert resumed == [record for record in seen if record[0] >= 2]
        assert torch.equal(weights, resumed_weights)
        assert [ids for _, ids in seen[:3]] != [ids for _, ids in seen[len(seen) // 2 :][:3]]
    moved = run_ranks(
        _train, 3, 3, tmp_path / "moved", lengths_of(60), str(tmp_path / "whole/checkpoint-2"), init=False
    )
    before = [index for (seen, _, _), _ in ranks for step, ids in seen if step < 2 for index in ids]
    after = [index for seen, _, _ in moved for _, ids in seen for index in ids]
    assert sorted(before + after) == sorted([*range(60)] * 2)
    assert moved[0][2] == 2


def _one_step(folder):
    return [_train(2, folder, [40, 30, 35], sums_loss=sums, num_train_epochs=1)[1] for sums in (True, False)]


def test_the_trainers_gradient_leaves_fillers_out(tmp_path):
    model = language_model()
    loss = model(**PadCollator()(texts([40, 30, 35]))).loss
    expected = 0.1 * flat(torch.autograd.grad(loss, list(model.parameters())))
    for weights in run_ranks(_one_step, 2, tmp_path, init=False)[0]:
        assert relative_error(flat(model.parameters()) - weights, expected) < 1e-3
