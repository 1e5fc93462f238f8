import csv
import json

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from oracles import recursion, sphere
from sklearn import datasets
from sklearn.metrics import average_precision_score, f1_score

import ntrf_jax as ntrf
from ntrf_jax.cli.audit_report import as_text
from ntrf_jax.data.copies import RowGroups
from ntrf_jax.kernels.choice import PaperChoice
from ntrf_jax.learning.examples import Examples
from ntrf_jax.learning.ridge import RidgeRegression
from ntrf_jax.precision import float64
from ntrf_jax.solve.problem import pose


def blobs(seed, classes=2, n=300):
    """Easy rows with 3% wrong labels: features, true labels, given labels, the wrong rows."""
    random = np.random.default_rng(seed)
    true = random.integers(classes, size=n)
    x = 4 * np.eye(classes, 6)[true] + random.normal(size=(n, 6))
    flipped, given = random.choice(n, n * 3 // 100, replace=False), true.copy()
    given[flipped] = (given[flipped] + 1) % classes
    return x * 10.0 ** np.arange(6), true, given, flipped


@pytest.mark.parametrize(("seed", "classes"), [(0, 2), (1, 2), (2, 4), (3, 4)])
def test_flipped_labels_rank_first(seed, classes):
    x, true, given, flipped = blobs(seed, classes)
    found = ntrf.audit(x, given)
    assert np.isin(found.ranking[: len(flipped)], flipped).mean() >= 0.8
    assert np.isin(found.suspects, flipped).mean() >= 0.8
    assert np.mean(found.suggested[flipped] == true[flipped]) >= 0.8
    assert found.complexity < 0.6 * found.shuffled_complexity
    assert found.ridge == min(found.ridge_errors, key=found.ridge_errors.get)


@pytest.mark.parametrize("ridge", [0.0, 0.1])
def test_leave_one_out_equals_refitting_with_duplicates(ridge):
    x, labels = sphere(0, 30, 4), np.arange(30) % 3
    x[[10, 11, 15]] = x[[0, 0, 3]]
    kernel, targets = recursion(x, x, 5)[0], np.eye(3)[labels] - 1 / 3
    expected = []
    for i in range(30):
        rest = np.arange(30) != i
        inverse = np.linalg.pinv(kernel[rest][:, rest] + 3 * ridge * np.eye(29), 1e-10)
        expected.append(kernel[i, rest] @ inverse @ targets[rest])
    with float64():
        problem, groups = pose(PaperChoice(5, "ntk"), x, route="dense", vectors=3)
        examples = Examples.from_groups(groups, RowGroups(np.arange(30), "rows"), targets)
        model = RidgeRegression(problem, examples.totals)
        model.set_ridge(ridge)
        np.testing.assert_allclose(model.leave_one_out(examples), expected, atol=1e-9)
    found = ntrf.audit(x, labels, preprocessing="none", ridge=ridge)
    assert found.leave_one_out_error == pytest.approx(
        np.mean(np.argmax(expected, axis=1) != labels)
    )
    assert [group.tolist() for group in found.duplicates] == [[0, 10, 11], [3, 15]]
    assert [group.tolist() for group in found.conflicts] == [[0, 10, 11]]
    assert found.complexity == np.inf > found.distinct_complexity


@pytest.mark.slow
def test_complexity_is_the_corollarys_and_the_approximate_ranking_is_close(digits, monkeypatch):
    monkeypatch.setattr("ntrf_jax.learning.ridge._NEIGHBOURHOOD", 300)
    noisy = ntrf.flip_labels(0, digits.y, 0.1)
    exact, rough = (
        ntrf.audit(digits.x, noisy, preprocessing="unit", route=r) for r in ("dense", "cached")
    )
    expected = ntrf.ntk_bound(digits.x, noisy, depth=5, infimum=False).complexity
    assert (exact.complexity, rough.complexity) == pytest.approx((expected, expected), rel=1e-4)
    assert (exact.approximate, rough.approximate) == (False, True)
    assert average_precision_score(noisy != digits.y, exact.suspicion) > 0.9
    assert np.isin(rough.ranking[:100], exact.ranking[:100]).mean() >= 0.9


def test_bad_labels_are_refused():
    x = sphere(0, 30, 4)
    for labels, message in (
        (np.ones(30), "two classes"),
        (x[:, 0], "right column"),
        ([None] * 30, "no row has a label"),
        ([0, 1], "there are 2 labels"),
    ):
        with pytest.raises(ValueError, match=message):
            ntrf.audit(x, labels)


@pytest.mark.parametrize("label", ["=1+1", "+x", "-x", "@x", "\tx", "007", "1-2", "SEPT2", "true"])
def test_labels_stay_text_in_a_spreadsheet(label):
    assert (as_text(label), as_text("class_1"), as_text(-1)) == (f"'{label}", "class_1", -1)


def test_command_reports_the_files_own_rows(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, _, given, flipped = blobs(0)
    names = np.array(["=SUM(A1)", r"[/b]$\oops$"])[given]
    lines = [
        ";".join([*map(str, row), name]).replace(".", ",")
        for row, name in zip(x, names, strict=True)
    ]
    (tmp_path / "t.csv").write_text("\n".join(["Title", "", "a;b;c;d;e;f;Label", *lines]))
    status, out, _ = command("audit", "t.csv", "--json")
    found = json.loads(out)
    assert (status, found["n"], set(found["suspects"])) == (0, 300, set(flipped))
    assert [file.name for file in tmp_path.iterdir()] == ["t.csv"]

    status, out, error = command("audit", "t.csv")
    assert status == 0, error
    assert r"[/b]$\oops$" in out
    with (tmp_path / "ntrf-audit-t/audit.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["suspect"] == "yes"]
    assert [int(row["row"]) - 4 for row in rows] == found["suspects"]
    assert [row["label"] for row in rows] == [f"'{name}" for name in names[found["suspects"]]]


@pytest.mark.slow
def test_command_on_images_keeps_the_sources_indices(command, tmp_path):
    status, out, _ = command(
        "audit", "--classes", 4, 9, "--subsample", 300, "--json", "--out", tmp_path, "--cutoff", 0
    )
    suspects = json.loads(out)["suspects"]
    assert status == 0
    assert set(ntrf.load_dataset("mnist-5k").labels[suspects]) == {4, 9}
    assert imread(tmp_path / "audit.png")[..., :3].min() < 0.1  # the digits are drawn


def with_flips(labels, count, seed=0):
    random, classes = np.random.default_rng(seed), labels.max() + 1
    wrong = random.permutation(len(labels)) < count
    return (labels + wrong * random.integers(1, classes, len(labels))) % classes, wrong


@pytest.mark.parametrize(("name", "least"), [("breast_cancer", 0.8), ("digits", 0.9)])
@pytest.mark.slow
def test_suspects_are_the_flipped_rows_at_any_rate(name, least):
    x, true = getattr(datasets, f"load_{name}")(return_X_y=True)
    assert len(ntrf.audit(x, true).suspects) <= 0.02 * len(x)
    for rate in (0.05, 0.3):
        labels, wrong = with_flips(true, rate * len(x))
        found = ntrf.audit(x, labels)
        assert f1_score(wrong, np.isin(range(len(x)), found.suspects)) >= least
        assert set(found.suspects) == set(np.flatnonzero(found.probability > 0.5))
        assert found.probability.sum() == pytest.approx(wrong.sum(), rel=0.25)
        assert (found.suggested != labels)[found.suspects].all()


def test_one_class_mistaken_for_another_is_found():
    x, true, *_ = blobs(0, classes=4)
    wrong = (true == 1) & (np.arange(300) % 4 == 0)
    assert f1_score(wrong, ntrf.audit(x, true + wrong).probability > 0.5) > 0.8


def test_a_cutoff_goes_by_suspicion():
    x, _, given, _ = blobs(0)
    found = ntrf.audit(x, given, cutoff=-0.5)
    assert (
        found.suspects.tolist()
        == np.argsort(-found.suspicion)[: sum(found.suspicion > -0.5)].tolist()
    )


def test_near_random_labels_are_called_so(command, tmp_path):
    x, true = datasets.load_breast_cancer(return_X_y=True)
    np.savez(tmp_path / "t.npz", x=x, y=with_flips(true, 256)[0])
    status, out, _ = command("audit", tmp_path / "t.npz", "--out", tmp_path, "--ridge", "auto")
    assert (status, "near random" in out, "Suspects" in out, "No row" in out) == (
        0,
        True,
        False,
        False,
    )


@pytest.mark.parametrize("shift", [0, 1, 2, 6])
def test_a_rare_class_is_not_flagged_for_being_rare(shift):
    x, labels, *_ = blobs(shift)
    labels[:9] = 2
    x[:9, 5] += shift * 1e5
    found = ntrf.audit(x, labels)
    assert not np.isin(found.suspects, range(9)).any()
    assert shift > 0 or "judge their rows: 2" in found.caution


def test_a_sentinel_changes_only_its_own_row():
    x, labels = datasets.load_iris(return_X_y=True)
    clean = ntrf.audit(x, labels)
    x[17, [0, 2]] = 9999
    found = ntrf.audit(x, labels)
    assert set(found.suspects) - {17} == set(clean.suspects)
    assert found.leave_one_out_error == pytest.approx(clean.leave_one_out_error, abs=0.014)


def test_copies_of_a_wrong_row_do_not_vouch_for_it():
    x, _, given, flipped = blobs(0)
    found = ntrf.audit(np.r_[x, x], np.r_[given, given])
    assert set(found.suspects) == {*flipped, *(flipped + 300)}


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA, "", "NA", "n/a", "null", "?"], ids=repr)
def test_unlabelled_rows_are_set_aside(gap):
    x, _, given, _ = blobs(0)
    labels = np.array(["cat", "dog"])[given].tolist()
    expected, found = ntrf.audit(x[1:], labels[1:]), ntrf.audit(x, [gap, *labels[1:]])
    assert (found.n, found.unlabelled.tolist(), found.suggested[0]) == (299, [0], None)
    np.testing.assert_array_equal(found.probability, [np.nan, *expected.probability])
    np.testing.assert_array_equal(found.ranking, expected.ranking + 1)
    with pytest.raises(ValueError, match=r"missing .* in row 0"):
        ntrf.NTKClassifier().fit(x, [gap, *labels[1:]])


def test_errors_keep_their_row_numbers_when_rows_are_set_aside():
    x, _, given, _ = blobs(0)
    x[7, 0] = np.inf
    for features in (x, pd.DataFrame(x)):
        with pytest.raises(ValueError, match="in row 7"):
            ntrf.audit(features, [None, *given[1:]])


def test_spellings_of_a_label_are_one_class():
    x, _, given, _ = blobs(0)
    labels = np.array(["café", "NA"], object)[given]
    labels[np.flatnonzero(given == 0)[:2]] = "CAFÉ", "cafe\u0301 "
    found = ntrf.audit(x, labels, keep_labels="NA")
    assert (found.classes.tolist(), "'CAFÉ' as 'café'" in found.notes[0]) == (["NA", "café"], True)
    np.testing.assert_allclose(found.suspicion, ntrf.audit(x, given).suspicion, atol=1e-9)
    with pytest.warns(UserWarning, match="CAFÉ"):
        model = ntrf.NTKClassifier(keep_labels=["NA"], ridge=0).fit(x, labels)
    assert model.score(x, labels) == 1
    assert ntrf.audit(x, np.array(["a", "A"])[given]).classes.tolist() == ["A", "a"]


@pytest.mark.parametrize("unit", [0.1, 1000])
def test_measurements_are_not_taken_for_classes(unit):
    prices = unit * np.random.default_rng(0).lognormal(5, 0.3, 600).round()
    with pytest.raises(ValueError, match="measurements, not classes"):
        ntrf.audit(sphere(0, 600, 3), prices)


@pytest.mark.parametrize("seed", range(6))
def test_random_labels_give_no_suspects(seed):
    x = datasets.load_breast_cancer().data
    found = ntrf.audit(x, np.random.default_rng(seed).permutation(len(x)) % (2 + seed % 2))
    assert (len(found.suspects), "near random" in found.caution) == (0, True)
