"""sentence-transformers and CLIP, whose losses compare the examples of a batch."""

from collections import Counter

import datasets
import numpy as np
import pytest
import torch
from accelerate.utils import gather_object
from hypothesis import given
from hypothesis import strategies as st

from accelerate_ext import PadCollator, bucketed
from rankwise.takeover.duplicates import without_duplicates
from tests.trainers.harness import (
    NO_DROPOUT,
    SMALL,
    all_examples,
    arguments,
    joined_steps,
    make,
    on_ranks,
    token_ids,
    train,
    trainer_for,
)
from tests.trainers.test_libraries import tokenizer


@given(st.lists(st.sets(st.integers(0, 40).map(str), min_size=1, max_size=3), min_size=1), st.integers(1, 8))
def test_no_text_is_twice_in_a_group(rows, batch_size):
    groups = without_duplicates(rows, batch_size)
    assert max(Counter((group, text) for group, row in zip(groups, rows, strict=True) for text in row).values()) == 1


def test_groups_without_duplicates_are_few_and_of_whole_batches():
    rows = [{f"question {number // 4}", f"answer {number % 500}"} for number in range(1003)]
    sizes = np.bincount(without_duplicates(rows, 16))
    assert len(sizes) <= 12
    assert np.count_nonzero(sizes % 16) == 1


def table(rows, columns, seed=0):
    texts = (token_ids(rows, longest=20, seed=seed + column) for column in range(len(columns)))
    words = [[" ".join(f"w{token}" for token in ids) for ids in column] for column in texts]
    return datasets.Dataset.from_dict(dict(zip(columns, words, strict=True)))


def _all_cases(folder):
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from sentence_transformers.sentence_transformer import losses

    datasets.disable_progress_bars()

    def trainer(data, loss, settings=None, kind=bucketed(SentenceTransformerTrainer), **options):  # noqa: B008
        model = SentenceTransformer(str(folder), device="cpu")
        settings = {"per_device_train_batch_size": 6, "ddp_find_unused_parameters": True, **(settings or {})}
        return kind(model, arguments(kind=Arguments, learning_rate=0.0, **settings), data, loss=loss(model), **options)

    def run(*args, **options):
        """All ranks' records, and their batches."""
        ranks = gather_object([train(trainer(*args, **options))])
        return ranks, [batch for rank in ranks for batch in rank["batches"]]

    pairs, in_batch = table(48, ["anchor", "positive"]), losses.MultipleNegativesRankingLoss
    plain, batches = run(pairs, in_batch)
    assert [len(batch) for batch in batches] == [6] * 8
    assert [len(batch) for batch in run(pairs, in_batch, step_tokens=500)[1]] == [6] * 8

    def cached(model):
        return losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)

    for options in ({}, {"max_tokens": 64}):
        found, cached_batches = run(pairs, cached, **options)
        assert cached_batches == batches
        torch.testing.assert_close(found[0]["gradients"], plain[0]["gradients"], rtol=1e-3, atol=1e-4)

    # The ranks' last batches differ in size, and so in their mini-batches, and on two ranks one is a filler.
    uneven, cached_uneven = (run(pairs.select(range(39)), loss)[0] for loss in (in_batch, cached))
    torch.testing.assert_close(cached_uneven[0]["gradients"], uneven[0]["gradients"], rtol=1e-3, atol=1e-4)

    repeated = pairs.map(lambda row, index: {"anchor": pairs[index // 3]["anchor"]}, with_indices=True)
    ranks, batches = run(repeated, in_batch, {"batch_sampler": "no_duplicates"})
    assert all_examples(ranks) == list(range(48))
    assert [len({index // 3 for index in batch}) for batch in batches] == [6] * 8

    def several():
        scored = table(20, ["first", "second"], seed=3).add_column("score", np.linspace(0, 1, 20))
        return {"pairs": table(31, ["anchor", "positive"]), "triplets": table(13, "apn", seed=7), "scored": scored}

    def one_each(model):
        return {"pairs": in_batch(model), "triplets": in_batch(model), "scored": losses.CosineSimilarityLoss(model)}

    ranks, batches = run(several(), one_each)
    assert all_examples(ranks) == list(range(64))
    assert all(len(set(np.searchsorted([31, 44], batch, side="right"))) == 1 for batch in batches)
    assert sorted(map(len, batches)) == [1, 1, 2] + [6] * 10
    assert len(ranks[0]["steps"]) == -(-13 // len(ranks))
    if len(ranks) == 1:  # on several ranks the stock trainer drops each dataset's last examples
        assert trainer(several(), one_each, kind=SentenceTransformerTrainer).train().global_step == 13
    for settings in ({"multi_dataset_batch_sampler": "round_robin"}, {"batch_sampler": "group_by_label"}):
        with pytest.raises(ValueError, match="batch_sampler"):
            trainer(several(), one_each, settings)


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 2])
def test_batches_are_full_of_one_dataset_and_without_duplicates(tmp_path, world):
    make("BertModel", **SMALL | NO_DROPOUT).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    on_ranks(_all_cases, world, tmp_path)


def _captions(folder, resume=None):
    def collate(rows):
        return {**PadCollator()(rows), "return_loss": True}

    text = SMALL | {"bos_token_id": 1, "eos_token_id": 2}
    model = make("CLIPModel", text_config=text, vision_config=SMALL | {"image_size": 4, "patch_size": 4})
    rows = [{"input_ids": ids, "pixel_values": torch.randn(3, 4, 4)} for ids in token_ids(50)]
    args = arguments(folder, per_device_train_batch_size=6, save_steps=2)
    return train(trainer_for(model, rows, args, data_collator=collate, max_tokens=None), resume)


@pytest.mark.slow
def test_a_contrastive_models_batches_keep_their_size_after_a_resume_on_more_ranks(tmp_path):
    whole = on_ranks(_captions, 1, tmp_path / "whole")
    resumed = on_ranks(_captions, 3, tmp_path / "again", tmp_path / "whole/checkpoint-2")
    assert sorted(map(len, whole[0]["batches"])) == [2] + [6] * 8
    assert joined_steps(resumed) == joined_steps(whole)[2:]
    batches = [sorted(batch) for rank in resumed for batch in rank["batches"]]
    assert sorted(batches) == sorted(map(sorted, whole[0]["batches"][2:]))
