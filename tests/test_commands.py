import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import ntrf_jax as ntrf
from ntrf_jax.cli.results import plain
from ntrf_jax.experiments import figure1
from ntrf_jax.experiments.comparison import analytic_reference, compare_width

SMALL = ["--subsample", 60, "--depth", 3]
FIGURE = ["reproduce", *SMALL, "--widths", 8, 16, "--radii", 0, 2, "--flip-ratios", 0, 0.5]


def results(folder):
    return json.loads((folder / "results.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.slow
def test_reproduce_resumes_and_protects_results(command, tmp_path, monkeypatch):
    real, computed = figure1.radius_curve, []

    def interrupted_once(*args, width, **options):
        computed.append(width)
        if width == 16 and computed.count(16) == 1:
            raise KeyboardInterrupt
        return real(*args, width=width, **options)

    monkeypatch.setattr(figure1, "radius_curve", interrupted_once)
    assert command(*FIGURE, "--out", tmp_path)[0] == 130
    assert set(results(tmp_path)["results"]) - {"label_noise"} == {"width_8"}
    status, out, _ = command(*FIGURE, "--out", tmp_path)
    assert (status, sorted(computed)) == (0, [8, 16, 16])
    assert "mnist-5k, 3 versus 8, n = 60" in out
    assert {f.name for f in tmp_path.iterdir()} == {"figure1.pdf", "figure1.png", "results.json"}
    record = results(tmp_path)
    assert (record["format_version"], record["complete"], record["seed"]) == (1, True, 0)
    assert np.shape(record["results"]["label_noise"]["complexity"]) == (2, 20)

    status, _, error = command(*FIGURE, "--repeats", 2, "--out", tmp_path)
    assert (status, results(tmp_path)) == (1, record)
    assert "differ in repeats" in error
    assert command(*FIGURE, "--repeats", 2, "--out", tmp_path, "--overwrite")[0] == 0
    assert results(tmp_path)["settings"]["repeats"] == 2


@pytest.mark.parametrize("name", ["figure1.png", "results.json"])
def test_foreign_files_are_kept(command, tmp_path, name):
    (tmp_path / name).write_text("[1]")
    assert command(*FIGURE, "--out", tmp_path)[0] == 1
    assert (tmp_path / name).read_text() == "[1]"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--classes", 3, 3], "different classes"),
        (["--classes", 3, 11], "which has 0, 1, 2"),
        (["--depth", 1], "at least 2"),
        (["--radii", "nan"], "at least 0"),
        (["--subsample", 5000], "5,000 of 1,000"),
        (["--widths", 10**6], "GB"),
    ],
)
def test_errors_take_one_line(command, tmp_path, words, message):
    status, _, error = command("reproduce", *words, "--out", tmp_path / "out")
    assert status in (1, 2)
    assert message in error
    assert len(error.splitlines()) == 1
    assert not (tmp_path / "out").exists()


def test_json_is_strict():
    assert plain({"a": np.array([1, np.inf, -np.inf, np.nan])}) == {"a": [1, "inf", "-inf", None]}


@pytest.mark.slow
def test_train_reports_guarantee_and_divergence(command, tmp_path):
    words = ["train", "--depth", 3, "--width", 32, "--seeds", 2, "--out", tmp_path]
    status, out, _ = command(*words, "--steps", 3, 1e12)
    study = results(tmp_path)["results"]["training"]
    assert status == 0
    assert "seed 1 diverged at step" in out
    assert max(study["online_error"][0]) < 0.3
    assert (np.array(study["guarantee"][0]) > study["online_error"][0]).all()
    assert study["guarantee"][1] == study["held_out_error"][1] == [1, 1]

    assert "No guarantee" in command(*words, "--step-rule", "corollary", "--overwrite")[1]
    assert command(*words, "--step-rule", "theorem", "--kappa", 2, "--overwrite")[0] == 0
    assert results(tmp_path)["results"]["training"]["steps"] == [pytest.approx(16 / 800**0.5)]


@pytest.mark.slow
def test_compare_shows_convergence(command, tmp_path):
    assert command("compare", *SMALL, "--widths", 16, 256, "--out", tmp_path)[0] == 0
    found = results(tmp_path)["results"]
    assert -0.8 < found["slope"] < -0.25
    for key in ("kernel_drift", "output_gap"):
        wide = found["width_256"]
        assert np.mean(wide["lazy"][key]) < np.mean(wide[key]) < np.mean(found["width_16"][key])


@pytest.mark.slow
def test_compare_measures_the_gap_between_sgd_and_ntrf_sgd(digits):
    task, key = digits._replace(x=digits.x[::50], y=digits.y[::50]), jax.random.key(3)
    options = {"width": 16, "depth": 3, "seeds": [3], "step": 1, "lazy_step": 0.1}
    record = compare_width(task, analytic_reference(task, 3), **options)
    params, order = ntrf.init_params(key, 784, 16, 3), np.random.default_rng(3).permutation(20)
    network, linear = (
        np.reshape(run(key, params, task.x[order], task.y[order], step_size=1 / 16).margins, (5, 4))
        for run in (ntrf.sgd, ntrf.ntrf_sgd)
    )
    for name, values in (("output_gap", network - linear), ("output_size", linear)):
        np.testing.assert_allclose(record[name][:, 0], np.mean(values**2, 1) ** 0.5, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("words", [FIGURE, ["train", *SMALL, "--width", 8]], ids=lambda w: w[0])
def test_a_second_run_compiles_nothing(tmp_path, words):
    env = os.environ | {"NTRF_CACHE_DIR": str(tmp_path), "JAX_EXPLAIN_CACHE_MISSES": "1"}
    misses = []
    for out in "ab":
        line = [sys.executable, "-m", "ntrf_jax", *map(str, words), "--out", tmp_path / out]
        log = subprocess.run(line, env=env, capture_output=True, text=True, check=True).stderr
        misses.append(log.count("PERSISTENT COMPILATION CACHE MISS"))
    assert misses[0] > misses[1] == 0


def test_a_command_leaves_the_settings_as_they_were(command, tmp_path):
    before = dict(jax.config.values)
    assert command("train", "--subsample", 5000, "--out", tmp_path)[0] == 1
    assert before.items() <= jax.config.values.items()


@pytest.mark.slow
def test_lemmas_separates_aligned_from_random_perturbations(command, tmp_path):
    words = ["--widths", 64, "--distances", 0.1, 0.3, "--seeds", 1, "--out", tmp_path]
    assert command("lemmas", *SMALL, *words)[0] == 0
    record = results(tmp_path)["results"]["width_64"]
    random, gradient, _ = np.array(record["measured"]["linearization"])
    assert (gradient > 3 * random).all()
    assert (np.array(record["measured"]["regret"]) <= record["stated"]["regret"]).all()
    assert max(record["proved"]["distances"]) <= record["proved_distance"]
    assert np.max(record["proved"]["measured"]["linearization"]) < 1e-3 * gradient.min()
    assert len(re.findall(rb"/Type /Page\b", (tmp_path / "lemmas.pdf").read_bytes())) == 9


@pytest.mark.slow
def test_a_table_trains_without_a_guarantee_and_conflicts_are_infinite(command, tmp_path):
    x = np.random.default_rng(0).normal(size=(59, 3))
    lines = [f"{a},{b},{c},{'yes' if a > 0 else 'no'}" for a, b, c in x]
    opposite = lines[0].replace("yes", "no")
    (tmp_path / "t.csv").write_text("\n".join(["a,b,c,answer", *lines, opposite]))
    table = ["--data", tmp_path / "t.csv", "--depth", 3, "--seeds", 1]
    status, out, _ = command("train", *table, "--width", 8, "--out", tmp_path / "train")
    assert (status, "No guarantee" in out) == (0, True)
    figure = ["--widths", 8, "--radii", 1, "--flip-ratios", 0, "--out", tmp_path / "figure"]
    status, out, _ = command("reproduce", *table, *figure)
    assert (status, "[0, 59]" in out) == (0, True)
    assert results(tmp_path / "figure")["results"]["label_noise"]["infimum"] == ["inf"]


@pytest.mark.slow
def test_a_truncated_cache_entry_is_replaced(tmp_path):
    def run_audit():
        line = [sys.executable, "-m", "ntrf_jax", "audit", "--subsample", "40", "--json"]
        environment = os.environ | {"NTRF_CACHE_DIR": str(tmp_path)}
        return subprocess.run(line, env=environment, capture_output=True, text=True, check=True)

    expected = run_audit().stdout
    entry = max(tmp_path.glob("programs/*-cache"), key=lambda path: path.stat().st_size)
    size = entry.stat().st_size
    entry.write_bytes(entry.read_bytes()[: size // 2])
    result = run_audit()
    assert result.stdout == expected
    assert "warning" not in result.stderr
    assert entry.stat().st_size > 0.9 * size
