import json
import subprocess
import sys
import types

import numpy as np
import pytest
from torch.utils.data import BatchSampler, DistributedSampler

from rankwise.cli import plan as plan_module
from rankwise.cli.main import main
from rankwise.planning import Buckets, FixedShapes, PlanOptions, as_lengths, measure_plan, skew
from rankwise.sources.mixed.repeats import planner_for
from tests.cli.conftest import LENGTHS
from tests.planning.test_fairness import largest_gap


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--step-tokens 9000", {"step_tokens": 9000}),
        ("--order synced", {"order": "synced"}),
        ("--packed", {"packed": True}),
        ("--batch-size 4", {"batch_size": 4}),
        ("--batch-size 12", {"batch_size": 12}),
        ("--order per_rank --quadratic-length 100", {"order": "per_rank", "quadratic_length": 100}),
        ("--no-shuffle --max-batch-size 5", {"shuffle": False, "max_batch_size": 5}),
        ("--fixed-shapes 3 --length-multiple 8 --batch-multiple 2", {"buckets": FixedShapes(3, 8, 2)}),
        (
            "--bucket-edges 50 inf --bucket-batch-size 4 --bucket-repeats 2,1",
            {"buckets": Buckets([50, np.inf], 4, [2, 1])},
        ),
    ],
)
def test_the_figures_are_those_of_the_plan_that_training_gets(figures, flags, options):
    lengths, options = as_lengths(LENGTHS), PlanOptions(1000, **options)
    planner = planner_for(lengths, options, 4)
    plan = planner.plan(7, 0)
    shown = figures(f"a.npy --max-tokens 1000 --ranks 4 --seed 7 {flags}")
    assert (shown["examples"], shown["total_length"], shown["steps"]) == (501, LENGTHS.sum(), len(plan))
    assert shown["waste"] == pytest.approx(measure_plan(lengths, plan, options.packed).waste)
    assert shown["skew"] == pytest.approx(skew(lengths, plan, planner.accumulation))
    assert shown["accumulation"] * shown["optimizer_steps"] == len(plan)


def test_step_tokens_gives_the_same_steps_under_each_budget(run, figures):
    words = "a.npy --max-tokens 500 2000 --step-tokens 4000 --ranks 2"
    small, large = figures(words)["budgets"]
    assert (small["optimizer_steps"], small["skew"]) == (large["optimizer_steps"], pytest.approx(large["skew"]))
    assert small["accumulation"] > large["accumulation"]
    assert abs(small["stock"]["optimizer_steps"] - small["optimizer_steps"]) <= 2
    rows = [line.split()[:3] for line in run(words)[1].splitlines()]
    assert ["500", str(small["optimizer_steps"]), str(small["accumulation"])] in rows


@pytest.mark.parametrize(("count", "ranks"), [(501, 4), (500, 4), (3, 8)])
def test_stock_is_what_torchs_sampler_does(figures, count, ranks):
    lengths = LENGTHS[:count]
    np.save("b.npy", lengths)
    samplers = [DistributedSampler(lengths, ranks, rank, shuffle=False) for rank in range(ranks)]
    steps = list(zip(*(BatchSampler(one, int(1000 // lengths.max()), False) for one in samplers), strict=True))
    paid = ranks * sum(max(len(batch) * lengths[batch].max() for batch in step) for step in steps)
    stock = figures(f"b.npy --max-tokens 1000 --ranks {ranks} --no-shuffle")["stock"]
    assert (stock["steps"], stock["waste"]) == (len(steps), pytest.approx(1 - lengths.sum() / paid))
    skews = [largest_gap(lengths[np.concatenate(step)], lengths) for step in steps]
    assert stock["skew"] == pytest.approx(np.mean(skews), abs=0.01 if count > ranks else 0.1)


def test_a_batch_size_is_compared_with_the_stock_loader_at_that_size(run, figures):
    samplers = [DistributedSampler(LENGTHS, 4, rank, shuffle=False) for rank in range(4)]
    steps = list(zip(*(BatchSampler(one, 7, False) for one in samplers), strict=True))
    paid = 4 * sum(max(len(batch) * LENGTHS[batch].max() for batch in step) for step in steps)
    shown = figures("a.npy --batch-size 7 --ranks 4 --no-shuffle")
    assert (shown["given_batch_size"], shown["max_tokens"], shown["steps"]) == (7, None, len(steps))
    assert (shown["stock"]["steps"], shown["stock"]["waste"]) == (len(steps), pytest.approx(1 - LENGTHS.sum() / paid))
    assert shown["waste"] < shown["stock"]["waste"] / 2
    out = run("a.npy --batch-size 7 --ranks 4")[1]
    assert "batch size 7 on 4 ranks" in out
    assert "Stock is DistributedSampler with batches of 7." in out


def test_a_budget_beside_a_batch_size_only_changes_the_accumulation(run, figures):
    words = "a.npy --batch-size 8 --max-tokens 400 5000 --ranks 2"
    small, large = figures(words)["budgets"]
    assert small["optimizer_steps"] == large["optimizer_steps"] == small["stock"]["optimizer_steps"] == 32
    assert small["accumulation"] > large["accumulation"] == 1
    assert ["400", "32", str(small["accumulation"])] in [line.split()[:3] for line in run(words)[1].splitlines()]


def test_the_report_names_the_column_the_unit_and_the_outliers(run, figures):
    words = "a.npy long.jsonl --max-tokens 1000 --ranks 2"
    status, out, _ = run(words)
    assert status == 0
    assert "long.jsonl: 2 examples, column 'num_tokens' in tokens" in out
    assert "1 outlier: the least budget that holds every example is 900; 199 would hold the rest" in out
    assert "index 502 (index 1 of long.jsonl): length 900" in out
    shown = figures(words)
    assert f"waste {shown['waste']:.1%} {shown['stock']['waste']:.1%} skew {shown['skew']:.2f}" in " ".join(out.split())


def test_several_budgets_are_compared_even_if_one_is_too_small(run, figures):
    words = "--max-tokens 100 1000 2000 a.npy --ranks 2"
    small, *rest = (shown := figures(words))["budgets"]
    assert "--oversize" in small["error"]
    assert shown["steps"] == rest[0]["steps"] > rest[1]["steps"]
    rows = [line.split()[:2] for line in run(words)[1].splitlines()]
    assert ["100", "-"] in rows
    assert ["2,000", str(rest[1]["steps"])] in rows


def test_dropped_examples_are_counted(run):
    assert "1 example too long and left out" in run("a.npy long.jsonl --max-tokens 500 --oversize drop")[1]


@pytest.mark.parametrize("columns", ["src_len tgt_len", "src_len,tgt_len", "src_len --column tgt_len"])
def test_two_columns_with_a_budget_each(figures, columns):
    shown = figures(f"--column {columns} pairs.csv --max-tokens 1000:400")
    assert (shown["max_tokens"], shown["least_budget"]) == ([1000, 400], [199, 99])
    assert shown["total_length"] == LENGTHS.sum() + (LENGTHS // 2).sum()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing.csv --max-tokens 9", "missing.csv: No such file"),
        (". --max-tokens 9", "is a folder"),
        ("--max-tokens 9", "at least one FILE"),
        ("a.npy", "give --batch-size"),
        ("a.npy --batch-size 8 --max-batch-size 4", "--max-batch-size 4 is under --batch-size 8"),
        ("a.npy --batch-size 8 --bucket-edges 200 --bucket-batch-size 2", "--batch-size and --bucket-batch-size both"),
        ("a.npy --max-tokens 900 --bucket-edges 9 50 200 --bucket-batch-size 2 1", "has 2 for 3 buckets"),
        ("a.npy --batch-size 8 --sync-groups", "Add --groups"),
        ("pairs.csv --batch-size 8 --column src_len --groups language", "no column 'language'"),
        ("a.npy --max-tokens 0", "not a number above zero"),
        ("a.npy --max-tokens inf", "--max-tokens inf cannot be used"),
        ("a.npy --max-tokens 16,384", "one budget or several"),
        ("a.npy --max-tokens 100", "over --max-tokens 100"),
        ("a.npy --max-tokens 100 --json", "over --max-tokens 100"),
        ("a.npy --max-tokens 900:900", "one column"),
        ("a.npy --max-tokens 900 --step-tokens 9:9", "--step-tokens (9, 9) has a budget for two sides"),
        ("a.npy --max-tokens 900 --step-tokens 16,384", "not a number above zero"),
        ("a.npy --max-tokens 900 --ranks 0", "not a whole number from 1"),
        ("a.npy --max-tokens 900 --colour", "unrecognized arguments: --colour"),
        ("a.npy --max-tokens 900 --bucket-repeats 2", "Add --bucket-edges"),
        ("a.npy --max-tokens 900 --packed --fixed-shapes 2", "--packed pads nothing"),
        ("a.npy --max-tokens 900 --plot plan.bmp", ".png"),
        ("a.npy --max-tokens 900 --plot no/plan.png", "no such folder"),
        ("pairs.csv --max-tokens 900", "'src_len', 'tgt_len'"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(run, words, message):
    status, _, err = run(words)
    assert status == 2
    assert message in err


def test_names_stay_text_in_the_report_in_errors_and_in_the_plot(run, tmp_path):
    name = "\x1b[2J$\\bad{$.csv"
    (tmp_path / name).write_text("\x1b[1m $\\bad{$ length\n5\n6\n")
    status, out, _ = run("--max-tokens 9 --plot plan.svg", name)
    assert status == 0
    assert "\\x1b[2J" in out
    assert "$\\bad{$ length" in (tmp_path / "plan.svg").read_text()
    assert "\x1b" not in out + run("--max-tokens 9 --column x", name)[2] + run("--\x1b --max-tokens 9")[2]


@pytest.mark.parametrize(
    "words",
    [
        "a.npy long.jsonl --ranks 20 --max-tokens 1000",
        "a.npy --batch-size 4",
        "pairs.csv --column src_len tgt_len src_len --cost a*b*c --max-tokens 1e7",
    ],
)
def test_plot_is_written(run, tmp_path, words):
    assert run(f"{words} --plot plan.png")[0] == 0
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_plot_says_what_to_install(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in run("a.npy --max-tokens 900 --plot plan.png")[2]


def test_a_long_read_shows_a_bar_on_a_terminal(run, monkeypatch):
    monkeypatch.setattr(plan_module, "_SECONDS_BEFORE_BAR", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "Reading" in run("a.npy --max-tokens 900")[2]


def test_the_command_imports_nothing_heavy():
    words = ["-X", "importtime", "-m", "rankwise", "plan", "long.jsonl", "--max-tokens", "900", "--json"]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["examples"] == 2
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"numpy", "torch", "pyarrow", "matplotlib", "pandas"} == {"numpy"}


def test_demo_gets_the_remaining_arguments(monkeypatch):
    calls = []
    monkeypatch.setitem(sys.modules, "lightning_ext.demo", types.SimpleNamespace(main=calls.append))
    assert main(["demo", "--help", "3"]) == 0
    assert calls == [["--help", "3"]]


def test_demo_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lightning", None)
    for name in ("lightning_ext", "lightning_ext.demo"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert main(["demo"]) == 2
    assert "pip install lightning" in capsys.readouterr().err
