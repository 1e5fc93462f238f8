import gzip
import importlib.util
import sys

import numpy as np
import pandas as pd
import pytest
import tensorflow_datasets as tfds

import ntrf_jax as ntrf
from ntrf_jax.data import catalogue
from ntrf_jax.data.preparation import Preparation

LINES = ["width,height,label", "1.5,2,cat", "2.25,-3,dog", "0.125,1e3,cat", "4,5.5,dog"]
X, LABELS = [[1.5, 2], [2.25, -3], [0.125, 1000], [4, 5.5]], ["cat", "dog", "cat", "dog"]


@pytest.fixture
def read(tmp_path):
    def read(lines, *, end="\n", saved_as="utf-8", **options):
        path = tmp_path / "pets [1].csv"
        path.write_bytes((end.join(lines) + end).encode(saved_as))
        return ntrf.load_dataset(path, **options)

    return read


@pytest.mark.parametrize(
    ("lines", "options", "rows"),
    [
        (LINES, {}, [2, 3, 4, 5]),
        (LINES, {"end": "\r\n", "saved_as": "utf-8-sig", "drop": []}, [2, 3, 4, 5]),
        (LINES, {"saved_as": "utf-16", "encoding": "utf-16"}, [2, 3, 4, 5]),
        ([line.replace(",", "\t") for line in LINES], {}, [2, 3, 4, 5]),
        ([line.replace(",", ";").replace(".", ",") for line in LINES], {}, [2, 3, 4, 5]),
        ([line.replace(",", ", ") + "," for line in LINES], {}, [2, 3, 4, 5]),
        (["WIDTH,Height,Label", *LINES[1:]], {"label": "label"}, [2, 3, 4, 5]),
        ([*LINES[:2], "", ",,", "  ", *LINES[2:], ""], {}, [2, 6, 7, 8]),
        (["Pets of 2026", "", *LINES], {}, [4, 5, 6, 7]),
        (["Pets,,", ",,", *LINES], {}, [4, 5, 6, 7]),
        ([f"{i - 1 if i else ''},{line}" for i, line in enumerate(LINES)], {}, [2, 3, 4, 5]),
        ([f"{line},name{i}" for i, line in enumerate(LINES)], {"drop": ["Name0"]}, [2, 3, 4, 5]),
        (LINES[1:], {}, [1, 2, 3, 4]),
        ([f"{line},name{i}" for i, line in enumerate(LINES)], {}, [2, 3, 4, 5]),
        ([f"{line},{i or 'ID'}" for i, line in enumerate(LINES)], {}, [2, 3, 4, 5]),
        (["  " + line.replace(",", "   ") for line in LINES], {}, [2, 3, 4, 5]),
        (["My own pets", "", *(line.replace(",", " ") for line in LINES)], {}, [4, 5, 6, 7]),
        ([LINES[0], *(f"r{i},{line}" for i, line in enumerate(LINES[1:]))], {}, [2, 3, 4, 5]),
        ([f'"{i}\n{"x" * 200_000}",{line}' for i, line in enumerate(LINES)], {}, [2, 3, 4, 5]),
        ([*LINES[:3], '12.5%,"$1,000.00", cat ', LINES[4]], {}, [2, 3, 4, 5]),
        (["450,550,kind", *LINES[1:]], {"header": True}, [2, 3, 4, 5]),
    ],
)
def test_files_as_people_save_them(read, lines, options, rows):
    data = read(lines, **options)
    assert (data.x.tolist(), data.labels.tolist(), data.rows.tolist()) == (X, LABELS, rows)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([*LINES, "1,inf,cat"], "height is infinite in row 6"),
        ([*LINES, "1,x,cat", "1,2", "y,2,cat"], "3 problems.*Row 7.*'y' in row 8.*'x' in row 6"),
        ([*LINES, '1,2,"cat', "3,4,dog", '5,6,"dog"'], "quoting"),
        (["a b label", "1 2 x", "3 4 y", "5   x", "6 7 y"], "Row 4 has 2 cells"),
        ([*LINES, "1_0,2,cat"], "width has the text '1_0' in row 6"),
        ([*LINES, "1,2"], "Row 6 has 2 cells"),
        ([*LINES, "1,2,cat,4"], "Row 6 has 4 cells"),
        ([*LINES, '1,2,"cat', "3,4,dog"], "quoting"),
        (["1,2,0", "3,4,1"], "--no-header"),
        (["1,2,3", "5,1,3", "4,4,1"], "--no-header"),
        (["0,1,emu", *LINES[1:]], "--no-header"),
        (["1,,", *LINES[1:]], "--no-header"),
        (["a;b;label", "1,234;2;x", "5,678;3;y"], "--decimal"),
        (["class,a,target", "1,2,3"], "--label"),
        (LINES[:1], "no rows"),
        ([""], "no rows"),
    ],
)
def test_what_cannot_be_read_is_named(read, lines, message):
    with pytest.raises(ValueError, match=message):
        read(lines)


def test_the_decimal_flag_settles_grouped_digits(read):
    lines = ["a;label", "1,234;x", "5.678;y"]
    assert read(lines, decimal=",").x.tolist() == [[1.234], [5678]]
    assert read(lines, decimal=".").x.tolist() == [[1234], [5.678]]
    assert read([*lines, "1.000,5;z"]).x.tolist() == [[1.234], [5678], [1000.5]]


def test_number_labels_merge_and_codes_stay_text(read):
    assert read(["a,label", "1,1", "2,1.0", "3,-1"]).labels.tolist() == [1, 1, -1]
    assert read(["a,label", "1,007", "2,7"]).labels.tolist() == ["007", "7"]


TABLE = pd.DataFrame(X, columns=["width", "height"]).assign(label=LABELS)
WRITERS = {
    "csv.gz": (lambda table, path: table.to_csv(path, index=False), 2),
    "txt": (lambda table, path: path.write_text(table.to_string()), 2),
    "xlsx": (lambda table, path: table.to_excel(path, index=False, startrow=2, startcol=1), 4),
    "jsonl": (lambda table, path: table.to_json(path, orient="records", lines=True), 1),
    "parquet": (lambda table, path: table.to_parquet(path), 0),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_gives_the_same_table(suffix, tmp_path):
    (write, first), path = WRITERS[suffix], tmp_path / f"t [1].{suffix}"
    write(TABLE, path)
    data = ntrf.load_dataset(path)
    assert (data.x.tolist(), data.labels.tolist()) == (X, LABELS)
    assert data.rows.tolist() == list(range(first, first + 4))

    gaps = {"height": [2, None, 1000, 5.5], "label": ["cat", "dog", None, "?"]}
    write(TABLE.assign(**gaps, fur=["long", None, "Long", "long"]), path)
    data = ntrf.load_dataset(path)
    assert data.labels.tolist() == ["cat", "dog", None, None]
    assert data.x.astype(object).fillna("-")[["height", "fur"]].to_numpy().T.tolist() == [
        [2, "-", 1000, 5.5],
        ["long", "-", "long", "long"],
    ]
    if suffix not in ("txt", "jsonl"):
        path.write_bytes(path.read_bytes()[:-20])
        with pytest.raises(ValueError, match=r"t \[1\]"):
            ntrf.load_dataset(path)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv.gz"])
def test_embedding_columns(suffix, tmp_path):
    write, path = WRITERS[suffix][0], tmp_path / f"t.{suffix}"
    write(pd.DataFrame({"vector": list(np.array(X)), "label": LABELS}), path)
    assert ntrf.load_dataset(path).x.tolist() == X
    write(pd.DataFrame({"vector": [*X[:3], [1.0]], "label": LABELS}), path)
    with pytest.raises(ValueError, match="not a list of 2 numbers"):
        ntrf.load_dataset(path)


def test_a_parquet_index_names_the_rows(tmp_path):
    table = TABLE.rename(columns={"label": "kind"}).set_axis(pd.Index([7, 3, 9, 4], name="pet"))
    table.to_parquet(tmp_path / "t.parquet")
    data = ntrf.load_dataset(tmp_path / "t.parquet")
    assert (data.x.tolist(), data.labels.tolist()) == (X, LABELS)
    assert data.row_names.tolist() == [7, 3, 9, 4]


def test_a_workbook_with_two_tables_needs_a_choice(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        TABLE[:2].to_excel(book, sheet_name="old")
        TABLE.to_excel(book, sheet_name="new")
    with pytest.raises(ValueError, match="--sheet among old, new"):
        ntrf.load_dataset(tmp_path / "t.xlsx")
    assert ntrf.load_dataset(tmp_path / "t.xlsx", sheet="New").x.tolist() == X


def test_json_lines_keep_their_numbers_and_nested_keys(tmp_path):
    lines = [f'{{"size": {{"w": {w}, "h": {h}}}, "label": "{w > 2}"}}' for w, h in X]
    (tmp_path / "t.jsonl.gz").write_bytes(gzip.compress("\n\n".join(lines).encode()))
    data = ntrf.load_dataset(tmp_path / "t.jsonl.gz")
    assert (data.x.tolist(), data.rows.tolist()) == (X, [1, 3, 5, 7])
    (tmp_path / "t.jsonl").write_text("\n".join([*lines, "{oops", "[1]"]))
    with pytest.raises(ValueError, match="rows 5, 6"):
        ntrf.load_dataset(tmp_path / "t.jsonl")


@pytest.mark.parametrize("header", ["", "width height label"])
def test_numpys_own_text_files(header, tmp_path):
    np.savetxt(tmp_path / "t.txt", np.c_[X, [10, 1, 2, 1]], header=header)
    data = ntrf.load_dataset(tmp_path / "t.txt")
    assert (data.x.tolist(), data.labels.tolist()) == (X, [10, 1, 2, 1])


def test_a_real_class_called_na_can_be_kept(read):
    assert read([*LINES, "1,2,NA"]).labels[-1] is None
    assert read([*LINES, "1,2,NA"], keep_labels="NA").labels[-1] == "NA"


def test_a_decimal_comma_is_found_far_down(read):
    data = read(["a;label", *["1.000;x", "7;y"] * 150, "2,5;x"])
    assert data.x[[0, 1, -1], 0].tolist() == [1000, 7, 2.5]


@pytest.mark.parametrize("seed", range(3))
def test_counters_are_told_from_whole_numbered_features(seed, tmp_path):
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"k": range(500, 600), "price": random.integers(10**5, size=100)})
    table = table.assign(year=range(1900, 2000), score=random.integers(300, size=100), label="x")
    table.sample(frac=0.7, random_state=seed).to_csv(tmp_path / "t.csv", index=False)
    assert ntrf.load_dataset(tmp_path / "t.csv").columns == ("price", "year", "score")
    assert "k" in ntrf.load_dataset(tmp_path / "t.csv", keep_columns="K").columns


def test_a_damaged_archive_is_refused(tmp_path):
    np.savez_compressed(tmp_path / "t.npz", x=np.arange(4000).reshape(-1, 2), y=np.zeros(2000))
    content = (tmp_path / "t.npz").read_bytes()
    for place in (60, 300, len(content) - 100):
        (tmp_path / "t.npz").write_bytes(content[:place] + b"\xff" * 20 + content[place + 20 :])
        with pytest.raises(ValueError, match=r"t\.npz"):
            ntrf.load_dataset(tmp_path / "t.npz")


def test_label_helpers_refuse_what_they_would_misread():
    for labels in ([1, np.nan, 1], ["1", None, "1"]):
        with pytest.raises(ValueError, match="missing in row 1"):
            ntrf.binary_labels(labels, labels[0])
    assert ntrf.binary_labels(["Cat", "cat", "cat", "dog"], "Cat").tolist() == [1, 1, 1, -1]
    assert ntrf.binary_labels(["NA", "EU"], "NA").tolist() == [1, -1]
    with pytest.raises(ValueError, match="binary_labels"):
        ntrf.flip_labels(0, [0, 1, 1], 0.5)


def test_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "good.npz", X=X, y=LABELS)
    assert ntrf.load_dataset(tmp_path / "good.npz").labels.tolist() == LABELS
    np.savez(tmp_path / "pickled.npz", x=X, y=np.array(LABELS, object))
    with pytest.raises(ValueError, match="pickles are never loaded"):
        ntrf.load_dataset(tmp_path / "pickled.npz")


class TinyPets(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        size = {"a": np.float32, "b": np.float32}
        features = tfds.features.FeaturesDict(
            {"size": size, "kind": tfds.features.ClassLabel(num_classes=2)}
        )
        return tfds.core.DatasetInfo(
            builder=self, features=features, supervised_keys=("size", "kind")
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for i, (a, b) in enumerate(X):
            yield i, {"size": {"a": a, "b": b}, "kind": i % 2}


def test_a_catalogue_data_set(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    for _ in ("prepared now", "prepared before"):
        data = ntrf.load_dataset("tfds:tiny_pets")
        assert sorted(zip(data.x.tolist(), data.labels, strict=True)) == sorted(
            zip(X, [0, 1, 0, 1], strict=True)
        )
    assert not list(tmp_path.iterdir())  # other programs would not read our format there
    with pytest.raises(ValueError, match="no data set"):
        ntrf.load_dataset("tfds:no_such_pets")


@pytest.mark.skipif(sys.platform != "linux", reason="ArrayRecord")
def test_a_copy_in_the_shared_folder_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "shared"))
    monkeypatch.setenv("NTRF_CACHE_DIR", str(tmp_path / "own"))
    catalogue.prepare(TinyPets(file_format="array_record"), None)
    assert sorted(ntrf.load_dataset("tfds:tiny_pets").x.tolist()) == sorted(X)
    assert not (tmp_path / "own").exists()


class ListedPets(TinyPets):
    MANUAL_DOWNLOAD_INSTRUCTIONS = "pets.txt"

    def _split_generators(self, dl_manager):
        size = float((dl_manager.manual_dir / "pets.txt").read_text())
        return {"train": self._generate_examples(size)}

    def _generate_examples(self, size):
        yield 0, {"size": {"a": size, "b": 0}, "kind": 0}


def test_the_named_files_are_read_and_no_earlier_copy(tmp_path):
    for size in (1, 2):
        (tmp_path / "pets.txt").write_text(str(size))
        assert ntrf.load_dataset("tfds:listed_pets", data_dir=tmp_path).x.tolist() == [[size, 0]]


class PackedPets(TinyPets):
    def _split_generators(self, dl_manager):
        return dl_manager.extract(dl_manager.manual_dir / "pets.gz")

    MANUAL_DOWNLOAD_INSTRUCTIONS = "pets.gz"


@pytest.mark.skipif(bool(importlib.util.find_spec("tensorflow")), reason="it could unpack")
def test_an_archive_that_needs_tensorflow_names_the_extra(tmp_path):
    (tmp_path / "pets.gz").write_bytes(gzip.compress(b"pets"))
    with pytest.raises(ImportError, match=r"\[tensorflow\]"):
        ntrf.load_dataset("tfds:packed_pets", data_dir=tmp_path)


@pytest.mark.parametrize("method", ["robust", "range"])
@pytest.mark.parametrize("seed", range(3))
def test_table_preprocessing_ignores_units_and_keeps_rows_apart(seed, method):
    random = np.random.default_rng(seed)
    x = random.normal(size=(20, 3))
    x[1], x[2], x[:, 2] = 2 * x[0], 0, 0
    other_units = x * 10.0 ** random.integers(-6, 6, 3)
    rows = Preparation.fit(method, x)[0](x)
    np.testing.assert_allclose(Preparation.fit(method, other_units)[1], rows, atol=1e-12)
    np.testing.assert_allclose(Preparation.fit(method, x + 32)[1], rows, atol=1e-12)
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1)
    assert (rows @ rows.T - np.eye(20)).max() < 1 - 1e-6


def test_separators_at_the_ends_do_not_shift_a_counted_table(read):
    data = read([f"{i or 'Id'},{line}{',' * bool(i)}" for i, line in enumerate(LINES)])
    assert (data.x.tolist(), data.labels.tolist()) == (X, LABELS)


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y %H:%M", "%d %b %Y"])
def test_dates_become_days(read, form):
    days = pd.to_datetime(["1970-01-03", "1970-02-01", "1970-01-21"]).strftime(form)
    assert read(["day,label", *days + ",x"]).x[:, 0].tolist() == [2, 31, 20]
    if form.startswith("%d/"):
        with pytest.raises(ValueError, match="either way round"):
            read(["day,label", *days[:2] + ",x"])


def test_dotted_dates_beside_decimal_commas(read):
    data = read(["Tag;Wert;label", "21.01.1970;1,5;x", "01.02.1970;2;y"])
    assert data.x.tolist() == [[20, 1.5], [31, 2]]


@pytest.mark.parametrize("unit", [" cm", "kg", " °C", " m/s"])
def test_a_unit_in_every_cell_is_dropped(read, unit):
    cells = [line.replace(",", f"{unit},", 1) for line in LINES[1:]]
    assert read([LINES[0], *cells]).x.tolist() == X


def test_units_that_differ_are_not_taken_for_one(read):
    sizes = ["5 kg", "5 g", "7 kg", "5 g"]
    data = read(["size,label", *(f"{size},x" for size in sizes)])
    assert data.x["size"].tolist() == sizes
    doubtful = ["1,234 kg", "950 kg", "950 kg"]
    data = read(["size;label", *(f"{size};x" for size in doubtful)])
    assert data.x["size"].tolist() == doubtful
    model = ntrf.NTKRegressor().fit(pd.DataFrame({"size": ["1 kg", "2 kg", "4 kg"]}), [1, 2, 4])
    with pytest.raises(ValueError, match="'3 g'"):
        model.predict(pd.DataFrame({"size": ["3 g"]}))
