import json
import resource

import pytest
import torch

from accelerate_ext import BucketLoader, PadCollator, StreamBucketLoader, predict, prepare_loader, write_predictions
from tests.accelerate.harness import accelerator_for
from tests.ranks import run_ranks
from tests.toy import lengths_of, loader_for

LENGTHS = [*lengths_of(100).tolist(), 99, 5]  # the last but one is over the budget
EXPECTED = [None if size == 99 else {"id": index, "text": f"é\n{size}"} for index, size in enumerate(LENGTHS)]


def _write(world, path, stop_at=None):
    loader = prepare_loader(accelerator_for(world), loader_for(LENGTHS, oversize="drop"))
    seen, calls = [], []

    def describe(batch):
        calls.append(len(path.read_bytes().splitlines()))
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        seen.extend([] if loader.filler else loader.step.indices)
        return {"id": batch["id"], "text": [f"é\n{LENGTHS[index]}" for index in batch["id"]]}

    try:
        assert write_predictions(loader, describe, path, window=16) == len(LENGTHS)
    except KeyboardInterrupt:
        assert calls[-1] > 0  # lines were written as they came
    return seen


@pytest.mark.slow
def test_predictions_are_written_in_order_and_resume_on_other_ranks(tmp_path):
    path = tmp_path / "out.jsonl"
    before = run_ranks(_write, 2, 2, path, 8, init=False)
    with path.open("a") as file:
        file.write('{"id": ')  # as when a job is killed while it writes
    after = run_ranks(_write, 3, 3, path, init=False)
    assert [json.loads(line) for line in path.read_text().splitlines()] == EXPECTED
    assert sorted(index for rank in before + after for index in rank) == [*range(100), 101]
    assert [entry.name for entry in (tmp_path / "out.jsonl.progress").iterdir()] == ["input.json"]


def _write_a_stream(path):
    accelerator, calls = accelerator_for(1), []

    def doubled(batch):
        calls.append(batch)
        if len(calls) == 25:
            raise KeyboardInterrupt
        return [word * 2 for word in batch]

    def write(sharded=False):
        words = ("ab"[size % 2] * size for size in lengths_of(1200))
        loader = StreamBucketLoader(words, length=len, max_tokens=400, sharded=sharded, collate_fn=list)
        return write_predictions(prepare_loader(accelerator, loader), doubled, path, window=100)

    with pytest.raises(KeyboardInterrupt):
        write()
    assert write() == 1200
    assert sum(map(len, calls)) - len(calls[24]) == 1200
    with pytest.raises(TypeError, match="no one order"):
        write(sharded=True)


def test_a_stream_that_can_be_read_once_is_written_in_order(tmp_path):
    run_ranks(_write_a_stream, 1, tmp_path / "out", init=False)
    lines = (tmp_path / "out").read_text().splitlines()
    assert [json.loads(line) for line in lines] == ["ab"[size % 2] * size * 2 for size in lengths_of(1200)]


def _refusals(folder):
    accelerator = accelerator_for(1)

    def write(examples, name, function=lambda batch: batch["id"]):
        return write_predictions(prepare_loader(accelerator, loader_for(examples)), function, folder / name)

    assert write(5, "done") == write(5, "done", function=None) == 5
    with pytest.raises(ValueError, match="other data"):
        write(6, "done")
    (folder / "notes").write_text("mine")
    with pytest.raises(FileExistsError):
        write(5, "notes")
    assert (folder / "notes").read_text() == "mine"

    loader = prepare_loader(accelerator, loader_for(9))
    with pytest.raises(ValueError, match="by_example=False"):
        predict(loader, lambda batch: batch["id"].sum())
    pairs = predict(loader, lambda batch: batch["id"].sum(), by_example=False)
    assert sorted(index for indices, _ in pairs for index in indices) == list(range(9))
    assert all(sum(indices) == total for indices, total in pairs)


def test_no_file_is_mixed_up_and_any_output_has_a_way_through(tmp_path):
    run_ranks(_refusals, 1, tmp_path, init=False)


def _with_few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    loader = prepare_loader(accelerator_for(1), loader_for([40] * 150, num_workers=1))
    return [int(index) for index, _ in predict(loader, lambda batch: (batch["id"], batch["tokens"].numpy()))]


@pytest.mark.slow
def test_tensors_from_workers_hold_no_descriptors():
    assert run_ranks(_with_few_descriptors, 1, init=False) == [list(range(150))]


def _generate():
    from tests.trainers.harness import llama, token_ids

    model, prompts = llama(initializer_range=0.5, pad_token_id=0).double().eval(), token_ids(61)
    rows = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in prompts]

    def continuation(batch):
        return model.generate(**batch, max_new_tokens=3, min_new_tokens=3)[:, -3:]

    def predicted(collator):
        loader = BucketLoader(rows, [len(ids) for ids in prompts], max_tokens=200, collate_fn=collator)
        return predict(prepare_loader(accelerator_for(1), loader), continuation)

    expected = torch.cat([continuation({"input_ids": torch.tensor([ids])}) for ids in prompts])
    assert torch.equal(torch.stack(predicted(PadCollator(padding_side="left"))), expected)
    with pytest.raises(ValueError, match="padding_side='left'"):
        predicted(PadCollator())


@pytest.mark.slow
def test_generation_is_right_when_padded_on_the_left_and_else_refused():
    run_ranks(_generate, 1, init=False)
