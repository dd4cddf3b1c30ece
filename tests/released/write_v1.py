"""Wrote the checkpoints in v1/, from a checkout of commit 83d3bd4: `python -m write_v1 FOLDER`. Do not run it again."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from lightning.pytorch.utilities import CombinedLoader

from tests.accelerate.harness import accelerator_for, train
from tests.lightning.harness import SaveEachBatch
from tests.lightning.test_resume import fit
from tests.ranks import run_ranks
from tests.toy import loader_for


def _write(scratch):
    single = fit(loader_for(90), callbacks=[SaveEachBatch(scratch / "single")], world=2, accumulate_grad_batches=2)
    combined = CombinedLoader([loader_for([20] * 24), loader_for([20] * 8)], "max_size_cycle")
    cycling = fit(combined, callbacks=[SaveEachBatch(scratch / "cycling")], world=2)
    accelerator = accelerator_for(2, gradient_accumulation_steps=2)
    trained = train(accelerator, loader_for(90), epochs=2, save=scratch / "accelerate")[0]
    return {"lightning": single.trained[4:], "cycling": cycling.trained[4:], "accelerate": trained[4:]}


if __name__ == "__main__":
    folder, scratch = Path(sys.argv[1]), Path(tempfile.mkdtemp())
    following = run_ranks(_write, 2, scratch, init=False)
    shutil.copytree(scratch / "accelerate/4", folder / "accelerate", ignore=shutil.ignore_patterns("random_states*"))
    shutil.copy(scratch / "single/5.ckpt", folder / "lightning.ckpt")
    shutil.copy(scratch / "cycling/4.ckpt", folder / "cycling.ckpt")
    (folder / "following.json").write_text(json.dumps(following))
