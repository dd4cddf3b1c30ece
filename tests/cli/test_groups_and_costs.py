"""`rankwise plan` with groups and costs reports on the epoch that the loaders give."""

import operator
from pathlib import Path

import numpy as np
import pytest

from rankwise.cli.formula import Formula
from tests.cli.conftest import LENGTHS
from tests.groups.epochs import NAMES, job, real_batches, rows_of, thirds, uneven_groups

PAIRS = np.stack([LENGTHS, np.random.default_rng(1).integers(1, 30, len(LENGTHS))], axis=1)
SPEAKERS = [f"speaker {number}" for number in uneven_groups(len(LENGTHS), 12)]


@pytest.fixture(autouse=True)
def speech(files):
    rows = (f"{frames},{labels},{speaker}\n" for (frames, labels), speaker in zip(PAIRS, SPEAKERS, strict=True))
    Path("speech.csv").write_text("frames,labels,speaker\n" + "".join(rows))


def waste_of(rows, cost_of_batch, real):
    return 1 - real / sum(len(row) * max(cost_of_batch(batch) for batch, _ in row) for row in rows)


@pytest.mark.parametrize("sync", [False, True])
def test_groups_come_from_a_column(run, figures, sync):
    words = "--groups speaker speech.csv --batch-size 6 --ranks 8" + " --sync-groups" * sync
    shown = figures(words)
    rows = rows_of(job(8, range(501), LENGTHS, groups=SPEAKERS, batch_size=6, sync_groups=sync))
    waste = waste_of(rows, lambda batch: len(batch) * LENGTHS[batch].max(), LENGTHS.sum())
    assert (shown["steps"], shown["waste"]) == (len(rows), pytest.approx(waste))
    assert shown["mixed_batches"] == 0 < shown["stock"]["mixed_batches"]
    assert len(shown["groups"]) == 12
    for group in shown["groups"]:
        (label,) = group["label"]
        are_fillers = [step.filler for row in rows for _, step in row if step.group == label]
        expected = SPEAKERS.count(label), are_fillers.count(False), are_fillers.count(True)
        assert (group["examples"], group["batches"], group["fillers"]) == expected
    out = " ".join(run(words)[1].split())
    assert f"12 groups examples batches fillers speaker 0 {SPEAKERS.count('speaker 0')} " in out
    assert "and 2 more" in out


def test_a_mix_is_grouped_by_its_files(figures):
    mix = thirds(LENGTHS, weights=dict(zip(NAMES, (3, 1, 1), strict=True)))
    for name, span in mix.spans.items():
        np.save(name, LENGTHS[span])
    shown = figures("first.npy second.npy third.npy --weights 3 1 1 --group-by-file --max-tokens 900 --ranks 2")
    rows = rows_of(job(2, mix, groups="sources", max_tokens=900))
    real = sum(LENGTHS[batch].sum() for batch in real_batches(rows))
    assert shown["waste"] == pytest.approx(waste_of(rows, lambda batch: len(batch) * LENGTHS[batch].max(), real))
    assert (shown["groups"][0]["label"], shown["groups"][0]["examples"]) == (["first.npy"], 301)


def test_labels_stay_text(run):
    Path("odd.jsonl").write_text('{"length": 3, "kind": "\\u001b[2J\\u202e\\n"}\n{"length": 4}\n')
    for words in ("", " --json"):
        status, out, _ = run("odd.jsonl --groups kind --batch-size 2 --cost length" + words)
        assert status == 0
        assert out.replace("\n", "").isprintable()
        assert words or ("\\x1b[2J\\u202e" in out and "(none)" in out)


def test_waste_is_in_the_unit_of_the_cost(figures):
    shown = figures("speech.csv --column frames labels --cost frames*labels --max-tokens 20000 --ranks 3")
    rows = rows_of(job(3, range(501), PAIRS, cost=operator.mul, max_tokens=20_000))

    def joint_size(batch):
        return len(batch) * PAIRS[batch].max(axis=0).prod()

    assert shown["waste"] == pytest.approx(waste_of(rows, joint_size, PAIRS.prod(axis=1).sum()))
    assert shown["largest_batch"]["cost"] == max(map(joint_size, real_batches(rows))) <= 20_000
    assert shown["least_budget"] == PAIRS.prod(axis=1).max()
    assert shown["stock"]["largest_batch"]["cost"] <= 20_000


def test_three_columns_take_three_budgets(figures):
    sizes = np.column_stack([PAIRS, PAIRS.prod(axis=1)])
    np.save("graphs.npy", sizes)
    shown = figures("graphs.npy --column 1 2 3 --packed --max-tokens 1000:150:15000 --ranks 2")
    assert shown["steps"] == len(job(2, range(501), sizes, packed=True, max_tokens=(1000, 150, 15_000))[0])
    assert shown["least_budget"] == sizes.max(axis=0).tolist()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a*b", 30),
        ("2 * a^2 + b", 203),
        ("a**2 / 4 - 1", 24),
        (" num_frames * (Labels + 1)", 40),
        ("a^0.5^2", 10**0.25),
    ],
)
def test_formulas(text, value):
    cost = Formula(text)
    cost.name_columns(["Num Frames", "labels"])
    assert cost(np.array([10.0]), np.array([3.0])) == pytest.approx([value])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("open('made', 'w')", "not plain arithmetic"),
        ("a.real", "not plain arithmetic"),
        ("a x b", "not plain arithmetic"),
        ("a * 'b'", "not plain arithmetic"),
        ("a+" * 200 + "a", "at most 200"),
        ("7", "names no column"),
        ("a * b", "names 'b'"),
        ("a * 9^9^9^9", "finite"),
        ("1 / a", "--cost is lower at"),
    ],
    ids=lambda text: text[:20],
)
def test_a_cost_is_never_run_as_code_and_a_bad_one_is_explained(run, text, message):
    status, _, err = run("a.npy --batch-size 4 --cost", text)
    assert status == 2
    assert message in err
    assert not Path("made").exists()
