"""What `lit-rl doctor` and `lit-rl serve` make of data with pictures."""

import os
import re
from pathlib import Path

import pytest

from lit_rl.cli import main
from lit_rl.cli.doctor.checks import Checks
from lit_rl.cli.doctor.task import data_findings
from lit_rl.cli.training import parse
from lit_rl.modules.sizing import Sizing
from tests.support import vision
from tests.support.cli import write_config, write_rows

pytestmark = [pytest.mark.usefixtures("command_line"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return vision.save_model(tmp_path_factory.mktemp("policy"))


def configure(policy, names, **model):
    for seed, name in enumerate(filter(None, names)):
        vision.make_image(seed, (64, 64 // (1 + seed))).save(name)
    write_rows("rows.jsonl", [{"prompt": "How many?", "image": name, "answer": "1"} for name in names])
    write_config({"policy": policy, "rewards": "lit_rl.rewards.last_number"} | model, data={"train": "rows.jsonl"})


def test_the_doctor_names_the_rows_of_broken_and_missing_pictures(seeing, monkeypatch, capsys):
    monkeypatch.setattr(Checks, "sections", lambda _: {})
    configure(seeing, ["a.jpg", "b.bmp", "c.jpg", None, "d.bmp"])
    for path in Path("b.bmp"), Path("d.bmp"):
        path.write_bytes(path.read_bytes()[:-40])  # Only decoding shows this.
    assert main(["doctor", "-c", "run.yaml", "--reward_rows=0"]) == 1
    output = capsys.readouterr().out
    assert "2 distinct pictures can be read, and take 21 to 34 tokens each" in output
    assert re.search(r"FAULT 2 rows would stop the run:\n.*line 2: .*broken.*\n.*line 5: .*broken", output)
    Path("c.jpg").unlink()
    assert main(["doctor", "-c", "run.yaml"]) == 1
    assert re.search(r"FAULT .*line 3: there is no picture 'c.jpg'", capsys.readouterr().out)


def test_memory_counts_image_tokens_and_the_tower_only_where_there_are_pictures(seeing):
    def sized(names):
        configure(seeing, names)
        cli = parse("doctor", "", ["-c", "run.yaml", "--data.as_chat=true"])
        list(data_findings(cli.model, cli.datamodule, cli.trainer))
        sizing = Sizing(cli.model.settings, cli.model.origins, cli.datamodule, cli.trainer, 1e10)
        return sizing, sizing.foresee(sizing.given)[0]

    (text, without), (sizing, needs) = sized([None]), sized(["a.png", "b.png"])
    model = vision.make_model().model
    assert needs.resident - without.resident == sum(
        weight.nbytes for part in (model.vision_model, model.connector) for weight in part.parameters()
    )
    assert (sizing.prompt - text.prompt, sizing.patches) == (34, 5 * 16)  # five tiles of 4 × 4
    assert needs.sampling - without.sampling == needs.update - without.update > 0
    assert needs.tower.features == 4 * model.config.text_config.hidden_size


def test_a_server_loads_its_tower_only_for_a_run_with_pictures(seeing, monkeypatch):
    started = []
    monkeypatch.setattr("shutil.which", lambda name: f"/bin/{name}")
    monkeypatch.setattr(os, "execve", lambda program, words, variables: started.append(words))
    told = {"sampler": {"class_path": "lit_rl.samplers.VLLMServer", "init_args": {"images": True}}}
    for names, settings in [(["a.png"], {}), ([None], {}), ([None], told)]:
        configure(seeing, names, processor_kwargs={"do_image_splitting": False}, **settings)
        main(["serve", "-c", "run.yaml"])
    assert ["--language-model-only" in words for words in started] == [False, True, False]
    assert '--mm-processor-kwargs={"do_image_splitting": false}' in started[0]
