import csv
import gzip
import io
import json
import sys

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_rl import LitRLError, LitRLWarning, Sample
from lit_rl.data import table
from lit_rl.data.reading import read_table

ROWS = [
    {"prompt": 'A café, "Odéon"; 5 €', "answer": "007"},
    {"prompt": "Two\nlines", "answer": "1,000"},
    {"prompt": "Sodium?", "answer": "NA"},
]


def as_csv(rows=ROWS, header=("prompt", "answer"), delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)
CLEAN = {"a.csv": as_csv(), "a.tsv": as_csv(delimiter="\t"), "a.jsonl": JSONL, "a.json": ARRAY}


def rows_of(source, stage="train", wanted=("prompt",)):
    read = read_table(source, stage, wanted)
    return [read[index] for index in range(len(read))]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_encodings_line_ends_and_gzip_change_nothing(save, name, encoding, line_end):
    content = CLEAN[name].replace("\n", line_end).encode(encoding)
    assert rows_of(save(name, content)) == ROWS
    assert rows_of(save(name.upper() + ".gz", gzip.compress(content))) == ROWS


@pytest.mark.parametrize("name", CLEAN)
def test_windows_1252_is_read_and_announced(save, name):
    with pytest.warns(LitRLWarning, match="Windows-1252.*café"):
        assert rows_of(save(name, CLEAN[name].encode("cp1252"))) == ROWS


@pytest.mark.parametrize(
    ("content", "sample"),
    [
        (b"Plain\n" * 50_000 + b"caf\xe9", "Line 50001 reads 'café'"),
        ("Привет".encode("cp1251"), "Line 1 reads 'Ïðèâåò'"),
        ("café\n".encode() + b"caf\xe9\n", "Line 1 reads 'cafÃ©'"),
    ],
    ids=["late", "cyrillic", "mixed"],
)
def test_a_file_that_is_not_read_as_unicode_shows_a_sample(save, content, sample):
    with pytest.warns(LitRLWarning, match=sample):
        rows_of(save("a.txt", content))


@pytest.mark.filterwarnings("error")
@given(
    st.lists(
        st.sampled_from(["a", "Œuvre™", "ÃƒÂ©", "😀", "你好", "\x1b[31m", "\x07", "%PDF-", '<meta charset="cp1252">']),
        min_size=1,
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from([0, 2**16 - 1, 3 * 2**16 - 1]),
)
def test_unicode_is_never_taken_for_something_else(tmp_path_factory, words, encoding, lead):
    path, text = tmp_path_factory.getbasetemp() / "unicode.txt", "a" * lead + " ".join(words)
    path.write_text(text, encoding=encoding)
    assert rows_of(path) == [{"prompt": text}]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", as_csv(delimiter=";")),
        ("a.csv", "sep=;\n" + as_csv(delimiter=";")),
        ("a.csv", "\n,\n" + as_csv().replace("007\n", "007\n\n , \n") + ",\n"),
        ("a.csv", as_csv(header=(" PROMPT ", " Answer"))),
        ("a.csv", 'prompt, answer\n"A café, ""Odéon""; 5 €", 007\n"Two\nlines", "1,000"\nSodium?, NA'),
        ("a.csv", as_csv([{**row, "": ""} for row in ROWS], ("prompt", "answer", ""))),
        ("a.json", JSONL),
        ("a.jsonl", ARRAY),
        ("a.jsonl", "\n" + JSONL.replace("}\n", "}\n\n\ufeff")),
    ],
)
def test_layouts_change_nothing(save, name, content):
    assert rows_of(save(name, content)) == ROWS


@pytest.mark.parametrize("wanted", [["prompt"], ["absent"]])
@pytest.mark.parametrize("title", ["My prompts\n\n", "My prompts;\n", "My prompts, second draft\n"])
def test_a_title_is_left_out_and_announced(save, title, wanted):
    with pytest.warns(LitRLWarning, match="left out: My prompts"):
        assert rows_of(save("a.csv", title + as_csv(delimiter=";")), wanted=wanted) == ROWS


def test_a_repeated_header_is_no_prompt(save):
    with pytest.warns(LitRLWarning, match="line 6 repeats the header"):
        assert rows_of(save("a.csv", as_csv() * 2)) == ROWS * 2


@given(st.lists(st.text('a0,;\t"\n é', max_size=6), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_cells_stay_as_typed(tmp_path_factory, cells, delimiter):
    rows = [{"prompt": "q" + cell, "answer": cell} for cell in cells]
    path = tmp_path_factory.getbasetemp() / "typed.csv"
    path.write_text(as_csv(rows, delimiter=delimiter), encoding="utf-8")
    assert rows_of(path) == rows


def test_plain_text_has_a_prompt_a_line(save):
    assert rows_of(save("a.txt", 'One, "two"\r\n\r\n007 ')) == [{"prompt": 'One, "two"'}, {"prompt": "007"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"prompt": "cut', "line 4: not valid JSON"),
        ("a.jsonl", '\n{"prompt": "a", "prompt": "b"}', "line 2: .*same key twice"),
        ("a.jsonl", JSONL + "7", "line 4: a row must be an object"),
        ("a.jsonl", JSONL.encode() * 2000 + '"é"'.encode("cp1252"), "line 6001: this is not utf-8.*mixed"),
        ("a.jsonl", (JSONL * 2000 + '"é').encode()[:-1], "line 6001: this is not utf-8.*cut short"),
        ("a.jsonl", JSONL.encode("utf-16")[:-1], "line 3: .*cut short"),
        ("a.jsonl", JSONL + '{"a":' * 33 + "1" + "}" * 33, "line 4: .*32 levels"),
        ("a.jsonl", "[" * 100_000, "line 1: .*32 levels"),
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "line .*cut short"),
        ("a.json", ARRAY.replace('"NA"', "NA"), "line 12: not valid JSON"),
        ("a.json", ARRAY.replace("},", "}", 1), "line 6: .*commas between them"),
        ("a.json", JSONL.replace("}", "},"), r"line 2: .*one \[array\]"),
        ("a.json", ARRAY[:-1], "line 14: not valid JSON"),
        ("a.json", ARRAY + "\n[]", "line 15: not valid JSON"),
        ("a.csv", as_csv() + "Well, what?,1\n", "line 6: the row has 3 cell"),
        ("a.csv", as_csv() + "Exported today\n", "line 6: the row has 1 cell"),
        ("a.csv", as_csv() + '"Open,1\nNext,2\n', "line 6: a quote is out of place"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 1: 2 columns are named 'prompt'"),
        ("a.csv", "prompt\nこんにちは、世界".encode("shift-jis"), "line 2: .*another encoding"),
        ("a.csv", b"PK\x03\x04\x00\x00\x00\x00", "line 1: this is not text"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a.xlsx", "", "is unknown. Save it as"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_is_broken_is_named_with_its_file_and_line(save, name, content, message):
    with pytest.raises(LitRLError, match=f"{name}.*{message}"):
        rows_of(save(name, content))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_an_oversized_row_is_refused(save, name):
    content = b'"prompt"\n"' + b"a" * 3 * table.MAX_ROW_SIZE + b'"'
    with pytest.raises(LitRLError, match=r"line 2: .*16 MiB"):
        rows_of(save(name + ".gz", gzip.compress(content, 1)))


@pytest.mark.parametrize("size", [1, 2**12 - 20, 2**12, 2**16])
def test_rows_of_any_size_in_a_json_array_keep_their_lines(save, size):
    rows = [{"prompt": "a" * size, "long": True}, *ROWS] * 15
    read = read_table(save("a.json", json.dumps(rows, indent=2)), "train")
    assert [read[index] for index in range(len(read))] == rows
    assert read.where(59).endswith(f"line {2 + 4 * 59}")


def test_rows_from_python():
    data = datasets.Dataset.from_list(ROWS)
    assert rows_of(data) == rows_of(data.with_format("torch")) == rows_of(data.to_pandas()) == rows_of(ROWS) == ROWS
    assert rows_of(data.select([2, 0])) == [ROWS[2], ROWS[0]]
    assert rows_of(datasets.DatasetDict(train=data, validation=data.select([1])), "val") == [ROWS[1]]
    assert rows_of(["a", Sample(4, "b", ["c"])]) == [{"prompt": "a"}, {"id": 4, "prompt": "b", "references": ["c"]}]


def test_python_rows_that_cannot_be_used():
    loop = []
    loop += [loop, loop]
    for source, message in [
        ([{"prompt": "a", "loop": loop}], "row 1: .*32 levels"),
        (["a", {"prompt": "a", "check": lambda: 0}], "row 2: .*pickled"),
        (iter(ROWS), "Give a list or a Dataset"),
    ]:
        with pytest.raises(LitRLError, match=message):
            rows_of(source)


def test_parquet_and_saved_data_sets(tmp_path):
    data = datasets.Dataset.from_list(ROWS)
    data.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict(train=data, extra=data.select([1])).save_to_disk(tmp_path / "saved")
    assert rows_of(tmp_path / "a.parquet") == rows_of(tmp_path / "saved") == ROWS
    assert rows_of(f"{tmp_path}/saved@extra", "val") == [ROWS[1]]
    with pytest.raises(LitRLError, match="no split 'validation', only train, extra"):
        rows_of(tmp_path / "saved", "val")


def test_a_folder_laid_out_as_on_the_hub_has_configs_and_splits(tmp_path, save, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    save("one.jsonl", JSONL)
    save("two.jsonl", json.dumps(ROWS[0]))
    files = [{"split": "train", "path": "one.jsonl"}, {"split": "test", "path": "two.jsonl"}]
    configs = [{"config_name": "main", "data_files": files}, {"config_name": "other", "data_files": "two.jsonl"}]
    save("README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert rows_of(f"{tmp_path}:main") == ROWS
    assert rows_of(f"{tmp_path}:main", "test") == ROWS[:1]
    assert rows_of(f"{tmp_path}:main@train[1:]", "val") == ROWS[1:]
    with pytest.raises(LitRLError, match="mian"):
        rows_of(f"{tmp_path}:mian")


def test_a_hub_name_goes_to_datasets(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split: [f"{name} {config} {split}"])
    assert rows_of("owner/name:main@test[:5]") == [{"prompt": "owner/name main test[:5]"}]


def test_a_missing_source_gets_a_suggestion(save):
    with pytest.raises(LitRLError, match=r"no file .*Did you mean 'train.jsonl'"):
        rows_of(save("train.jsonl", JSONL).replace("train.jsonl", "trian.jsonl"))
    with pytest.raises(LitRLError, match="Did you mean 'arithmetic'"):
        rows_of("arithmetics")
    with pytest.raises(LitRLError, match="no file"):
        rows_of("nowhere/train.jsonl")


def test_a_missing_extra_is_named(save, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(LitRLError, match=r"\[data\]"):
        rows_of(save("a.parquet", ""))
