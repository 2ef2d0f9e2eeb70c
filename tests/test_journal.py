import pytest
from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lit_rl import LitRLError
from lit_rl.runs import journal
from lit_rl.runs.folder import RunFolder


def steps(path):
    return [record["step"] for record in journal.read(path)]


def test_a_torn_last_line_is_passed_over_and_then_cut_off(tmp_path):
    path = tmp_path / "new" / "lines.jsonl"
    journal.append(path, [{"step": 1, "text": "é\u2028\ud800\n"}, {"step": 2}])
    with path.open("a") as file:
        file.write('{"version": 1, "step": 3, "te')
    assert next(journal.read(path)) == {"version": 1, "step": 1, "text": "é\u2028\ud800\n"}
    assert steps(path) == [1, 2]

    journal.rewind(path, 3)
    journal.append(path, [{"step": 3}])
    assert steps(path) == [1, 2, 3]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("lines_after", [0, 1, 2])
def test_a_file_that_an_editor_saved_loses_no_record(tmp_path, ending, lines_after):
    path = tmp_path / "lines"
    lines = [f'{{"version": 1, "step": {step}, "text": "é"}}' for step in (1, 2)]
    path.write_bytes((ending.join(lines) + ending * lines_after).encode("utf-8-sig"))
    assert steps(path) == [1, 2]

    journal.rewind(path, 2)
    journal.append(path, [{"step": 3}])
    assert steps(path) == [1, 2, 3]


@pytest.mark.parametrize(("step", "kept"), [(0, []), (1, [1, 1]), (4, [1, 1]), (9, [1, 1, 5])])
def test_rewind_drops_later_steps(tmp_path, step, kept):
    journal.append(tmp_path / "lines", [{"step": 1}, {"step": 1}, {"step": 5}])
    journal.rewind(tmp_path / "lines", step)
    assert steps(tmp_path / "lines") == kept


@pytest.mark.parametrize(
    ("line", "message"),
    [("oops", "line 1, is not a record"), ("[]", "not a record"), ('{"version": 2, "step": 1}', "format version 2")],
)
def test_a_foreign_file_is_refused_and_left_whole(tmp_path, line, message):
    (tmp_path / "lines").write_text(line + "\n")
    with pytest.raises(LitRLError, match=message):
        journal.rewind(tmp_path / "lines", 0)
    assert (tmp_path / "lines").read_text() == line + "\n"


def test_the_run_folder_is_that_of_the_metrics_and_never_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    board, table = TensorBoardLogger(tmp_path / "board"), CSVLogger(tmp_path / "table")
    assert str(RunFolder.of_trainer(Trainer(logger=[board, table])).path) == table.log_dir
    assert str(RunFolder.of_trainer(Trainer(logger=board)).path) == board.log_dir
    assert RunFolder.of_trainer(Trainer(logger=False, default_root_dir="run")).path.resolve() == tmp_path / "run"
    assert RunFolder.of_trainer(Trainer(logger=False)) is None
