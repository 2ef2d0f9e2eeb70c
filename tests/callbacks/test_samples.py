import html
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from lit_rl import LitRLError
from lit_rl.callbacks import SampleLog
from lit_rl.callbacks.samples import _code_block, _transcript
from tests.support.replay import make_episode, make_report, make_step, replay

MARKUP = "```\n# Title ![image](x.png) <img src=x.png> **bold** &lt;"
PROMPT = [{"role": "user", "content": "Hello \x1b[2J"}]
STEPS = (make_step(MARKUP, reward=0.5), make_step("bye", 1, observation="Again"))
REPORTS = [make_report([make_episode(prompt=PROMPT, steps=STEPS, score=1.0)] * 3, {"train/reward": 1.5})] * 4
TRANSCRIPT = (
    f"=== sample 0, reward 1.5, ended by done\n[user] Hello \\x1b[2J\n[policy, reward 0.5] {MARKUP}\n"
    "[environment] Again\n[policy] bye"
)


def rendered(markdown):
    """The text of each code block as TensorBoard renders it. There must be nothing else."""
    block = r"<pre><code>([^<]*)\n</code></pre>\s*"
    page = markdown_to_safe_html(markdown)
    assert re.fullmatch(f"(?:{block})+", page)
    return [html.unescape(text) for text in re.findall(block, page)]


def test_tensorboard_shows_episodes_as_literal_text(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    settings = {"logger": [logger, CSVLogger(tmp_path / "csv")], "limit_val_batches": 2, "val_check_interval": 4}
    replay(REPORTS, SampleLog(every_n_steps=3, episodes=2), **settings)

    events = EventAccumulator(logger.log_dir).Reload()
    train, val = (events.Tensors(f"samples/{stage}/text_summary") for stage in ("train", "val"))
    assert ([event.step for event in train], [event.step for event in val]) == ([1, 3], [0, 4])
    assert rendered(train[0].tensor_proto.string_val[0].decode()) == [TRANSCRIPT] * 2


def test_a_transcript_names_a_hint_and_a_failure():
    lines = _transcript(make_episode("ab", hint_ids=(5, 6), reward_failures={"correct": "returned nan"})).splitlines()
    assert lines[-2:] == [
        "[policy, its first 2 tokens given] ab",
        "[failure: the reward correct gave an invalid result] It returned nan",
    ]


@given(st.lists(st.sampled_from(["`", "```", "~~~", "\n", "<b>", "</code>", "<!--", "[a]: b", "|", "&amp;", "*"])))
def test_no_text_escapes_its_block(parts):
    text = "".join(["start", *parts, "end"])
    assert rendered(_code_block(text)) == [text]


@pytest.mark.slow
def test_mlflow_gets_metrics_and_samples(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    logger = MLFlowLogger(tracking_uri=f"file:{tmp_path / 'store'}")
    replay(REPORTS, SampleLog(episodes=1), logger=logger)

    assert [metric.step for metric in logger.experiment.get_metric_history(logger.run_id, "train/reward")] == [
        1,
        2,
        3,
        4,
    ]
    path = logger.experiment.download_artifacts(logger.run_id, "samples/train/000001.txt", str(tmp_path))
    assert Path(path).read_text() == TRANSCRIPT


@pytest.mark.parametrize("name", ["every_n_steps", "episodes"])
def test_zero_is_refused(name):
    with pytest.raises(LitRLError, match=name):
        SampleLog(**{name: 0})
