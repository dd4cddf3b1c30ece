"""Every example weighs the same, whatever the order and the loop."""

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.utils.data import DataLoader

import accelerate_ext
import lightning_ext
from rankwise import BucketLoader, FixedShapes, PadCollator, TokenMeanLoss
from tests.accelerate.harness import accelerator_for
from tests.lightning.harness import Recorder, trainer_for
from tests.ranks import run_ranks
from tests.toy import (
    Sequences,
    collate,
    count_labels,
    flat,
    lengths_of,
    loader_for,
    mean_loss,
    network,
    relative_error,
    true_gradient,
    worst_error,
)

LENGTHS = np.random.default_rng(5).lognormal(5, 1.3, 4000).clip(1, 4000)
IS_LONG = torch.tensor(np.median(LENGTHS) < LENGTHS, dtype=torch.float64)


def learned_share(order, count, rate):
    """One number, fitted by SGD to whether each example is longer than the median. Also the steps' sizes."""
    loader = BucketLoader(IS_LONG, LENGTHS, max_tokens=8000, order=order)
    share, token_mean = torch.zeros((), dtype=torch.float64, requires_grad=True), TokenMeanLoss(loader, count=count)
    optimizer, path, sizes = torch.optim.SGD([share], lr=rate), [], []
    for _ in range(8):
        for batch in loader:
            token_mean(((share - batch) ** 2).mean(), batch).backward()
            if order != "fixed" or loader.step.last:  # or the number would follow the lengths as they rise
                optimizer.step()
                optimizer.zero_grad()
            path.append(share.item())
            sizes.append(len(batch))
    return np.array(path[len(path) // 2 :]), np.array(sizes)


@pytest.mark.parametrize(
    ("order", "count"), [("stratified", len), ("synced", len), ("per_rank", "examples"), ("fixed", "examples")]
)
def test_the_learned_share_of_long_examples_is_a_half(order, count):
    assert learned_share(order, count, rate=0.003)[0].mean() == pytest.approx(0.5, abs=0.02)


def test_sgd_is_stable_when_a_step_holds_ten_times_the_usual_count():
    path, sizes = learned_share("synced", "examples", rate=0.05)
    assert sizes.max() > 10 * np.median(sizes)
    assert 0 <= path.min() < path.max() <= 1


class TwoOptimizers(Recorder):
    """As a GAN, it steps one optimizer after the other on each batch."""

    def __init__(self, backward):
        super().__init__()
        self.other, self.backward_with, self.automatic_optimization = network(), backward, False

    def training_step(self, batch, batch_idx):
        step = self.trainer.train_dataloader.step
        self.trained.append((0, batch_idx, [] if step.filler else step.indices))
        for net, optimizer in zip((self.net, self.other), self.optimizers(), strict=True):
            optimizer.zero_grad()
            with optimizer.toggle_model():
                self.backward_with(self, mean_loss(net, batch))
            optimizer.step()
        assert torch.equal(flat(p.grad for p in self.net.parameters()), flat(p.grad for p in self.other.parameters()))
        self.gradients.append(flat(p.grad for p in self.net.parameters()).clone())

    def on_before_optimizer_step(self, optimizer):
        pass

    def configure_optimizers(self):
        return [torch.optim.SGD(net.parameters(), lr=0) for net in (self.net, self.other)]


def _manual():
    module = TwoOptimizers(L.LightningModule.manual_backward)
    trainer_for(2, strategy="ddp_find_unused_parameters_true").fit(module, loader_for(50))
    return module.trained, module.gradients


def test_manual_optimization():
    assert worst_error(run_ranks(_manual, 2, init=False), lengths_of(50)) < 1e-9
    with pytest.raises(RuntimeError, match="manual_backward"):
        trainer_for().fit(TwoOptimizers(lambda _, loss: loss.backward()), loader_for(50))
    with pytest.raises(RuntimeError, match="ends_step"):
        trainer_for().fit(TwoOptimizers(L.LightningModule.manual_backward), loader_for(50, step_tokens=200))


def _fabric():
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    model, loader = fabric.setup(network()), lightning_ext.setup_loader(fabric, loader_for([40] * 7, step_tokens=160))
    token_mean, trained, gradients = TokenMeanLoss(loader, count="labels"), [], []
    for batch in loader:
        trained.append((0, len(gradients), [] if loader.filler else loader.step.indices))
        with fabric.no_backward_sync(model, enabled=not loader.ends_step):
            fabric.backward(token_mean(mean_loss(model, batch), batch))
        if loader.ends_step:
            gradients.append(flat(p.grad for p in model.parameters()).clone())
            model.zero_grad()
    return trained, gradients


def test_fabric_with_accumulation_and_fillers():
    assert worst_error(run_ranks(_fabric, 2, init=False), [40] * 7) < 1e-9


def test_a_stock_loader_is_weighted_too():
    module = Recorder(lr=0)
    trainer_for(accumulate_grad_batches=2).fit(module, DataLoader(Sequences(lengths_of(50)), 4, collate_fn=collate))
    data = Sequences(lengths_of(50))
    mean_count = sum(int(count_labels(data[index])) for index in range(50)) * 8 / 50
    for step, found in enumerate(module.gradients):
        summed = true_gradient(data, [index for _, at, ids in module.trained if at == step for index in ids])
        divisor = summed.norm() / found.norm()
        assert relative_error(found * divisor, summed) < 1e-9
        # No sample can be taken from such a loader, so the divisor follows its first steps.
        assert float(divisor) == pytest.approx(mean_count, rel=0.15 if step > 3 else 0.6)


def _unweighted():
    accelerator, model = accelerator_for(1), network()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0))
    batch = next(batches := iter(accelerate_ext.prepare_loader(accelerator, loader_for(50))))
    accelerator.backward(mean_loss(model, batch))
    with pytest.raises(RuntimeError, match=r"TokenMeanLoss.*count=None"):
        optimizer.step()
    as_it_was = flat(p.grad for p in model.parameters())
    optimizer.zero_grad()
    accelerate_ext.TokenMeanLoss(accelerator, count=None).backward(mean_loss(model, batch), batch)
    optimizer.step()
    batches.close()
    return torch.equal(as_it_was, flat(p.grad for p in model.parameters()))


def test_accelerate_refuses_an_unweighted_loss_until_told_that_it_needs_no_weights():
    assert run_ranks(_unweighted, 1, init=False) == [True]


def _compiled(model, how, graphs):
    options = {"backend": lambda graph, _: graphs.append(graph) or graph.forward, "fullgraph": True}
    torch.compiler.reset()
    if how == "in place":
        model.compile(**options)
    if how == "a function":
        return torch.compile(lambda **batch: model(**batch), **options)
    return torch.compile(model, **options) if how == "a module" else model


@pytest.mark.parametrize(
    "how", ["not", "a module", *(pytest.param(how, marks=pytest.mark.slow) for how in ("in place", "a function"))]
)
def test_labels_that_a_causal_model_shifts_are_counted_as_it_counts_them_and_in_one_graph(how):
    from tests.trainers.harness import llama

    model, graphs = llama(use_cache=False), []
    rows = [{"input_ids": ids, "labels": ids} for ids in (torch.arange(n + 1) for n in lengths_of(30))]
    loader = BucketLoader(rows, lengths_of(30) + 1, max_tokens=42, buckets=FixedShapes(1), collate_fn=PadCollator())
    token_mean, forward = TokenMeanLoss(loader, count="labels"), _compiled(model, how, graphs)
    for batch in loader:
        token_mean(forward(**batch).loss, batch).backward()
    assert len(graphs) == (how != "not")
    found = flat(p.grad for p in model.parameters())
    summed = sum(model.forward(**PadCollator()([row])).loss * (len(row["labels"]) - 1) for row in rows)
    expected = flat(torch.autograd.grad(summed, list(model.parameters())))
    assert torch.allclose(found / found.norm(), expected / expected.norm(), atol=1e-6)


def _step_loss():
    scaled, shown = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")), []
    for options in ({}, {"plugins": [scaled]}):
        module, weighting = Recorder(lr=0, dtype=torch.float32), lightning_ext.TokenMeanLoss("labels")
        trainer_for(2, [weighting], accumulate_grad_batches=2, max_steps=2, **options).fit(module, loader_for(50))
        shown.append(weighting.weights.step_loss.shown()["step_loss"])
    return [index for _, step, ids in module.trained if step == 0 for index in ids], shown


def test_the_bar_gets_the_mean_loss_of_a_whole_step_also_under_a_loss_scaler():
    (first, (shown, scaled)), (second, _) = run_ranks(_step_loss, 2, init=False)
    whole_step = collate([Sequences(lengths_of(50))[index] for index in first + second])
    assert shown == pytest.approx(mean_loss(network(), whole_step).item(), rel=1e-5)
    assert scaled == pytest.approx(shown, rel=1e-3)


def _loss_parallel(count):
    """Both ranks hold a part of one model, and get the same batches."""
    model, loader = network(), loader_for(60, num_replicas=1, rank=0, seed=0, unlabelled=range(20))
    head = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    parallelize_module(model, init_device_mesh("cpu", (2,)), {"1": head})
    token_mean, trained, gradients = TokenMeanLoss(loader, count=count), [], []
    for batch in loader:
        with loss_parallel():
            loss = torch.nn.functional.cross_entropy(model(batch["tokens"].flatten()), batch["labels"].flatten())
            token_mean(loss, batch).backward()
        trained.append((0, len(gradients), batch["id"].tolist()))
        gradients.append(flat(parameter.grad for parameter in model.parameters()))
        model.zero_grad()
    return (trained, gradients), loader.loop.step_loss.shown()


def test_a_loss_that_is_a_dtensor():
    ranks, shown = zip(*run_ranks(_loss_parallel, 2, "labels"), strict=True)
    assert worst_error(ranks, lengths_of(60), unlabelled=range(20)) < 1e-9
    assert 1 < shown[0]["step_loss"] < 4


@pytest.mark.parametrize("count", ["examples", "labels"])
def test_no_loss_is_read_from_its_device(count):
    """Reading a tensor on the meta device raises."""
    model, loader = network().to("meta"), loader_for(120)
    token_mean = TokenMeanLoss(loader, count=count)
    for batch in loader:
        token_mean(mean_loss(model, {name: tensor.to("meta") for name, tensor in batch.items()}), batch).backward()
    assert model[0].weight.grad.is_meta
    assert loader.state_dict()["divisors"][0]["steps"] == len(loader)


def _stock_loader_resumed(folder):
    batches, gradients = list(DataLoader(Sequences(lengths_of(12)), 4, collate_fn=collate)), []
    for resumed in (False, True):
        accelerator, model = accelerator_for(1), network()
        token_mean = accelerate_ext.TokenMeanLoss(accelerator, count="labels")
        if resumed:
            accelerator.load_state(folder)
        else:
            token_mean.backward(mean_loss(model, batches[0]), batches[0])
            accelerator.save_state(folder)
            model.zero_grad()
        token_mean.backward(mean_loss(model, batches[1]), batches[1])
        gradients.append(flat(p.grad for p in model.parameters()).tolist())
    return gradients


def test_accelerate_saves_the_divisor_of_a_stock_loader(tmp_path):
    unbroken, resumed = run_ranks(_stock_loader_resumed, 1, tmp_path, init=False)[0]
    assert unbroken == resumed
