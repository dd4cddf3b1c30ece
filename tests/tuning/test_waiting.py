import contextlib
import io
import pickle
import re

import pytest
import torch

import accelerate_ext
from rankwise import BucketLoader, FixedShapes, Mix, StreamBucketLoader, TokenMeanLoss
from rankwise.training import timer
from tests.accelerate.harness import accelerator_for
from tests.lightning.harness import Recorder, trainer_for
from tests.ranks import run_ranks
from tests.streams.sources import measure
from tests.toy import loader_for, mean_loss, network
from tests.tuning.clock import TEXT, Clock


@pytest.fixture
def printed_by(monkeypatch, capsys):
    """Trains rank 0's share of eight ranks' steps, where each example is its own length."""

    def train(clock, epochs=2, loader=None, **options):
        monkeypatch.setattr(timer, "time", clock)
        if loader is None:
            options = {"max_tokens": 300, "num_replicas": 8, "rank": 0, "seed": 0, **options}
            loader = BucketLoader(TEXT.tolist(), TEXT, collate_fn=lambda rows: rows, **options)
        token_mean = TokenMeanLoss(loader, count=None)
        for _ in range(epochs):
            for batch in loader:
                rows, length = getattr(batch, "shape", None) or (len(batch), max(batch))
                clock.compute(batch if options.get("packed") else [length] * rows)
                token_mean(torch.zeros((), requires_grad=True), batch)
                clock.compute([1000] * rows)  # backward and the wait for the other ranks
        return capsys.readouterr().out

    return train


def advised_values(output):
    return [float(value) for value in re.findall(r"quadratic_length=([\d.]*\d)", output)]


@pytest.mark.parametrize("options", [{}, {"order": "per_rank"}, {"buckets": FixedShapes(6)}], ids=str)
def test_the_value_to_set_is_printed_once(printed_by, options):
    assert advised_values(printed_by(Clock(100), epochs=4, **options)) == [100]


def test_a_mix_gets_the_line(printed_by):
    parts = {"first": TEXT[:2000], "second": TEXT[2000:]}
    mix = Mix({name: part.tolist() for name, part in parts.items()}, lengths=parts, weights={"first": 1, "second": 1})
    loader = BucketLoader(mix, mix.lengths, max_tokens=300, num_replicas=8, rank=0, seed=0, collate_fn=list)
    assert advised_values(printed_by(Clock(100), loader=loader)) == [100]


def test_the_wait_is_seen_through_noise(printed_by):
    (value,) = advised_values(printed_by(Clock(100, noise=0.1, stalls=0.1), epochs=4))
    assert 60 < value < 170


def test_the_share_of_waiting_is_that_of_the_batches(printed_by):
    loaders = (
        BucketLoader(TEXT, TEXT, max_tokens=300, num_replicas=8, rank=rank, seed=0, collate_fn=list)
        for rank in range(8)
    )
    costs = torch.tensor([[len(batch) * (max(batch) + max(batch) ** 2 / 100) for batch in own] for own in loaders])
    printed = int(re.search(r"about (\d+)%", printed_by(Clock(100)))[1])
    assert printed == pytest.approx(100 * float(1 - costs.mean() / costs.amax(dim=0).mean()), abs=3)


def test_following_the_advice_ends_the_line(printed_by):
    assert 'give the loader quadratic_length="auto"' in printed_by(Clock(100))
    assert printed_by(Clock(100), quadratic_length=100) == ""


QUIET = {
    "one rank": (Clock(100), {"num_replicas": 1}),
    "ranks share a band of lengths": (Clock(100), {"order": "synced", "num_replicas": 4}),
    "little attention": (Clock(10_000), {}),
    "all batches take one time": (Clock(fixed=1e6), {}),
    **{f"noise {seed}": (Clock(noise=0.4, stalls=0.2, seed=seed), {}) for seed in range(5)},
}


@pytest.mark.parametrize("case", QUIET)
def test_no_false_alarm(printed_by, case):
    clock, options = QUIET[case]
    assert printed_by(clock, **options) == ""


def test_ranks_that_accumulate_a_band_each_do_not_wait(printed_by):
    loader = BucketLoader(TEXT, TEXT, max_tokens=300, num_replicas=2, rank=0, seed=0, collate_fn=list)
    loader.accumulation = 8
    assert printed_by(Clock(100), epochs=1, loader=loader) == ""


def test_the_watch_ends_and_changes_no_batch(printed_by):
    loader = BucketLoader(TEXT, TEXT, max_tokens=200, num_replicas=2, rank=0, seed=0, collate_fn=list)
    untimed = pickle.loads(pickle.dumps(loader))
    clock = Clock()
    printed_by(clock, loader=loader)
    assert clock.readings <= 2 * 260 < 2 * len(loader)
    untimed.set_epoch(2)
    assert list(loader) == list(untimed)


class Attending(Recorder):
    def training_step(self, batch, batch_idx):
        timer.time.forward(batch)
        return super().training_step(batch, batch_idx)


def _lightning(loader):
    trainer_for(2).fit(Attending(), loader)


def _accelerate(loader):
    accelerator = accelerator_for(2)
    model = accelerator.prepare(network())
    token_mean = accelerate_ext.TokenMeanLoss(accelerator, count="labels")
    for batch in accelerate_ext.prepare_loader(accelerator, loader):
        timer.time.forward(batch)
        token_mean.backward(mean_loss(model, batch), batch)


def _plain_loop_over_a_stream(loader):
    own = [loader.dataset[index] for index in range(torch.distributed.get_rank(), len(loader.dataset), 2)]
    stream = StreamBucketLoader(own, length=measure, max_tokens=250, sharded=True, collate_fn=loader.collate_fn)
    model, token_mean = network(), TokenMeanLoss(stream, count="labels")
    for batch in stream:
        timer.time.forward(batch)
        token_mean(mean_loss(model, batch), batch).backward()


def _printed_under(framework):
    timer.time = Clock(30)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        framework(loader_for(TEXT[:600], 250))
    return advised_values(output.getvalue())


@pytest.mark.parametrize("framework", [_lightning, _accelerate])
def test_rank_zero_prints_the_line_under_each_framework(framework):
    assert run_ranks(_printed_under, 2, framework, init=False) == [[30], []]


def test_rank_zero_prints_the_line_for_a_stream():
    assert run_ranks(_printed_under, 2, _plain_loop_over_a_stream) == [[30], []]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_is_timed_without_a_wait_for_it():
    device = torch.device("cuda", 0)
    matrix = torch.randn(4096, 4096, device=device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        stopwatch = timer.Stopwatch(device)
        matrix @ matrix
        stopwatch.stop()
        stopwatch.seconds()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert stopwatch.seconds() > 0
