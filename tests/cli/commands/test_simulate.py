import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from virtualflow_cli.main import main
from virtualflow_cli.simulate.speed_table import SpeedTable
from virtualflow_cli.simulate.trace import COLUMNS

EXAMPLE = Path(__file__).parents[3] / "examples/pools/trace.csv"
SPEEDS = EXAMPLE.with_name("speeds.csv")


def test_the_example_shows_each_policy_ahead_of_the_last(capsys):
    means = []
    for policy in ("priority", "fair", "efficient"):
        assert main(["simulate", str(EXAMPLE), "--gpus", "8", "--policy", policy, "--json"]) == 0
        figures = json.loads(capsys.readouterr().out)
        assert figures["median_queueing"] <= figures["median_jct"] <= figures["max_jct"] <= figures["makespan"]
        assert 0 < figures["utilization"] <= 1
        means.append(figures["mean_jct"])
    assert means == sorted(set(means), reverse=True)


def test_names_stay_text_in_the_plot(tmp_path, capsys):
    names, trace, picture = ["$\\oops$", "_first", "<b>&"], tmp_path / "trace.csv", tmp_path / "plot.svg"
    trace.write_text("\n".join([",".join(COLUMNS), *(f"{name},0,1,2,2,60,0" for name in [*names, "bell\x07"])]))
    assert main(["simulate", str(trace), "--gpus", "3", "--plot", str(picture)]) == 0
    assert {*names, "4 jobs on 3 GPUs, efficient"} <= set(ElementTree.parse(picture).getroot().itertext())
    assert "median JCT" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.csv", "--gpus", "8"], "missing.csv: No such file"),
        ([__file__, "--gpus", "8"], "test_simulate.py: no header"),
        ([EXAMPLE, "--gpus", "a=1,A=2"], "each type once"),
        ([EXAMPLE, "--gpus", "a=1,b=2"], "Give --speeds"),
        ([EXAMPLE, "--gpus", "8", "--no-mixing"], "need several types"),
        ([EXAMPLE, "--gpus", "fast=1,h100=2", "--speeds", SPEEDS], "the header lacks h100"),
        ([EXAMPLE, "--gpus", "0"], "--gpus is 0"),
        ([EXAMPLE, "--gpus", "8", "--grow-seconds", "nan"], "--grow-seconds is nan"),
        ([EXAMPLE, "--gpus", "2", "--policy", "priority"], "can never fit"),
        ([EXAMPLE, "--gpus", "8", "--plot", "plot.doc"], ".png, .svg, .pdf"),
        ([EXAMPLE, "--gpus", "8", "--plot", "missing/plot.png"], "no folder missing"),
    ],
)
def test_a_mistake_is_named(capsys, words, message):
    assert main(["simulate", *map(str, words)]) == 2
    output = capsys.readouterr()
    assert message in output.err and not output.out


def mean_jct(capsys, tmp_path, rows, *words):
    trace = tmp_path / "trace.csv"
    trace.write_text("\n".join([",".join([*COLUMNS, "Model"]), *rows]))
    code = main(["simulate", str(trace), "--speeds", str(SPEEDS), "--json", "--grow-seconds", "0", *words])
    output = capsys.readouterr()
    return output.err if code else json.loads(output.out)["mean_jct"]


def test_a_mixed_cluster_follows_the_speed_table(capsys, tmp_path):
    def jct(model, *words):
        return mean_jct(capsys, tmp_path, [f"a,0,1,2,18,900,0,{model}"], "--gpus", "Fast=1,medium=1", *words)

    # Two fast GPUs would take 900 s, with 9 virtual nodes each. A fast and a medium one take 10 and 8.
    assert jct("recurrent") == jct("Recurrent", "--policy", "fair") == pytest.approx(1000)
    assert jct("recurrent", "--no-mixing") == pytest.approx(1800)
    assert jct("recurrent") < jct("") < jct("convolutional")
    assert "speeds.csv: it has no row for the model 'gpt', which job 'a' names" in jct("gpt")


def test_a_row_of_totals_is_no_model():
    assert SpeedTable(b"model,a,b\nx,2,1\ny,8,1\nTotal,10,2", ["a", "b"]).usual == pytest.approx({"a": 1, "b": 0.25})
