"""Indexed data, and what only looks like it, from the libraries that users bring."""

import pytest
from torch.utils.data import ConcatDataset, Subset

from rankwise import BucketLoader, Mix

pytestmark = pytest.mark.slow


class Wrapper:
    def __init__(self, cuts, noise=None):
        self.cuts, self.noise = cuts, noise

    def __len__(self):
        return len(self.cuts)

    def __getitem__(self, index):
        return self.cuts[index], self.noise


def test_a_lazy_cut_set_is_refused_and_an_eager_one_is_read(tmp_path):
    lhotse = pytest.importorskip("lhotse")
    from lhotse.testing.dummies import DummyManifest

    DummyManifest(lhotse.CutSet, begin_id=0, end_id=100).to_file(tmp_path / "cuts.jsonl.gz")
    lazy = lhotse.CutSet.from_file(tmp_path / "cuts.jsonl.gz")
    lengths = [cut.duration for cut in lazy]
    for stream in (lazy, lazy.shuffle(), lazy.repeat(), Subset(lazy, range(100)), ConcatDataset([lazy]), Wrapper(lazy)):
        with pytest.raises(TypeError, match="StreamBucketLoader"):
            BucketLoader(stream, lengths, max_tokens=8)
    with pytest.raises(TypeError, match="'a' is a lazy CutSet"):
        BucketLoader(Mix({"a": lazy}, lengths={"a": lengths}), lengths, max_tokens=8)
    assert len(BucketLoader(Wrapper(lazy.to_eager(), noise=lazy), lengths, max_tokens=8))
    loader = BucketLoader(lazy.to_eager(), lengths, max_tokens=8, collate_fn=lhotse.CutSet.from_cuts)
    assert sorted(cut.id for batch in loader for cut in batch) == sorted(cut.id for cut in lazy)


def test_a_datasets_stream_is_refused():
    stream = pytest.importorskip("datasets").Dataset.from_dict({"x": [1, 2]}).to_iterable_dataset()
    with pytest.raises(TypeError, match="StreamBucketLoader"):
        BucketLoader(stream, [1, 1], max_tokens=8)


def test_torn_audio_under_lhotses_speech_dataset(tmp_path):
    lhotse, soundfile = pytest.importorskip("lhotse"), pytest.importorskip("soundfile")
    from lhotse.dataset import AudioSamples, K2SpeechRecognitionDataset

    cuts = []
    for index, samples in enumerate([*range(8000, 12_000, 400), 47_000]):
        soundfile.write(tmp_path / f"{index}.wav", [0.0] * samples, 16_000)
        cut = lhotse.Recording.from_file(tmp_path / f"{index}.wav").to_cut()
        cut.supervisions = [lhotse.SupervisionSegment(str(index), cut.recording_id, 0, cut.duration, text=str(index))]
        cuts.append(cut)
    for index in (3, 10):  # it drops the first, and fails on the second, which is alone in its batch
        (tmp_path / f"{index}.wav").write_bytes(b"torn")
    speech = K2SpeechRecognitionDataset(input_strategy=AudioSamples(fault_tolerant=True))
    options = {"max_tokens": 3, "collate_fn": lambda batch: speech[lhotse.CutSet(batch)], "skip_bad_examples": 0.2}
    loader = BucketLoader(lhotse.CutSet(cuts), [cut.duration for cut in cuts], **options)
    found = []
    for batch in loader:
        assert sorted(map(int, batch["supervisions"]["text"])) == sorted(loader.step.indices)
        found += [] if loader.filler else loader.step.indices
    assert sorted(found) == [0, 1, 2, 4, 5, 6, 7, 8, 9]
