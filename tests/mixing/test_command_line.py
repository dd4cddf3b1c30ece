"""`rankwise plan` with weights for its files."""

import json
import subprocess
import sys

import numpy as np
import pytest

from rankwise.cli.main import main
from tests.mixing.corpora import WEIGHTS, mix_of, ranks_of, run


@pytest.fixture
def files(tmp_path):
    mix = mix_of()
    for name, span in mix.spans.items():
        np.save(tmp_path / name, mix.lengths[span])
    return [str(tmp_path / f"{name}.npy") for name in mix.spans]


def test_the_report_is_of_the_loaders_own_epoch(files, capsys):
    main(["plan", "--weights", "5", "3", "2", *files, "--max-tokens", "600", "--ranks", "2", "--seed", "1", "--json"])
    report = json.loads(capsys.readouterr().out)
    steps = [[[length for *_, length in batch] for batch in step] for step in run(ranks_of(mix_of(weights=WEIGHTS)))]
    real = sum(sum(batch) for step in steps for batch in step)
    paid = sum(2 * max(len(batch) * max(batch) for batch in step) for step in steps)
    assert (report["steps"], report["waste"]) == (len(steps), pytest.approx(1 - real / paid))
    assert [part["examples"] for part in report["mix"]] == [600, 360, 240]


def test_it_prints_each_files_passes_and_imports_no_torch(files, tmp_path):
    code = "import sys; from rankwise.cli.main import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    words = ["plan", *files, "--max-tokens", "600", "--weights", "1,0,1", "--epoch-size", "280"]
    printed = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=True).stdout
    rows = [line.split() for line in printed.splitlines() if line.startswith(str(tmp_path)) and "%" in line]
    assert [(row[1], row[2], row[4]) for row in rows] == [
        ("140", "50.0%", "0.156"),
        ("0", "0.0%", "0"),
        ("140", "50.0%", "2"),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--weights", "1", "2"], "2 for 3 files"),
        (["--weights", "0", "0", "0"], "All weights are zero"),
        (["--weights", "1", "1", "inf"], "finite"),
        (["--temperature", "0"], "above zero"),
        (["--temperature", "2", "--bucket-edges", "100", "--bucket-repeats", "2"], "change the shares"),
    ],
)
def test_mistakes_get_one_message(files, capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["plan", *files, "--max-tokens", "600", *words]))
    assert message in capsys.readouterr().err
