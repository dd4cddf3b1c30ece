"""`quadratic_length="auto"`, on real ranks whose clocks move as a model with a known cost would move them."""

import contextlib
import io
import json
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import accelerate_ext
from lightning_ext import Bucketing
from rankwise import BucketLoader, FixedShapes, Mix, StreamBucketLoader, TokenMeanLoss
from rankwise.training import timer
from tests.accelerate.harness import accelerator_for
from tests.lightning.harness import Recorder, SaveEachBatch, trainer_for
from tests.ranks import run_ranks
from tests.test_read_ahead import ReadInThread
from tests.toy import Sequences, collate, epoch_ids, ids_in, loader_for, mean_loss, network
from tests.tuning.clock import TEXT, Clock

LENGTHS = np.random.default_rng(0).lognormal(4.5, 0.9, 9000).clip(4, 1024).astype(int)


class Passes(torch.autograd.Function):
    """A third of the time is in the forward pass."""

    @staticmethod
    def forward(context, weight, clock, padded):
        context.work = clock, padded
        clock.compute(padded)
        return weight.sum()

    @staticmethod
    def backward(context, gradient):
        clock, padded = context.work
        clock.compute(padded)
        clock.compute(padded)
        return gradient.expand(1), None, None


def loader_of(lengths=LENGTHS, **options):
    return BucketLoader(range(len(lengths)), lengths, collate_fn=list, seed=0, **options)


def train(loader, clock, lengths=LENGTHS, wrap=iter, after_batch=None):
    """One epoch's batches, and what was printed."""
    timer.time = clock
    token_mean, batches = TokenMeanLoss(loader, count="examples"), []
    with contextlib.redirect_stdout(io.StringIO()) as output:
        for batch in wrap(loader):
            padded = np.repeat(lengths[batch].max(axis=0, keepdims=True), len(batch), axis=0)
            token_mean(Passes.apply(torch.ones(1, requires_grad=True), clock, padded), batch).backward()
            clock.now += np.random.rand()  # the wait for other ranks, and the optimizer
            batches.append([] if loader.filler else batch)
            if after_batch:
                after_batch(len(batches))
    return batches, output.getvalue()


def seconds_for_an_example(ranks, cost, lengths=LENGTHS, start=54):
    """After the first steps, where each step takes as long as its slowest rank."""
    times = [[len(ids) * cost(lengths[ids].max(axis=0)) if ids else 0 for ids in own[start:]] for own in ranks]
    return np.max(times, axis=0).sum() / sum(
        cost(lengths[index]) for own in ranks for ids in own[start:] for index in ids
    )


def by_hand(world, lengths=LENGTHS, **options):
    loaders = [loader_of(lengths, num_replicas=world, rank=rank, **options) for rank in range(world)]
    for loader in loaders:
        TokenMeanLoss(loader, count="examples")
    return [list(loader) for loader in loaders]


def length_for(attention):
    return float(np.square(LENGTHS).sum() / LENGTHS.sum() * (1 - attention) / attention)


def _at_each_share(shares, options):
    clocks = [Clock(length_for(share), fixed=100, noise=0.1, stalls=0.05, seed=dist.get_rank()) for share in shares]
    return [train(loader_of(quadratic_length="auto", **options), clock) for clock in clocks]


def test_it_is_as_fast_as_the_best_value_set_by_hand():
    options = {"batch_size": 16}
    shares = (0.05, 0.25, 0.6)
    for share, ranks in zip(shares, zip(*run_ranks(_at_each_share, 4, shares, options), strict=True), strict=True):
        batches, cost = [own for own, _ in ranks], Clock(length_for(share)).cost
        assert ids_in(ids for own in batches for ids in own) == list(range(len(LENGTHS)))
        assert {len(own) for own in batches} == {len(by_hand(4, **options)[0])}
        values = [None, *(length_for(share) * factor for factor in (0.5, 1, 2))]
        best = min(seconds_for_an_example(by_hand(4, quadratic_length=value, **options), cost) for value in values)
        assert best / seconds_for_an_example(batches, cost) >= 0.97, (length_for(share), ranks[0][1])
        assert [printed.count("\n") for _, printed in ranks] == [1, 0, 0, 0]
    assert float(re.search(r"give quadratic_length=([\d.]+)", ranks[0][1])[1]) == pytest.approx(
        length_for(0.6), rel=0.3
    )


def test_full_batches_leave_less_room_to_match_and_the_line_says_so():
    ranks = [own[0] for own in run_ranks(_at_each_share, 2, [0.6], {"max_tokens": 3000})]
    cost = Clock(length_for(0.6)).cost
    found = seconds_for_an_example([batches for batches, _ in ranks], cost)
    assert found < seconds_for_an_example(by_hand(2, max_tokens=3000), cost)
    assert "batch_size too" in ranks[0][1]


def cubic(length):
    return length + length**3 / 3e4


def transducer(sides):
    return sides[..., 0] * sides[..., 1] + 40 * sides[..., 0]


SIDES = np.stack([LENGTHS, LENGTHS // 8 + 1], axis=1)


def _other_costs():
    clock = Clock(cost=cubic, noise=0.05, seed=dist.get_rank())
    found = [train(loader_of(batch_size=16, quadratic_length="auto"), clock)]
    loader = loader_of(SIDES, batch_size=16, quadratic_length="auto", cost=np.multiply)
    return [*found, train(loader, Clock(cost=transducer, noise=0.05, seed=dist.get_rank()), SIDES)]


def test_it_follows_a_cubic_cost_and_the_users_own():
    with_cubes, with_cost = zip(*run_ranks(_other_costs, 4), strict=True)
    assert "n**3" in with_cubes[0][1]
    best = seconds_for_an_example(by_hand(4, batch_size=16, cost=cubic, max_tokens=1e9), cubic)
    assert best / seconds_for_an_example([own for own, _ in with_cubes], cubic) >= 0.97
    best = seconds_for_an_example(by_hand(4, SIDES, batch_size=16, cost=lambda a, b: a * b + 40 * a), transducer, SIDES)
    assert best / seconds_for_an_example([own for own, _ in with_cost], transducer, SIDES) >= 0.97


class Indices(IterableDataset):
    def __iter__(self):
        return iter(range(len(TEXT)))


def _resumed_and_read_ahead():
    def make(kind):
        options = {"batch_size": 8, "quadratic_length": "auto", "collate_fn": list, "seed": 0}
        if kind == "stream":
            return StreamBucketLoader(Indices(), length=TEXT.item, sharded=False, buffer_size=600, **options)
        mix = Mix({"a": range(2000), "b": range(2000, 2500)}, lengths={"a": TEXT[:2000], "b": TEXT[2000:]})
        return BucketLoader(mix if kind == "mix" else range(len(TEXT)), TEXT, **options)

    epochs = []
    for kind in ("indexed", "mix", "stream"):
        loader, states = make(kind), {}
        keep = lambda number: states.update({number: json.dumps(loader.state_dict())})  # noqa: B023, E731
        whole, _ = train(loader, Clock(50), TEXT, after_batch=keep)
        measured_at = json.loads(states[100])["measured_time"]["from_step"]
        unmeasured, _ = train(make(kind), Clock(), TEXT)
        assert len(whole) == len(unmeasured)
        epochs.append(whole)
        assert whole[:measured_at] == unmeasured[:measured_at]
        assert whole[measured_at:] != unmeasured[measured_at:]
        for number in (measured_at, measured_at + 1, 100):
            resumed = make(kind)
            resumed.load_state_dict(json.loads(states[number]))
            batches, printed = train(resumed, Clock(5000), TEXT)
            assert batches == whole[number:], (kind, number)
            assert "quadratic_length" not in printed, printed
    wrap = lambda loader: ReadInThread(loader, depth=1 + 3 * dist.get_rank())  # noqa: E731
    ahead = BucketLoader(torch.arange(len(TEXT)), TEXT, batch_size=8, quadratic_length="auto")
    batches, printed = train(ahead, Clock(50), TEXT, wrap=wrap)
    return [*epochs, [batch.tolist() for batch in batches]], printed


def test_it_is_saved_and_holds_behind_a_prefetcher():
    ranks = run_ranks(_resumed_and_read_ahead, 2)
    for first, second in zip(ranks[0][0], ranks[1][0], strict=True):
        assert ids_in(first + second) == list(range(len(TEXT)))
    assert "quadratic_length=50 " in ranks[0][1]


def _measured_at(noise):
    loader = loader_of(TEXT, batch_size=8, quadratic_length="auto")
    train(loader, Clock(50, noise=noise, seed=dist.get_rank()), TEXT)
    return loader.state_dict()["measured_time"]["from_step"]


def _quiet_and_noisy():
    return _measured_at(0.02), _measured_at(0.3)


def test_it_times_more_steps_where_times_are_noisy():
    assert run_ranks(_quiet_and_noisy, 3) == [(17, 53)] * 3


OPTIONS = [
    {"max_tokens": 400},
    {"max_tokens": 400, "packed": True},
    {"max_tokens": 400, "step_tokens": 1500},
    {"max_tokens": 400, "groups": np.arange(len(TEXT)) % 7, "sync_groups": True},
    {"batch_size": 8, "max_tokens": 300},
    {"batch_size": 8, "buckets": FixedShapes(4)},
    {"batch_size": 8, "order": "per_rank"},
]


def _with_each_option():
    found = []
    for options in OPTIONS:
        loader = loader_of(TEXT, quadratic_length="auto", **options)
        length = len(loader)
        epochs = [train(loader, Clock(50), TEXT)[0] for _ in range(2)]
        assert [len(batches) for batches in epochs] == [length, length], options
        assert loader.state_dict()["measured_time"], options
        found += epochs
    return found


def test_the_number_of_batches_never_changes():
    for ranks in zip(*run_ranks(_with_each_option, 2), strict=True):
        assert ids_in(ids for own in ranks for ids in own) == list(range(len(TEXT)))


class Attending(Recorder):
    def training_step(self, batch, batch_idx):
        timer.time.forward(batch)
        return super().training_step(batch, batch_idx)


def _under_frameworks(folder):
    def make():
        return loader_for(TEXT[:600], None, batch_size=4, quadratic_length="auto")

    timer.time = Clock(30)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        whole, resumed = Attending(), Attending()
        trainer_for(2, [SaveEachBatch(folder, only=60)], accumulate_grad_batches=2).fit(whole, make())
        trainer_for(2, accumulate_grad_batches=2).fit(resumed, make(), ckpt_path=folder / "60.ckpt")
        assert resumed.trained == whole.trained[60:]
        accelerator, trained = accelerator_for(2), []
        model, token_mean = accelerator.prepare(network()), accelerate_ext.TokenMeanLoss(accelerator, count="labels")
        for batch in accelerate_ext.prepare_loader(accelerator, make()):
            timer.time.forward(batch)
            token_mean.backward(mean_loss(model, batch), batch)
            trained.append((0, 0, batch["id"].tolist()))
    return whole.trained, trained, output.getvalue()


def test_lightning_and_accelerate(tmp_path):
    lightning, accelerate, printed = zip(*run_ranks(_under_frameworks, 2, tmp_path, init=False), strict=True)
    assert epoch_ids(lightning, 0) == epoch_ids(accelerate, 0) == list(range(600))
    assert {len(own) for own in lightning + accelerate} == {75}
    assert printed[0].count("give quadratic_length=30 ") == 2


def _under_the_one_line():
    stock = DataLoader(Sequences(TEXT[:403]), batch_size=4, shuffle=True, drop_last=True, collate_fn=collate)
    line = {"lengths": TEXT[:403], "count": "labels", "quadratic_length": "auto"}
    timer.time, module, trained = Clock(30), Attending(), []
    with contextlib.redirect_stdout(io.StringIO()) as output:
        trainer_for(2, [Bucketing(**line)], bucketing=False, weighted=False, max_epochs=2).fit(module, stock)
        accelerator = accelerator_for(2)
        model, loader = accelerator.prepare(network()), accelerate_ext.prepare_loader(accelerator, stock, **line)
        for epoch in range(2):
            for batch in loader:
                timer.time.forward(batch)
                accelerator.backward(mean_loss(model, batch))
                trained.append((epoch, 0, batch["id"].tolist()))
    return module.trained, trained, output.getvalue()


def test_the_one_line_keeps_the_scripts_steps():
    *frameworks, printed = zip(*run_ranks(_under_the_one_line, 2, init=False), strict=True)
    for ranks in frameworks:
        assert epoch_ids(ranks, 0) == epoch_ids(ranks, 1) == list(range(403))
        assert {len(own) for own in ranks} == {100}
    assert printed[0].count("give quadratic_length=30 ") == 2


def _backward_under_ddp():
    """The clock moves far where DDP waits for the other ranks: in a callback that its gradient hooks queue."""
    model, clock = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)), Clock()

    def late(state, bucket):
        arrived = torch.futures.Future()
        arrived.set_result(bucket.buffer())
        torch.autograd.Variable._execution_engine.queue_callback(lambda: clock.compute([1e6]))
        return arrived

    timer.time = clock
    model.register_comm_hook(None, late)
    timed = timer.BatchTimer(torch.device("cpu"))
    loss = Passes.apply(model(torch.ones(2)), clock, [100])
    timed.end_forward(loss)
    loss.backward()
    return timed.seconds(), clock.now


def test_the_timer_holds_both_passes_and_not_the_wait_after_them():
    assert run_ranks(_backward_under_ddp, 1) == [(pytest.approx(0.003), pytest.approx(10.003))]


def test_ranks_that_cannot_agree_keep_their_batches(monkeypatch):
    monkeypatch.setattr(timer, "time", None)
    batches, printed = train(loader_of(batch_size=16, quadratic_length="auto", num_replicas=8, rank=0), Clock(100))
    assert batches == by_hand(8, batch_size=16)[0]
    assert "quadratic_length=100 " in printed


def test_a_loop_that_cannot_be_timed_is_refused():
    next(batches := iter(loader_of(batch_size=16, quadratic_length="auto")))
    with pytest.raises(RuntimeError, match="through TokenMeanLoss"):
        torch.optim.SGD(network().parameters()).step()
    batches.close()
