"""`validate --output`, and the file that it writes."""

import json
from pathlib import Path
from statistics import fmean

import pytest

from lit_rl import LitRLError, LitRLWarning
from lit_rl.runs.outcomes import PromptOutcome, read_outcomes, write_outcomes
from tests.support.cli import lit_rl, write_rows

CODE = """
from lit_rl.envs import StepResult

def by_letter(prompts):
    'A prompt with an a is always solved, one with a b every other time, and the others never.'
    return [float("a" in prompt or ("b" in prompt and place % 2 == 1)) for place, prompt in enumerate(prompts)]

def tidy(prompts):
    return [1.0] * len(prompts)

class Fragile:
    def reset(self, row, seed):
        self.prompt = row["prompt"]

    def step(self, text):
        return StepResult(None, {"bed": -1.0, "fad": -5.0}[self.prompt], done=True)
"""
SURVEY = ["--model.rewards", "project_code.by_letter", "--model.val_samples", 4, "--output", "new/s.jsonl"]


@pytest.fixture
def _code(project):
    with Path("project_code.py").open("a") as file:
        file.write(CODE)


def lines(path="new/s.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def words(out, start):
    return next(line for line in out.splitlines() if line.startswith(start)).removeprefix(start).split()


@pytest.mark.usefixtures("_code")
def test_a_survey_of_the_training_prompts_starts_a_curriculum(cli):
    prompts = [first + second + third for first in "abcd" for second in "efgh" for third in "efgh"]
    write_rows("train.jsonl", [{"prompt": prompt} for prompt in prompts])
    Path("split.yaml").write_text("data: {val: null, val_split: 4}")
    curriculum = ["-c", "split.yaml", "--trainer.callbacks+=Curriculum", "--trainer.callbacks.start=new/s.jsonl"]
    out = cli("validate", *curriculum, "--data.val", "train.jsonl", "--data.val_batch_size", 24, *SURVEY).out

    found = lines()
    assert [(line["prompt"], line["pass_rate"]) for line in found] == [
        (prompt, {"a": 1, "b": 0.5}.get(prompt[0], 0)) for prompt in prompts
    ]
    assert all([episode["reward"] for episode in line["episodes"]] == line["rewards"] for line in found)
    assert words(out, "total reward >= 1") == ["32", "(50%)", "16", "(25%)", "16", "(25%)"]
    cut_off = sum(episode["truncated"] for line in found for episode in line["episodes"])
    assert f"{cut_off} ({cut_off / 256:.0%}) of 256 answers are cut off" in out
    assert not Path("out").exists()

    every = ["--trainer.callbacks+=EpisodeLog", "--trainer.callbacks.episodes=null"]
    out = cli("fit", *curriculum, *every, *SURVEY[:2], "--data.batch_size", 6).out
    assert "Curriculum starts from 60 prompts" in out
    assert fmean(episode["prompt"][0] == "b" for episode in lines("out/episodes.jsonl")) > 0.7


@pytest.mark.usefixtures("_code")
def test_several_rewards_are_counted_apart_unless_a_total_is_said_to_pass(cli):
    both = [*SURVEY, "--model.rewards", '{"right": "project_code.by_letter", "tidy": "project_code.tidy"}']
    out = cli("test", *both).out
    assert (words(out, "right >= 1")[::2], words(out, "tidy >= 1")[::2]) == (["0", "1", "2"], ["0", "0", "3"])
    assert "total reward" not in out
    assert (lines()[1]["pass_rate"], lines()[1]["pass_rates"]) == (None, {"right": 0.5, "tidy": 1})
    assert words(cli("test", *both, "--model.pass_reward", 2).out, "total reward >= 2")[::2] == ["0", "1", "2"]


@pytest.mark.usefixtures("_code")
def test_a_forfeit_has_the_floor_of_the_whole_set_and_never_passes(cli):
    fragile = ["--model.environment", "project_code.Fragile", "--model.rewards", "null", "--model.pass_reward=-9"]
    cli("validate", *fragile, "--data.val_batch_size", 1, "-o", "s.jsonl")
    found = {line["prompt"]: line for line in lines("s.jsonl")}
    assert (found["ha"]["rewards"], found["ha"]["episodes"][0]["reward"]) == ([-5], -5)
    assert {prompt: line["pass_rate"] for prompt, line in found.items()} == {"ha": 0, "bed": 1, "fad": 1}


def test_it_replaces_only_a_file_of_its_own_kind(cli):
    cli("predict")
    for output in ("predictions.jsonl", "run.yaml", "val.jsonl"):
        assert "would overwrite" in cli("validate", "-o", output, status=1).err
    write_outcomes(Path("s.jsonl"), [PromptOutcome(1, [0.0])])
    assert "would overwrite" in cli("predict", "-o", "s.jsonl", status=1).err
    before = Path("s.jsonl").read_bytes()
    cli("validate", "-o", "s.jsonl", "--model.rewards", "project_code.broken", status=1)
    assert Path("s.jsonl").read_bytes() == before
    cli("validate", "-o", "s.jsonl")
    assert len(read_outcomes("s.jsonl")) == 3


def test_it_holds_no_key(cli):
    key = "sk-" + "x7Qp" * 8
    write_rows("val.jsonl", [{"prompt": "ab", "id": f"row {key}", "note": key}])
    cli("validate", "-o", "s.jsonl", "--data.chat_template_kwargs.api_key", key)
    assert key not in Path("s.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("_code")
def test_two_ranks_write_what_one_does(cli):
    Path("split.yaml").write_text("data: {val: null, val_split: 2, val_batch_size: 5}")
    survey = ["-c", "split.yaml", "--data.val", "train.jsonl", *map(str, SURVEY)]
    cli("validate", *survey)
    alone = lines()
    Path("new/s.jsonl").unlink()
    done = lit_rl("validate", "-c", "run.yaml", *survey, "--trainer.devices", "2")
    assert done.stdout.count("Wrote 6 prompts") == 1, done.stderr
    assert lines() == alone


OUTCOMES = [PromptOutcome(-31, [0.0, 1.0], "é", "math", 0.5, {"a": 0.5}, 3, 1, ["a"]), PromptOutcome(2**63 - 1, [])]


def test_a_file_reads_back_also_as_an_editor_saves_it():
    write_outcomes(path := Path("s.jsonl"), OUTCOMES)
    assert read_outcomes(path) == OUTCOMES
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read_outcomes(path) == OUTCOMES
    path.write_text(path.read_text().splitlines()[0])
    with pytest.warns(LitRLWarning, match="only 1 of the 2 prompts"):
        assert read_outcomes(path) == OUTCOMES[:1]


GOOD = '{"version": 1, "fingerprint": "-1f", "rewards": [0, 1]}\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "There is no file"),
        ("\n", "is empty"),
        (GOOD[:40], "line 1, is cut short"),
        (GOOD + GOOD[:9], "line 2, is cut short"),
        ('{"prompt": "ab"}', "another kind of file"),
        ("step,loss", "another kind of file"),
        (GOOD.replace("1,", "2,"), "format version 2"),
        (GOOD.replace("-1f", "xyz"), "'xyz' as its fingerprint"),
        (GOOD.replace("0, 1", "NaN"), "as its rewards"),
        (GOOD.replace("rewards", "scores"), "None as its rewards"),
    ],
)
def test_a_file_that_is_missing_cut_or_foreign_is_explained(text, message):
    if text:
        Path("s.jsonl").write_text(text)
    with pytest.raises(LitRLError, match=message):
        read_outcomes("s.jsonl")
