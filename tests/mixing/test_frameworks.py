"""Mixes and bad examples on real ranks."""

from collections import Counter

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import accelerate_ext
from rankwise import BadExampleError, BucketLoader, Mix, TokenMeanLoss
from tests.accelerate.harness import accelerator_for, train
from tests.lightning.harness import Recorder, SaveEachBatch, trainer_for
from tests.mixing.faulty import LENGTHS, dropping, faulty_loader
from tests.ranks import run_ranks
from tests.toy import Sequences, collate, epoch_ids, flat, lengths_of, network, relative_error

BAD = [0, 1, 17, 23]
GOOD = [index for index in range(len(LENGTHS)) if index not in BAD]
WEIGHTS = {"big": 1, "small": 1}


def bad_loader(way):
    if way == "skipped":
        return faulty_loader(BAD, skip_bad_examples=0.1, order="fixed")
    return faulty_loader([], collate_fn=dropping(BAD), costliest_first=True)  # so that a pass begins with an empty one


def mixed_loader(weights=WEIGHTS, **options):
    """The ids of "big" are below 60."""
    data, lengths = Sequences(lengths_of(72)), lengths_of(72)
    parts = {"big": range(60), "small": range(60, 72)}
    sources = {name: torch.utils.data.Subset(data, part) for name, part in parts.items()}
    mix = Mix(sources, lengths={name: lengths[part] for name, part in parts.items()}, weights=weights)
    return BucketLoader(mix, mix.lengths, max_tokens=60, collate_fn=collate, seed=0, **options)


class Rows(L.pytorch.loggers.Logger):
    name = version = "rows"

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)

    def log_hyperparams(self, *_, **__):
        pass


def example_mean(model, ids):
    return model(torch.as_tensor(ids) % 7).square().sum(dim=1).mean()


def _epoch_gradient(way):
    model = DistributedDataParallel(network())
    loader = bad_loader(way)
    token_mean = TokenMeanLoss(loader, count="examples")
    fillers = 0
    for batch in loader:
        token_mean(example_mean(model, batch["id"]), batch).backward()
        fillers += loader.filler
    dist.barrier()
    return flat(p.grad for p in model.parameters()), loader.step.step_examples, fillers, loader.skipped_examples


@pytest.mark.parametrize("way", ["skipped", "dropped"])
def test_under_ddp_every_good_example_weighs_the_same(way):
    ranks = run_ranks(_epoch_gradient, 2, way)
    model = network()
    summed = flat(torch.autograd.grad(example_mean(model, GOOD) * len(GOOD), list(model.parameters())))
    assert sum(fillers for _, _, fillers, _ in ranks) >= 2
    for gradient, divisor, _, skipped in ranks:
        assert relative_error(gradient * divisor, summed) < 1e-9
        assert skipped == (len(BAD) if way == "skipped" else 0)


def _batches_of_each_rank():
    plan = faulty_loader([], num_replicas=2, rank=0), faulty_loader([], num_replicas=2, rank=1)
    return [[loader.step.indices for _ in loader] for loader in plan]


def _read_with_share(bad):
    loader = faulty_loader(bad, skip_bad_examples=0.1)
    batches, error = iter(loader), None
    for _ in range(len(loader)):
        try:
            next(batches, None)
        except BadExampleError as raised:
            error = str(raised)
        dist.barrier()
    return error


@pytest.mark.slow
def test_the_share_is_of_all_ranks_together():
    first, second = ([index for batch in batches for index in batch] for batches in _batches_of_each_rank())
    assert run_ranks(_read_with_share, 2, first[:4]) == [None, None]
    assert any(
        "5 examples could not" in (error or "") for error in run_ranks(_read_with_share, 2, first[:3] + second[:2])
    )


def _fit_on_unreadable(framework):
    if framework == "lightning":
        checkpoints = L.pytorch.callbacks.ModelCheckpoint("checkpoints", save_on_exception=True)
        trainer_for(2, [checkpoints]).fit(Recorder(), faulty_loader([17], num_workers=1))
    else:
        train(accelerator_for(2), faulty_loader([17]))


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_an_unreadable_example_stops_every_rank(framework):
    with pytest.raises(AssertionError, match=r"(?s)rank 0: .*rank 1: ") as failure:
        run_ranks(_fit_on_unreadable, 2, framework, init=False, timeout=60)
    assert "Could not read example 17" in str(failure.value)
    assert "hung" not in str(failure.value)


class Means(Recorder):
    def validation_step(self, batch, batch_idx):
        self.log("mean_id", batch["id"].double().mean(), sync_dist=True)


def _lightning_with_bad_examples(way):
    module, logger = Means(), Rows()
    trainer = trainer_for(2, logger=logger, log_every_n_steps=1000)
    trainer.fit(module, bad_loader(way))
    mean = trainer.validate(module, bad_loader(way), verbose=False)[0]["mean_id"]
    predictions = [None if entry is None else int(entry) for entry in trainer.predict(module, bad_loader(way))]
    return module.trained, mean, predictions, logger.rows


@pytest.mark.slow
@pytest.mark.parametrize("way", ["skipped", "dropped"])
def test_lightning_goes_by_what_was_in_the_batch(way):
    ranks = run_ranks(_lightning_with_bad_examples, 2, way, init=False)
    assert epoch_ids([trained for trained, *_ in ranks], 0) == GOOD
    for _, mean, predictions, _ in ranks:
        assert mean == pytest.approx(sum(GOOD) / len(GOOD))
        assert predictions == [None if index in BAD else index for index in range(len(LENGTHS))]
    assert ranks[0][3][0].get("rankwise/skipped_examples") == (4 if way == "skipped" else None)


def _accelerate_with_bad_examples(world, way):
    accelerator = accelerator_for(world)
    trained, *_ = train(accelerator, bad_loader(way))
    loader = accelerate_ext.prepare_loader(accelerator, bad_loader(way))
    with torch.no_grad():
        gathered = [accelerator.gather_for_metrics({"id": batch["id"]})["id"] for batch in loader]
    predictions = accelerate_ext.predict(loader, lambda batch: batch["id"].tolist())
    return trained, sorted(torch.cat(gathered).tolist()), predictions


@pytest.mark.slow
@pytest.mark.parametrize(("world", "way"), [(1, "skipped"), (2, "dropped")])
def test_accelerate_goes_by_what_was_in_the_batch(world, way):
    ranks = run_ranks(_accelerate_with_bad_examples, world, world, way, init=False)
    assert epoch_ids([trained for trained, *_ in ranks], 0) == GOOD
    for _, gathered, predictions in ranks:
        assert gathered == GOOD
        assert predictions == [None if index in BAD else index for index in range(len(LENGTHS))]


class Curriculum(Recorder):
    """Its epochs differ in weights, and so in length."""

    WEIGHTS = (WEIGHTS, {"big": 0, "small": 1}, {"big": 5, "small": 1}, WEIGHTS)

    def __init__(self, reloads):
        super().__init__()
        self.reloads = reloads

    def train_dataloader(self):
        return mixed_loader(self.WEIGHTS[self.current_epoch if self.reloads else 0], step_tokens=240)

    def on_train_epoch_start(self):
        if not self.reloads:
            self.trainer.train_dataloader.dataset.weights = self.WEIGHTS[self.current_epoch]


def _fit_curriculum(world, reloads, folder, resume):
    module, logger = Curriculum(reloads), Rows()
    callbacks = [] if resume else [SaveEachBatch(folder)]
    options = {"reload_dataloaders_every_n_epochs": int(reloads), "logger": logger, "log_every_n_steps": 1000}
    trainer_for(world, callbacks, max_epochs=4, **options).fit(module, ckpt_path=resume)
    return module.trained, logger.rows


@pytest.mark.slow
@pytest.mark.parametrize("reloads", [False, True], ids=["assigned", "reloaded"])
def test_lightning_follows_new_weights_logs_the_shares_and_resumes(reloads, tmp_path):
    ranks = run_ranks(_fit_curriculum, 2, 2, reloads, tmp_path, None, init=False)
    records = [trained for trained, _ in ranks]
    epochs = [epoch_ids(records, epoch) for epoch in range(4)]
    assert [(len(ids), sum(index < 60 for index in ids)) for ids in epochs] == [(72, 36), (72, 0), (72, 60), (72, 36)]
    assert [row["rankwise/share/big"] for row in ranks[0][1]] == pytest.approx([0.5, 0, 5 / 6, 0.5])
    assert set(Counter(index for ids in epochs for index in ids if index < 60).values()) == {2, 3}

    second_step = sorted({step for epoch, step, _ in records[0] if epoch == 2})[1]
    stop = sum(step < second_step for _, step, _ in records[0])
    [(rest, _)] = run_ranks(_fit_curriculum, 1, 1, reloads, tmp_path, f"{tmp_path}/{stop}.ckpt", init=False)
    resumed = [*(record[:stop] for record in records), rest]
    assert [epoch_ids(resumed, epoch) for epoch in range(4)] == epochs


def _accelerate_mix():
    from accelerate.tracking import GeneralTracker

    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "rows", False, None

        def log(self, values, step=None):
            rows.append(values)

    rows = []
    accelerator = accelerator_for(2, log_with=Tracker())
    accelerator.init_trackers("test")
    train(accelerator, mixed_loader(), epochs=2)
    return [row["rankwise/share/small"] for row in rows]


@pytest.mark.slow
def test_accelerate_logs_the_shares_of_all_ranks():
    assert run_ranks(_accelerate_mix, 2, init=False)[0] == [0.5, 0.5]


def _weights_by_rank():
    loader = mixed_loader()
    list(loader)
    loader.dataset.weights = {"big": 1 + dist.get_rank(), "small": 1}
    with pytest.raises(ValueError, match="different weights"):
        list(loader)
    with pytest.raises(ValueError, match="differ in the mix's weights"):
        list(mixed_loader({"big": 1 + dist.get_rank(), "small": 1}))


@pytest.mark.slow
def test_ranks_with_different_weights_are_refused():
    run_ranks(_weights_by_rank, 2)


def _bucket_trainer_on_a_mix():
    import transformers

    class Rows(list):
        def __getitem__(self, index):
            if self is sources["small"] and index == 5:
                raise OSError("corrupt file")
            return {"input_ids": (ids := super().__getitem__(index)), "labels": ids}

    sources = {"big": Rows([1] * n for n in lengths_of(60) + 1), "small": Rows([2] * n for n in lengths_of(12) + 1)}
    mix = Mix(sources, lengths={name: list(map(len, rows)) for name, rows in sources.items()}, weights=WEIGHTS)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=4, n_embd=8, n_layer=1, n_head=1))
    trained = []
    model.register_forward_pre_hook(
        lambda _, __, batch: trained.extend(batch["input_ids"][:, 0].tolist()), with_kwargs=True
    )
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        num_train_epochs=2,
        logging_strategy="epoch",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = accelerate_ext.BucketTrainer(
        model=model,
        args=arguments,
        train_dataset=mix,
        data_collator=collate,
        max_tokens=60,
        bucketing={"skip_bad_examples": 0.05},
    )
    trainer.train()
    return trained, [row["rankwise/share/small"] for row in trainer.state.log_history if "loss" in row]


@pytest.mark.slow
def test_bucket_trainer_takes_a_mix_with_a_bad_example():
    pytest.importorskip("transformers")
    ranks = run_ranks(_bucket_trainer_on_a_mix, 2, init=False)
    assert Counter(source for trained, _ in ranks for source in trained) == {1: 72, 2: 66}
    assert ranks[0][1] == [0.5, 0.5]
