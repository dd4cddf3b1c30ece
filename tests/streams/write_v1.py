"""Wrote the checkpoints in v1/, from a checkout of commit 83d3bd4: `python -m write_v1 FOLDER`. Do not run it again."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from rankwise import BucketChainLoader
from tests.accelerate.harness import accelerator_for, train
from tests.lightning.harness import Recorder, SaveEachBatch, trainer_for
from tests.ranks import run_ranks
from tests.streams.sources import Stateful, Stream, length_of, measure, stream_loader, take
from tests.toy import Sequences, collate


def chain(*, sharded, **options):
    buckets = [Stream(counts=[30, 23]), Stream(counts=[25, 40])] if sharded else [Stream(41), Stream(60)]
    return BucketChainLoader(
        buckets, length=measure, batch_size=2, sharded=sharded, buffer_size=5, collate_fn=collate, **options
    )


LOADERS = {
    "common": lambda: stream_loader(Stream(200)),
    "common with state": lambda: stream_loader(Stateful(200), num_workers=1),
    "sharded with state": lambda: stream_loader(Stateful(counts=[130, 70])),
    "sharded with workers": lambda: stream_loader(Stream(counts=[101, 99]), num_workers=2),
    "indexed": lambda: stream_loader(Sequences([length_of(index) for index in range(200)])),
    "common chain": lambda: chain(sharded=False, repeats=[1, 2]),
    "sharded chain": lambda: chain(sharded=True, order="per_rank"),
}
IN_FRAMEWORKS = ("sharded with state", "common chain")


def fit(loader, callbacks=(), checkpoint=None):
    module = Recorder()
    trainer_for(2, callbacks, max_epochs=2, accumulate_grad_batches=2).fit(module, loader, ckpt_path=checkpoint)
    return module.trained


def _write(scratch):
    following, states = {}, {}
    for place, name in enumerate(IN_FRAMEWORKS):
        following[f"lightning {name}"] = fit(LOADERS[name](), [SaveEachBatch(scratch / f"lightning{place}", only=8)])[
            8:
        ]
        accelerator = accelerator_for(2, gradient_accumulation_steps=2)
        following[f"accelerate {name}"] = train(
            accelerator, LOADERS[name](), epochs=2, save=scratch / f"accelerate{place}"
        )[0][8:]
    for name, make in LOADERS.items():
        whole, broken = make(), make()
        for loader in (whole, broken):
            loader.set_epoch(1)
        take(broken, 9)
        following[name], states[name] = take(whole)[9:], broken.state_dict()
    return following, states


if __name__ == "__main__":
    folder, scratch = Path(sys.argv[1]), Path(tempfile.mkdtemp())
    following, states = zip(*run_ranks(_write, 2, scratch, init=False), strict=True)
    for place in range(len(IN_FRAMEWORKS)):
        ignored = shutil.ignore_patterns("random_states*")
        shutil.copytree(scratch / f"accelerate{place}/8", folder / f"accelerate{place}", ignore=ignored)
        shutil.copy(scratch / f"lightning{place}/8.ckpt", folder / f"lightning{place}.ckpt")
    (folder / "streams_v1.json").write_text(json.dumps({"states": states[0], "following": following}))
