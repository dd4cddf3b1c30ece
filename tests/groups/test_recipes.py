"""The recipes for images, graphs and transducers, on the real libraries and on two ranks."""

import itertools
import re
from functools import partial

import pytest
import torch
from torch.nn.functional import mse_loss

from tests.groups.recipes import check_against_one_process, set_up, train
from tests.launches.commands import ROOT, launch
from tests.ranks import free_port, run_ranks


def accelerate_launch(folder, *words):
    job = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    return launch(folder, "-m", "accelerate.commands.launch", *job, *words, ACCELERATE_USE_CPU="true")


def test_images_under_accelerate_launch(tmp_path):
    accelerate_launch(tmp_path, "--module", "tests.groups.recipes", tmp_path)
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    names = set_up("images")
    images, unet = names["images"], names["unet"]

    def summed_loss(indices, notes):
        noise, times = notes
        clean = torch.stack([images[index] for index in indices])
        assert clean[:, 0].numel() <= 4 * 12 * 8
        predicted = unet(names["scheduler"].add_noise(clean, noise, times), times).sample
        return (predicted - noise).square().mean(dim=(1, 2, 3)).sum()

    check_against_one_process(ranks, unet, names["optimizer"], summed_loss, examples=len(images))
    first_noise = [rank["batches"][0]["notes"][0].flatten()[0] for rank in ranks]
    assert first_noise[0] != first_noise[1]


@pytest.mark.slow
def test_the_image_example_learns(tmp_path):
    output = accelerate_launch(tmp_path, ROOT / "examples/image_buckets.py", "--images=200", "--epochs=1")
    ((first, last),) = re.findall(r"Loss fell from (\S+) to (\S+) on 2 ranks", output)
    assert float(last) < float(first)


def _graphs(edit):
    names = set_up("graphs")
    return train("graphs", names, watched=names["model"], edit=edit)


_GRAPHS_TAKEN_OVER = (
    'loader = prepare_loader(accelerator, loader, count="examples")',
    """
from torch_geometric.loader import DataLoader
loader = DataLoader(graphs, batch_size=6, shuffle=True)
loader = prepare_loader(accelerator, loader, lengths=sizes, packed=True, count="examples")""",
)


@pytest.mark.parametrize("edit", [("", ""), _GRAPHS_TAKEN_OVER], ids=["as printed", "one line"])
def test_graphs(edit):
    ranks = run_ranks(_graphs, 2, edit, init=False)
    names = set_up("graphs")
    graphs, model = names["graphs"], names["model"]

    def summed_loss(indices, _):
        own = [graphs[index] for index in indices]
        assert sum(graph.num_nodes for graph in own) <= 150
        assert sum(graph.num_edges for graph in own) <= 450
        return sum(mse_loss(model(graph.x, graph.edge_index, None), graph.y) for graph in own)

    check_against_one_process(ranks, model, names["optimizer"], summed_loss, examples=len(graphs))


def rnnt_loss(logits, targets, logit_lengths, target_lengths, *, blank, reduction):
    """Minus the log of the summed probability of every alignment, by the forward recursion."""
    assert reduction == "mean"
    scores = logits.log_softmax(dim=-1)
    rows, frames, places, _ = scores.shape
    blanks = scores[..., blank]
    labels = scores[:, :, :-1].gather(3, targets.long()[:, None, :, None].expand(rows, frames, places - 1, 1))[..., 0]
    emitted = torch.nn.functional.pad(labels.cumsum(dim=2), (1, 0))  # of all labels before a place, within one frame
    reached = [emitted[:, 0]]
    for frame in range(1, frames):
        entered = reached[-1] + blanks[:, frame - 1]
        reached.append(emitted[:, frame] + (entered - emitted[:, frame]).logcumsumexp(dim=1))
    ended = torch.stack(reached, dim=1) + blanks
    return -ended[torch.arange(rows), logit_lengths.long() - 1, target_lengths.long()].mean()


def test_the_transducer_loss_sums_over_every_alignment():
    logits, text = torch.randn(4, 3, 5, generator=torch.Generator().manual_seed(0)), [2, 4]
    chances, total = logits.softmax(dim=-1), 0
    for frames_of_labels in itertools.combinations_with_replacement(range(4), 2):
        labels = [chances[frame, place, text[place]] for place, frame in enumerate(frames_of_labels)]
        blanks = [chances[frame, sum(at <= frame for at in frames_of_labels), 0] for frame in range(4)]
        total += torch.stack(labels + blanks).prod()
    arguments = map(torch.tensor, ([text], [4], [2]))
    torch.testing.assert_close(rnnt_loss(logits[None], *arguments, blank=0, reduction="mean"), -total.log())


def _transducer(edit):
    import lightning

    names = set_up("transducers", rnnt_loss=rnnt_loss)
    lightning.Trainer = partial(lightning.Trainer, accelerator="cpu", devices=2, strategy="ddp")
    places = []
    names["model"].joiner.register_forward_hook(lambda _, __, logits: places.append(logits[..., 0].numel()))
    return train("transducers", names, watched=names["model"].joiner, notes=lambda: places[-1], edit=edit)


_TRANSDUCER_TAKEN_OVER = (
    'trainer = L.Trainer(max_epochs=1, callbacks=[Bucketing(count="examples")])',
    """
loader = torch.utils.data.DataLoader(recordings, batch_size=4, shuffle=True, collate_fn=PadCollator())
bucketing = Bucketing(lengths=lengths, cost=lambda frames, labels: frames * (labels + 1), count="examples")
trainer = L.Trainer(max_epochs=1, callbacks=[bucketing])""",
)


@pytest.mark.parametrize(
    ("edit", "budget"), [(("", ""), 500), (_TRANSDUCER_TAKEN_OVER, 4 * 19 * 10)], ids=["as printed", "one line"]
)
def test_a_transducer_in_lightning(edit, budget):
    ranks = run_ranks(_transducer, 2, edit, init=False)
    names = set_up("transducers", rnnt_loss=rnnt_loss)
    recordings, model = names["recordings"], names["model"]

    def summed_loss(indices, joint_places):
        assert joint_places <= budget
        return sum(model.training_step(torch.utils.data.default_collate([recordings[index]])) for index in indices)

    check_against_one_process(ranks, model, model.configure_optimizers(), summed_loss, examples=len(recordings))
