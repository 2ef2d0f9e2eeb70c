"""Small files that would cost gigabytes or hours, each read by a process with a cap on its memory and CPU time."""

import gzip
import json
import sys

import pytest

from lit_rl import LitRLError
from lit_rl.data import reading
from lit_rl.data.formats import text_files
from tests.support.processes import python

CAPPED = """
import json, resource, sys, time
from lit_rl import LitRLError, RLDataModule
from tests.support.tiny import make_tokenizer

def load(path, options):
    data = RLDataModule(path, tokenizer=make_tokenizer(), max_prompt_tokens=99, batch_size=1, shuffle=False, **options)
    return next(iter(data.train_dataloader())).prompt_text[0]

load(["a"], {"as_chat": True})
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 800 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 60,) * 2)
for path, options in json.loads(sys.argv[1]):
    try:
        print(json.dumps(load(path, options)))
    except LitRLError as error:
        print(json.dumps(str(error)))
"""


def capped(*runs):
    done = python("-c", CAPPED, json.dumps(runs, default=str))
    return list(map(json.loads, done.stdout.splitlines()))


def zipped(path, head, body, times):
    path.write_bytes(gzip.compress(head) + gzip.compress(body) * times)
    return path


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_small_files_that_expand_are_refused(tmp_path):
    wide = b"a," * 3_000_000 + b"a\n"
    files = [
        (zipped(tmp_path / "wide.csv.gz", b"prompt,", wide, 75), "unpack it first"),
        (zipped(tmp_path / "few.csv.gz", b"prompt,", wide, 40), "line 1: the row has more than the limit"),
        (zipped(tmp_path / "padded.tsv.gz", b"prompt\n", b"a" + b"\t" * 3_000_000 + b"\n", 50), "100,000 cells"),
        (zipped(tmp_path / "quoted.csv.gz", b"prompt\n", (b'"' + b"a" * 999 + b'\n",') * 1000, 200), "16 MiB"),
        (zipped(tmp_path / "long.jsonl.gz", b"", b'"' + b"a" * 10**7 + b'"\n', 800), "unpack it first"),
        (zipped(tmp_path / "short.txt.gz", b"", b"a\n" * 10**6, 100), "unpack it first"),
        (zipped(tmp_path / "blank.csv.gz", b"prompt\n", b"\r" * 10**6, 200), "unpack it first"),
        (zipped(tmp_path / "name.csv.gz", b"prompt," + b"n" * 10**6 + b"\n", b"a,b\n" * 10**5, 1), "proportion"),
    ]
    for message, (_, expected) in zip(capped(*[(path, {}) for path, _ in files]), files, strict=True):
        assert expected in message


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_a_15_mb_prompt_is_refused_dropped_or_cut(tmp_path):
    text = "Start " + "word " * 3_000_000 + "end"
    third = {"role": "user", "content": text[6:5_000_006]}
    several = [{"role": "user", "content": text[:5_000_006]}, third, third]
    prompts = {"text": text, "chat": [{"role": "user", "content": text}], "several": several}
    for name, prompt in prompts.items():
        path = tmp_path / f"{name}.jsonl"
        path.write_text(json.dumps({"prompt": prompt}) + '\n{"prompt": "short"}')
        runs = [(path, {"overlong": overlong}) for overlong in ("error", "drop", "cut_right", "cut_left")]
        refused, kept, start, end = capped(*runs)
        assert "line 1: A prompt has 15,0" in refused
        assert kept == "short"
        if name == "text":
            assert (start, end) == (text[:99], text[-99:])
        else:
            assert ("Start word" in start, "Start" in end, "word" in end) == (True, False, True)


def test_a_gzip_is_refused_only_if_it_is_both_large_and_out_of_proportion(tmp_path, monkeypatch):
    alike = zipped(tmp_path / "alike.txt.gz", b"", b"a" * 999_999 + b"\n", 1)
    varied = zipped(tmp_path / "varied.txt.gz", b"", b"".join(b"%d\n" % number for number in range(2000)), 1)
    assert len(reading.read_table(alike, "train")) == 1
    monkeypatch.setattr(text_files, "ALWAYS_UNPACKED", 1000)
    assert len(reading.read_table(varied, "train")) == 2000
    with pytest.raises(LitRLError, match="unpack it first"):
        reading.read_table(alike, "train")


def test_a_row_of_too_many_cells_is_refused(tmp_path):
    with pytest.raises(LitRLError, match=r"line 2: .*100,000 cells"):
        reading.read_table(zipped(tmp_path / "a.csv.gz", b"prompt\n", b"a" + b"," * 100_000, 1), "train", ["prompt"])
