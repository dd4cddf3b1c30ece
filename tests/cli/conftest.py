import json

import numpy as np
import pytest

from rankwise.cli.main import main

LENGTHS = np.random.default_rng(0).integers(5, 200, 501)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", LENGTHS)
    (tmp_path / "long.jsonl").write_text('{"num_tokens": 7}\n{"num_tokens": 900}\n')
    (tmp_path / "pairs.csv").write_text("src_len,tgt_len\n" + "".join(f"{n},{n // 2}\n" for n in LENGTHS))


@pytest.fixture
def run(capsys):
    def call(words, *more):
        try:
            status = main(["plan", *words.split(), *more])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def figures(run):
    def call(words):
        status, out, err = run(words + " --json")
        assert (status, err) == (0, "")
        return json.loads(out)

    return call
