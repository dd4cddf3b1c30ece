from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch

from rankwise import BucketLoader, FixedShapes, PackCollator, PadCollator, Pieces
from tests.toy import lengths_of


def test_only_the_axes_that_vary_are_padded():
    def example(length):
        return {
            "audio": {"features": np.ones((80, length)), "speaker": [0.5] * 3},
            "pairs": torch.ones(length, length, 2),
            "tokens": tuple(range(length)),
            "path": Path(f"{length}.wav"),
            "words": ["word"] * length,
            "note": None,
        }

    batch = PadCollator()([example(2), example(5)])
    assert batch["audio"]["features"].shape == (2, 80, 5)
    assert batch["audio"]["features"].sum(dim=(1, 2)).tolist() == [160, 400]
    assert batch["audio"]["speaker"].shape == (2, 3)
    assert batch["pairs"].shape == (2, 5, 5, 2)
    assert batch["pairs"][0, :2, :2].sum() == batch["pairs"][0].sum() == 8
    assert batch["tokens"].tolist() == [[0, 1, 0, 0, 0], [0, 1, 2, 3, 4]]
    assert batch["path"] == [Path("2.wav"), Path("5.wav")]
    assert (batch["words"], batch["note"]) == ([["word"] * 2, ["word"] * 5], [None, None])


def test_values_keep_their_meaning():
    keys = ("input_ids", "labels", "ner_labels", "attention_mask", "loss_mask", "token_type_ids", "special_tokens_mask")
    batch = PadCollator(pad=9)([dict.fromkeys(keys, [1] * size) for size in (1, 2)])
    assert [batch[key][0, 1].item() for key in keys] == [9, -100, -100, 0, 0, 0, 1]
    assert PadCollator()([[1, 2, 3], [0.5], []]).tolist() == [[1, 2, 3], [0.5, 0, 0], [0, 0, 0]]
    pair = namedtuple("Pair", "tokens label")
    assert PadCollator({0: 7})([pair([1], True), pair([1, 2], False)]).tokens.tolist() == [[1, 7], [1, 2]]
    flags = [{"labels": [True]}, {"labels": [True, False]}]
    assert PadCollator({"labels": False})(flags)["labels"].tolist() == [[True, False]] * 2


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([{"labels": [True]}, {"labels": [True, False]}], "cannot hold its padding value -100"),
        ([{"labels": np.ones(size, dtype=np.uint8)} for size in (1, 2)], "cannot hold"),
        ([{"a": [1]}, {"a": [1], "b": 2}], "same fields"),
        ([{"a": [1]}, {"a": None}], "where numbers are expected"),
        ([{"a": [[1], [1, 2]]}], "not a regular array"),
        ([{"a": [1]}, {"a": [[1]]}], "number of axes"),
        ([object()], "where numbers are expected"),
    ],
)
def test_what_cannot_be_padded_is_refused(examples, message):
    with pytest.raises(ValueError, match=message):
        PadCollator()(examples)


def test_left_padding_comes_with_a_mask():
    batch = PadCollator(9, padding_side="left")([{"input_ids": [1]}, {"input_ids": [2, 3]}])
    assert batch["input_ids"].tolist() == [[9, 1], [2, 3]]
    assert batch["attention_mask"].tolist() == [[0, 1], [1, 1]]


@pytest.mark.parametrize("seed", range(3))
def test_fixed_shapes_leave_fixed_axes_alone(seed):
    lengths = lengths_of(60, longest=30, seed=seed) + 10
    rows = [{"features": torch.ones(80, size), "speaker": torch.ones(192), "flags": [0, 1, 0]} for size in lengths]
    loader = BucketLoader(rows, lengths, max_tokens=100, buckets=FixedShapes(3), collate_fn=PadCollator(), seed=seed)
    batches = list(loader)
    assert len({batch["features"].shape for batch in batches}) == 3
    assert {(b["features"].shape[1], b["speaker"].shape[1], b["flags"].shape[1]) for b in batches} == {(80, 192, 3)}
    assert sum(batch["features"].sum() for batch in batches) == 80 * lengths.sum()


def test_a_batch_far_over_its_budget_is_caught():
    lengths = lengths_of(200, longest=100)
    texts = [{"input_ids": [1] * size} for size in lengths]
    sounds = [{"audio": torch.ones(160 * size), "labels": [1] * size} for size in lengths]

    def read(rows, lengths, collate_fn=None, max_tokens=400, **options):
        return list(
            BucketLoader(rows, lengths, max_tokens=max_tokens, collate_fn=collate_fn or PadCollator(), **options)
        )

    assert read(sounds, lengths / 100, max_tokens=4)  # seconds
    assert read(sounds, lengths // 10 + 1, max_tokens=40)  # rounded, in another unit
    assert read(texts, lengths, max_tokens=50, oversize="alone")
    with pytest.raises(ValueError, match="Use PackCollator"):
        read(texts, lengths, packed=True)
    for arguments in [(texts, lengths[::-1]), (texts, lengths // 2), (sounds, lengths[::-1])]:
        with pytest.raises(ValueError, match="far over max_tokens=400"):
            read(*arguments)
    with pytest.raises(ValueError, match="far over"):
        read(texts, lengths // 2, PackCollator(), packed=True)


def test_a_packed_row_marks_its_borders_and_no_label_crosses_one():
    rows = [
        {"input_ids": [5, 6, 7], "labels": [5, -100, 7], "attention_mask": [1, 1, 1], "name": "a"},
        {"input_ids": [], "labels": [], "attention_mask": [], "name": "b"},
        {"input_ids": [0, 8, 9], "labels": [-100, 8, 9], "attention_mask": [0, 1, 1], "name": "c"},
    ]
    batch = PackCollator()(rows)
    assert {key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()} == {
        "input_ids": [[5, 6, 7, 8, 9]],
        "labels": [[-100, -100, 7, -100, 9]],
        "name": ["a", "b", "c"],
        "position_ids": [[0, 1, 2, 0, 1]],
        "seq_idx": [[0, 0, 0, 1, 1]],
        "cu_seq_lens_q": [0, 3, 5],
        "cu_seq_lens_k": [0, 3, 5],
        "max_length_q": 3,
        "max_length_k": 3,
        "use_cache": False,
    }
    assert batch["cu_seq_lens_q"].dtype == torch.int32
    with pytest.raises(ValueError, match="one entry for each token"):
        PackCollator()([{"input_ids": [1, 2], "labels": 1}])


def documents():
    lengths = lengths_of(20, longest=100)
    return [{"input_ids": list(range(100 * at, 100 * at + size)), "id": at} for at, size in enumerate(lengths)], lengths


def test_each_piece_of_a_document_is_trained_once_through_a_resume():
    rows, lengths = documents()

    def loader(**ranks):
        pieces = Pieces(rows, lengths, max_length=16)
        return BucketLoader(pieces, pieces.lengths, max_tokens=16, collate_fn=list, seed=0, **ranks)

    first = loader()
    trained = [piece for _, batch in zip(range(9), first, strict=False) for piece in batch]
    for rank in range(2):
        resumed = loader(num_replicas=2, rank=rank)
        resumed.load_state_dict(first.state_dict())
        trained += [piece for batch in resumed if not resumed.filler for piece in batch]
    assert sorted(token for piece in trained for token in piece["input_ids"]) == [
        token for row in rows for token in row["input_ids"]
    ]
    assert all(len(piece["input_ids"]) <= 16 and piece["input_ids"][0] // 100 == piece["id"] for piece in trained)


def test_documents_are_truncated_or_refused_where_their_lengths_are_wrong():
    rows, lengths = documents()
    truncated = Pieces(rows, lengths, max_length=16, keep="first")
    assert [piece["input_ids"] for piece in truncated] == [row["input_ids"][:16] for row in rows]
    with pytest.raises(ValueError, match="exact lengths"):
        list(Pieces(rows, lengths - 1, max_length=16))
