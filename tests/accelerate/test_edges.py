"""Reordering collators, and a program that ends in the middle of a pass."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from accelerate_ext import BucketLoader, Mix, predict, prepare_loader, write_predictions
from tests.accelerate.harness import accelerator_for
from tests.lightning.harness import Recorder, trainer_for
from tests.lightning.test_edges import Writer
from tests.ranks import run_ranks


def _transcribe(folder):
    from lhotse import CutSet
    from lhotse.dataset import AudioSamples, K2SpeechRecognitionDataset

    cuts = list(CutSet.from_file(folder / "cuts.jsonl").to_eager())
    speech = K2SpeechRecognitionDataset(input_strategy=AudioSamples())  # it sorts each batch by duration
    durations = [cut.duration for cut in cuts]
    make_loader = partial(BucketLoader, max_tokens=3, collate_fn=lambda own: speech[CutSet.from_cuts(own)])
    accelerator = accelerator_for(2)
    loader = prepare_loader(accelerator, make_loader(cuts, durations))

    def perfect_recognizer(batch):
        return list(batch["supervisions"]["text"])

    mix = Mix({"first": cuts[:10], "rest": cuts[10:]}, lengths={"first": durations[:10], "rest": durations[10:]})
    for batch in (mixed := prepare_loader(accelerator, make_loader(mix, mix.lengths))):
        numbers = [int(text.split()[1]) for text in perfect_recognizer(batch)]
        assert list(mixed.step.indices) == numbers
        assert list(mixed.step.sources) == ["first" if number < 10 else "rest" for number in numbers]

    module, writer = Recorder(), Writer()
    module.forward = lambda batch: torch.tensor([int(text.split()[1]) for text in perfect_recognizer(batch)])
    assert trainer_for(2, [writer]).predict(module, make_loader(cuts, durations)) == list(range(len(cuts)))
    assert writer.pairs
    assert all(index == number for index, number in writer.pairs)

    write_predictions(loader, perfect_recognizer, folder / "texts.jsonl")
    return predict(loader, perfect_recognizer)


def test_lhotses_own_collator_leaves_each_result_with_its_example(tmp_path):
    lhotse, soundfile = pytest.importorskip("lhotse"), pytest.importorskip("soundfile")
    cuts, texts = [], [f"text {number}" for number in range(30)]
    for number, samples in enumerate(np.random.default_rng(0).choice([2000, 3000, 4000, 4001, 7000, 9000], 30)):
        soundfile.write(tmp_path / f"{number}.wav", np.zeros(samples), 16_000)
        cut = lhotse.Recording.from_file(tmp_path / f"{number}.wav").to_cut()
        cut.supervisions = [lhotse.SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text=texts[number])]
        cuts.append(cut)
    lhotse.CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl")

    assert run_ranks(_transcribe, 2, tmp_path, init=False) == [texts] * 2
    assert list(map(json.loads, (tmp_path / "texts.jsonl").read_text().splitlines())) == texts


UNFINISHED = """
from accelerate import Accelerator
from accelerate_ext import *
from torch.utils.data import DataLoader

def make():
    return BucketLoader(range(50), [5] * 50, max_tokens=16, num_workers=1)

accelerator = Accelerator(cpu=True)
stream = StreamBucketLoader(iter(range(50)), length=abs, max_tokens=100, sharded=False)
ordinary = prepare_loader(accelerator, DataLoader(range(50), 4, num_workers=1), lengths=abs)
passes = [iter(each) for each in (make(), stream, prepare_loader(accelerator, make()), progress(ordinary))]
print([len(next(batches)) > 0 for batches in passes])
"""


@pytest.mark.slow
def test_an_unfinished_pass_prints_nothing_at_exit():
    ended = subprocess.run(
        [sys.executable, "-c", UNFINISHED], capture_output=True, text=True, cwd=Path(__file__).parents[2], check=True
    )
    assert "[True, True, True, True]" in ended.stdout
    assert "Traceback" not in ended.stderr
