import csv
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ntrf_jax.cli.folder import holding

RELEASED = Path(__file__).with_name("released")
AUDIT = ["audit", RELEASED / "table.csv", "--depth", 3]
FIGURE = ["--depth", 3, "--widths", 8, "--radii", 1, "--flip-ratios", 0, "--repeats", 2]


def results(folder):
    return json.loads((folder / "results.json").read_bytes())


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_edits_survive_the_same_command_and_overwrite(command, tmp_path):
    assert command(*AUDIT, "--out", tmp_path)[0] == 0
    ranking = tmp_path / "audit.csv"
    ranking.write_bytes(edited := ranking.read_bytes() + b"ask Sam\r\n")
    status, out, _ = command(*AUDIT, "--out", tmp_path)
    assert (status, "Left audit.csv as it is" in out, ranking.read_bytes()) == (0, True, edited)
    before = contents(tmp_path)
    status, _, error = command(*AUDIT, "--out", tmp_path, "--overwrite")
    assert (status, "audit.csv, edited" in error, contents(tmp_path)) == (1, True, before)

    ranking.unlink()
    (tmp_path / "results.json").write_text(json.dumps(results(tmp_path) | {"remark": "mine"}))
    assert command(*AUDIT, "--out", tmp_path, "--overwrite")[0] == 0
    assert {name for name in contents(tmp_path) if "kept" in name} == {"results.kept-1.json"}
    assert b"mine" in contents(tmp_path)["results.kept-1.json"]


@pytest.mark.parametrize("name", ["audit.csv", "link.csv"])
def test_the_input_is_never_replaced(command, tmp_path, name):
    shutil.copy(RELEASED / "table.csv", tmp_path / "audit.csv")
    (tmp_path / "link.csv").hardlink_to(tmp_path / "audit.csv")
    before = contents(tmp_path)
    status, _, error = command("audit", tmp_path / name, "--out", tmp_path, "--overwrite")
    assert (status, "is this command's input" in error, contents(tmp_path)) == (1, True, before)


def test_a_held_or_unwritable_folder_is_refused_before_the_work(command, tmp_path, monkeypatch):
    monkeypatch.setattr("ntrf_jax.cli.options.load_data", pytest.fail)
    with holding(tmp_path):
        for _ in range(2):  # being refused does not free the lock
            assert "Another ntrf command" in command(*AUDIT, "--out", tmp_path, "--overwrite")[2]
    (tmp_path / "file").touch()
    assert "Cannot write to" in command(*AUDIT, "--out", tmp_path / "file/out")[2]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_an_interrupt_among_the_imports_gives_status_130(tmp_path):
    words = [sys.executable, "-X", "importtime", "-m", "ntrf_jax", "lemmas", "--out", tmp_path]
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, preexec_fn=default) as process:
        assert any("jaxlib" in line for line in process.stderr)
        time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130


@pytest.mark.parametrize(
    "words",
    [
        AUDIT,
        ["reproduce", "--data", RELEASED / "table.csv", *FIGURE],
        ["train", "--subsample", 30, "--depth", 3, "--width", 8, "--seeds", 1],
        ["compare", "--subsample", 6, "--depth", 2, "--widths", 4, 8, "--seeds", 2],
        pytest.param(
            ["lemmas", "--subsample", 6, "--depth", 3, "--widths", 8, "--distances", 0.1],
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda words: words[0],
)
def test_results_of_the_first_release_open_with_their_values(command, tmp_path, words):
    folder = shutil.copytree(RELEASED / words[0], tmp_path / "out")
    before, old = contents(folder), results(folder)
    for _ in range(2):
        status, _, error = command(*words, "--out", folder)
        assert status == 0, error
        assert all(results(folder)[key] == old[key] for key in ("results", "data", "versions"))
    assert contents(folder).get("audit.csv") == before.get("audit.csv")
    assert (folder / f"{words[0].replace('reproduce', 'figure1')}.png").exists()


def test_each_part_keeps_its_own_versions(command, tmp_path):
    old = results(RELEASED / "reproduce")
    noise = old["results"].pop("label_noise")
    old["versions"]["jax"] = "0.0.1"
    (tmp_path / "results.json").write_text(json.dumps(old))
    assert (
        command("reproduce", "--data", RELEASED / "table.csv", *FIGURE, "--out", tmp_path)[0] == 0
    )
    new = results(tmp_path)
    assert [part["versions"]["jax"] == "0.0.1" for part in new["parts"].values()] == [True, False]
    assert new["results"]["label_noise"]["infimum"] == pytest.approx(noise["infimum"])


@pytest.mark.slow
def test_the_report_says_what_was_done_with_each_column(command, tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"Id": range(1, 101), "who": [f"=p{i}" for i in range(100)]})
    table = table.assign(a=random.normal(size=100), town=random.choice(["Ely", "Rye", ""], 100))
    table = table.assign(b=["?", *random.normal(size=99)], label=["NA", *"x" * 49, *"y" * 50])
    table.to_csv(tmp_path / "t.csv", index=False)
    status, out, _ = command("audit", tmp_path / "t.csv", "--out", tmp_path)
    assert status == 0
    for note in (
        "Id: left out",
        "who: left out",
        "a, b: numbers",
        "town: 3 cat",
        "row 2 set aside",
    ):
        assert note in out
    found = results(tmp_path)["results"]["audit"]
    assert (found["leave_one_out_error"] > 0.35, found["unlabelled"]) == (True, [0])
    with (tmp_path / "audit.csv").open(encoding="utf-8-sig") as file:
        assert all(int(row["name"]) == int(row["row"]) - 1 for row in csv.DictReader(file))
    for words in (["train", "--width", 8], ["reproduce", *FIGURE]):
        out = command(
            *words, "--data", tmp_path / "t.csv", "--seeds", 1, "--out", tmp_path / words[0]
        )[1]
        assert ("town: 3 cat" in out, "Wrote" in out) == (True, True)
