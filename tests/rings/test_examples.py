import os
import re
import runpy
from pathlib import Path

from tests.rings.jobs import run_job

EXAMPLES = Path(__file__).parents[2] / "examples"


def _run(name):
    os.environ.update(ACCELERATE_USE_CPU="true", CUDA_VISIBLE_DEVICES="")
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_pipeline_matches_one_process(tmp_path):
    outcome = run_job(tmp_path, _run, 4, "pipeline_rings.py")
    assert outcome.codes == [0] * 4, outcome.text
    rows = re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", outcome.logs[0], re.MULTILINE)
    assert len(rows) == 12
    assert all(abs(float(ours) - float(theirs)) < 1e-3 for ours, theirs in rows)
    assert float(rows[-1][0]) < 0.9 * float(rows[0][0])


def test_the_metrics_ring_counts_the_same_labels_on_any_number_of_ranks(tmp_path):
    counts = set()
    for world in (2, 3):
        outcome = run_job(tmp_path, _run, world, "metrics_ring.py")
        assert outcome.codes == [0] * world, outcome.text
        epochs = re.findall(r"epoch \d: (\d+) labels, loss ([\d.]+)", outcome.text)
        assert len(epochs) == 3
        assert float(epochs[2][1]) < float(epochs[0][1])
        counts |= {count for count, _ in epochs}
    assert len(counts) == 1
