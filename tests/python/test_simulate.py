"""tare simulate, against figures worked out by hand. A benchmark compares it with runs."""

import json
from xml.etree import ElementTree

import pytest
import typer

from tare import TareError
from tare.cli.commands import invoke

# With next to no computing, a step is its transfers.
LINK_ALONE = "--tflops 1e12 --latency 0 --message-time 0 --codec-speed 999999TB --node-link 1GB"


@pytest.fixture
def simulate(capsys):
    def run(line):
        assert invoke(["simulate", *line.split(), "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        steps = {(s["gpus"], s["codec"], s["algorithm"]): s["seconds"] for s in report["steps"]}
        return report, steps

    return run


@pytest.mark.parametrize(
    ("model", "billions"), [("llama-8b", (8.03, 7.50)), ("qwen3-30b-a3b", (30.53, 3.04))]
)
def test_one_gpu_takes_six_operations_for_each_weight_and_token(simulate, model, billions):
    report, steps = simulate(f"{model} --gpus 1 --length 1 --tokens 1000 --tflops 6 --codec int4")
    assert (report["parameters"] / 1e9, report["active_parameters"] / 1e9) == pytest.approx(
        billions, abs=0.01
    )
    assert steps[1, "none", "native"] == pytest.approx(billions[1], abs=0.01)
    assert report["prediction"]


def test_transfers_take_their_bytes_over_the_bandwidth(simulate):
    report, steps = simulate(f"llama-1b --gpus 4 --gpus-per-node 1 {LINK_ALONE}")
    whole = 2 * report["parameters"] / 1e9
    expected = {
        ("none", "native"): 1.5,
        ("none", "one-shot"): 3,
        ("int4", "two-shot"): 1.5 * 4.25 / 16,
    }
    for way, share in expected.items():
        assert steps[(4, *way)] == pytest.approx(share * whole, rel=1e-3)
    _, steps = simulate(f"llama-1b --gpus 32 --gpu-link 999999TB --fsdp --codec fp8 {LINK_ALONE}")
    assert steps[32, "none", "native"] == pytest.approx(3 * whole * 31 / 32, rel=1e-3)
    assert steps[32, "fp8", "two-level"] == pytest.approx((2 + 8.25 / 16) * whole * 3 / 4, rel=1e-3)


def test_a_codec_pays_on_a_slow_link_and_not_if_it_is_slower_still(simulate):
    for speed, pays in (("500GB", True), ("100MB", False)):
        _, steps = simulate(f"llama-8b --gpus 64 --node-link 25Gbit --codec-speed {speed}")
        assert (steps[64, "fp8", "two-level"] < steps[64, "none", "native"]) == pays


def test_the_table_and_the_plot_say_that_they_predict(ids_folder, tmp_path, capsys):
    assert invoke(["simulate", str(ids_folder), "--plot", str(tmp_path / "plot.svg")]) == 0
    plotted = " ".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    for text in (capsys.readouterr().out, plotted):
        assert all(part in text for part in ("A prediction", "16384", "int4, two-level"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus 12", "do not fill nodes of 8"),
        ("--node-link 400Gb", "such as 400Gbit"),
        ("--tflops nan", "speed cannot be nan"),
        ("--codec fp3", "no codec is called"),
        ("--plot .", "already exists"),
    ],
)
def test_bad_input_is_refused(flags, message):
    with pytest.raises((TareError, typer.BadParameter), match=message):
        invoke(["simulate", "llama-1b", *flags.split()])
