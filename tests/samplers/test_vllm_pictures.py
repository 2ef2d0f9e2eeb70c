"""Pictures on an engine: the stand-in, and the real vLLM as a server and in the process."""

import pytest

from lit_rl import LitRLError, RLDataModule, Sampling
from lit_rl.envs import StepResult
from lit_rl.samplers import VLLM, VLLMServer
from lit_rl.samplers.engines.engine import Engine
from tests.support import vision
from tests.support.cli import write_rows
from tests.support.engines import SMALL, real_server
from tests.support.runs import fit, make_module
from tests.support.stand_in import GENERATE, RENDER, StandIn

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore")]
TOKENIZER = vision.make_tokenizer()
PLACEHOLDER = TOKENIZER.convert_tokens_to_ids("<image>")
SETTINGS = {"size": {"longest_edge": 16}}  # one tile, where the saved processor makes five
WORDS = "abc " * 70  # over two of the prefix cache's blocks
ROWS = [*({"prompt": WORDS, "image": vision.make_image(seed)} for seed in range(2)), {"prompt": WORDS}]


def even_tokens(completion_ids):
    return [sum(token % 2 == 0 for token in ids) for ids in completion_ids]


class Slides:
    def reset(self, row, seed):
        self.turns = 0

    def step(self, text):
        self.turns += 1
        slide = [{"role": "user", "content": [{"type": "image", "image": vision.make_image(9, (16, 16))}]}]
        return StepResult(slide, len(set(text)), done=self.turns == 2)


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    return vision.save_model(tmp_path_factory.mktemp("policy"), max_position_embeddings=512, **sizes)


def run(policy, sampler, rows=ROWS, steps=2, **settings):
    settings = {"group_size": 2, "lr": 1e-2, "sampling": Sampling(3), "processor_kwargs": SETTINGS} | settings
    module = make_module(policy=policy, tokenizer=None, sampler=sampler, rewards=even_tokens, **settings)
    return fit(module, RLDataModule(rows, batch_size=len(rows), as_chat=True), max_steps=steps)


def assert_samples_what_it_scores(policy, sampler, monkeypatch, **settings):
    """Each first turn ends in a placeholder, as if it had been drawn, and a second picture follows that."""
    take = Engine._take

    def planting(engine, job, reply):
        if job.turn.request.sampling.max_new_tokens == 3 and not job.turn.request.context:
            reply.tokens[-1] = PLACEHOLDER
        return take(engine, job, reply)

    monkeypatch.setattr(Engine, "_take", planting)
    record = run(policy, sampler, environment=Slides, **settings)
    assert record.logged("grad_norm")[0] > 0  # so the second rollout needed new weights
    for rollout in record.rollouts:
        assert any(episode.steps[0].action_ids[-1] == PLACEHOLDER for episode in rollout.episodes)
        for index, episode in enumerate(rollout.episodes):
            first, second = episode.steps
            scored = rollout.select([index]).flat.logprobs.tolist()
            del scored[len(first.action_ids) - 1]
            assert [*first.logprobs[:-1], *second.logprobs] == pytest.approx(scored, abs=1e-4)


def test_the_stand_in_samples_what_the_trainer_scores_and_processes_each_picture_once(policy, monkeypatch):
    with StandIn(policy, **SETTINGS) as server:
        assert_samples_what_it_scores(policy, VLLMServer(server.url), monkeypatch)
    rendered = list(map(str, server.bodies(RENDER)))
    assert len(rendered) == len(set(rendered)) == 4 + 3  # the check's, and the run's


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["weights", "lora"])
def test_a_real_server_samples_what_the_trainer_scores(policy, lora, tmp_path, monkeypatch):
    data = {"train": str(tmp_path / "rows.jsonl")}
    write_rows(data["train"], [{"prompt": "a", "image": "a.png"}])
    vision.make_image().save(tmp_path / "a.png")
    with real_server(tmp_path, policy, data, processor_kwargs=SETTINGS, lora=lora) as url:
        with pytest.raises(LitRLError, match="processes a picture otherwise"):
            run(policy, VLLMServer(url), processor_kwargs=None, lora=lora)
        assert_samples_what_it_scores(policy, VLLMServer(url), monkeypatch, lora=lora)


@pytest.mark.slow
def test_an_engine_in_the_process_samples_what_the_trainer_scores(policy, monkeypatch):
    pytest.importorskip("vllm")
    assert_samples_what_it_scores(policy, VLLM(SMALL), monkeypatch)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "processes a picture otherwise than the trainer: it has 20 image tokens, and the trainer 4"),
        (SETTINGS | {"image_mean": [0.0] * 3}, "agrees with the trainer on text, but after a picture they differ"),
    ],
)
def test_a_server_that_processes_pictures_otherwise_is_caught_at_the_start(policy, settings, message):
    with StandIn(policy, **settings) as server, pytest.raises(LitRLError, match=message):
        run(policy, VLLMServer(server.url))
    assert max(len(body["token_ids"]) for body in server.bodies(GENERATE)) < len(WORDS)


def test_a_server_that_expands_placeholders_again_is_caught_at_the_start(policy):
    def expanding(path, body):
        if path == GENERATE and PLACEHOLDER in (ids := body["token_ids"]):
            ids[ids.index(PLACEHOLDER) : ids.index(PLACEHOLDER)] = [PLACEHOLDER] * 3

    with StandIn(policy, **SETTINGS) as server:
        server.fault = expanding
        with pytest.raises(LitRLError, match="after a picture they differ"):
            run(policy, VLLMServer(server.url))


def test_an_engine_is_told_of_pictures_that_the_data_does_not_have(policy):
    text = {"rows": [{"prompt": "a"}], "steps": 1, "environment": Slides}
    with StandIn(policy, **SETTINGS) as server:
        with pytest.raises(LitRLError, match="Set the sampler's images to true"):
            run(policy, VLLMServer(server.url), **text)
        assert run(policy, VLLMServer(server.url, images=True), **text).logged("logprob_gap")[0] < 1e-4
