import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from lightning import Fabric
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from accelerate_ext import prepare_rings
from lightning_ext import FabricRingStrategy
from rankwise.distributed.rings import Ring, gather_parts, open_rings, own_part, reduce_over_rings
from tests.ranks import run_ranks
from tests.rings.test_gradients import Branches, gradients, launched_on

PARTS = {1: [[0, 2], [3, 1]], 2: [[0, 2], [1, 3]]}


def _accelerate_in_parts():
    handler = DistributedDataParallelKwargs(find_unused_parameters=True)
    accelerator = Accelerator(cpu=True, kwargs_handlers=[handler])
    with prepare_rings(accelerator, PARTS, data_ring=1, gradient_rings=[1, 2]) as rings:
        model = accelerator.prepare(Branches())
        stock = DistributedDataParallel(Branches(), process_group=rings[1], find_unused_parameters=True)
        torch.testing.assert_close(gradients(model, unused=True), gradients(stock, unused=True))
        assert launched_on(rings[2]) > 0

        with pytest.raises(RuntimeError, match=r"save_state writes one rank's weights.*2 parts"):
            accelerator.save_state("state")
        with pytest.raises(RuntimeError, match="save_model writes one rank's weights"):
            accelerator.save_model(model, "model")
        with pytest.raises(RuntimeError, match="would read different batches"):
            accelerator.prepare(DataLoader(range(8)))
        with pytest.raises(RuntimeError, match="too late"):
            prepare_rings(accelerator, PARTS, data_ring=1)

        if parts := gather_parts({"from": dist.get_rank()}, rings):
            torch.save(parts, "parts.pt")
        dist.barrier()
        return accelerator.rings.sampler_kwargs["rank"], own_part(torch.load("parts.pt"), rings)["from"]


def test_accelerate_with_a_data_ring_and_gradient_rings():
    assert run_ranks(_accelerate_in_parts, 4, init=False) == [(0, 0), (1, 1), (1, 0), (0, 1)]


def _fabric_in_parts():
    strategy = FabricRingStrategy(PARTS, data_ring=1, gradient_rings=[2], gradient_mode="deal")
    fabric = Fabric(accelerator="cpu", devices=4, strategy=strategy)
    fabric.launch()
    layer = torch.nn.Linear(1, 1)
    model = fabric.setup(layer)
    fabric.backward(model(torch.tensor([float(fabric.global_rank)])).sum())
    assert launched_on(strategy.rings[2]) == 1
    with pytest.raises(RuntimeError, match=r"fabric\.save writes one rank's weights"):
        fabric.save("model.pt", {"model": model})
    batches = [int(batch) for batch in fabric.setup_dataloaders(DataLoader(range(4)))]
    strategy.close_rings()
    return float(layer.weight.grad), batches


def test_fabric_with_a_data_ring_and_gradient_rings():
    assert run_ranks(_fabric_in_parts, 4, init=False) == [(1, [0, 2]), (2, [1, 3]), (1, [1, 3]), (2, [0, 2])]


def _stock_fabric():
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    with open_rings({1: Ring()}) as rings:
        model = fabric.setup(torch.nn.Linear(1, 1))
        reduce_over_rings(model, rings, [1])
        fabric.backward(model(torch.tensor([float(fabric.global_rank)])).sum())
        return float(model.weight.grad), launched_on(rings[1])


def test_the_core_takes_fabrics_wrapper():
    assert run_ranks(_stock_fabric, 2, init=False) == [(0.5, 1)] * 2
