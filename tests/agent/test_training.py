"""Agents under real Trainers."""

import json
import string
from pathlib import Path
from statistics import fmean

import pytest
import torch

from lit_rl import GRPO, PPO, EpisodeLimits, RLDataModule, Sampling
from lit_rl.callbacks import EpisodeLog
from lit_rl.cli import main
from lit_rl.envs import Agent
from lit_rl.samplers import VLLMServer
from tests.support.agents import PARENTS, Watched, rewriting
from tests.support.cli import write_config, write_rows
from tests.support.client import ask
from tests.support.engines import save_policy
from tests.support.naive import contexts_of
from tests.support.naive_learner import check
from tests.support.runs import TOKENIZER, make_trainer, simple_module, trace
from tests.support.stand_in import GENERATE, StandIn
from tests.support.templates import user
from tests.support.tiny import make_model, make_tokenizer, save_model

TWO_ROWS = [{"prompt": "ab"}, {"prompt": "cde f"}]


def counting(completions):
    return [sum(message["content"].count("c") for message in messages) / 4 for messages in completions]


@pytest.mark.parametrize(
    ("algorithm", "plain"),
    [(GRPO, False), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(PPO, False), (GRPO, True)])],
)
def test_a_rewritten_history_gives_the_update_of_a_naive_sum_over_its_calls(algorithm, plain):
    sampler, data = Watched(), RLDataModule(train=TWO_ROWS, batch_size=2)
    module = {"environment": Agent(rewriting), "rewards": counting, "sampler": sampler, "plain": plain, "group_size": 2}
    run = check(algorithm, data=data, module=module)

    assert run.logged("logprob_gap")[0] < 1e-5
    assert not sampler.held
    for episode in run.episodes:
        assert [step.parent for step in episode.steps] == PARENTS
        assert set(episode.rewards) == {"agent", "counting"}
        for read, step in contexts_of(episode):  # which the naive learner scores one at a time
            assert sampler.read[step.action_ids, step.logprobs] == read


def test_a_call_that_is_made_again_gets_other_draws():
    def voting(row, *api):
        return len({ask(*api, [user("a")])["content"] for _ in range(4)})

    module = simple_module(environment=Agent(voting), rewards=None, group_size=2)
    run = trace(module, RLDataModule(train=TWO_ROWS, batch_size=2))
    assert min(episode.score for episode in run.episodes) > 2


@pytest.mark.parametrize(("given", "totals"), [(True, [2, 0, 2, None]), (False, [0, 0, None, None])])
def test_an_episode_is_unscored_only_if_neither_the_agent_nor_a_reward_scores_it(given, totals):
    def agent(row, *api):
        ask(*api, [user("a")])
        return row["returns"]

    rows = [{"returns": returns, "gets": gets} for returns in (0.0, None) for gets in (2.0, None)]
    rewards, limits = {"given": lambda gets: gets} if given else None, EpisodeLimits(failure_reward=-1)
    module = simple_module(environment=Agent(agent), rewards=rewards, limits=limits, group_size=2)
    run = trace(module, RLDataModule(train=rows, batch_size=4, shuffle=False))
    assert [episode.total_reward for episode in run.episodes[::2]] == totals


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1])
def test_on_a_server_it_trains_validates_and_predicts(staleness, tmp_path):
    with StandIn(save_policy(tmp_path, num_hidden_layers=1)) as server:
        sampler, limits = VLLMServer(server.url), EpisodeLimits(max_open=3)
        module = GRPO(
            server.name,
            environment=Agent(rewriting),
            limits=limits,
            sampler=sampler,
            max_staleness=staleness,
            sampling=Sampling(4),
            group_size=2,
            lr=1e-2,
        )
        data = RLDataModule(train=TWO_ROWS, val=TWO_ROWS, test=TWO_ROWS, batch_size=2)
        run = trace(module, data, max_steps=3)
        assert run.trainer.callback_metrics["val/turns"] == len(PARENTS)
        predicted = [episode for batch in make_trainer().predict(module, data) for episode in batch]

    assert run.logged("logprob_gap")[0] < 1e-5
    assert not torch.equal(run.weights[0], run.weights[-1])
    assert (len(run.episodes), len(predicted)) == (12, 2)
    asked = {tuple(body["token_ids"]) for body in server.bodies(GENERATE)}
    for episode in [*run.episodes, *predicted]:
        assert [step.parent for step in episode.steps] == PARENTS
        assert {read for read, _ in contexts_of(episode)} <= asked


@pytest.mark.slow
@pytest.mark.usefixtures("command_line")
def test_from_yaml_with_validation_a_log_and_a_checkpoint(capsys):
    write_rows("rows.jsonl", TWO_ROWS)
    agent = {"class_path": "lit_rl.envs.Agent", "init_args": {"function": "tests.support.agents.rewriting"}}
    model = {"policy": save_model("policy", tokenizer=TOKENIZER), "environment": agent, "group_size": 2}
    data = {"train": "rows.jsonl", "val": "rows.jsonl", "batch_size": 1}
    trainer = {"max_steps": 1, "accelerator": "cpu", "precision": "32-true", "default_root_dir": "out"}
    write_config(model | {"sampling": {"max_new_tokens": 3}}, data=data, trainer=trainer)
    assert main(["fit", "-c", "run.yaml"]) == 0
    assert "validation at step 1: reward" in capsys.readouterr().out
    log = Path("out/episodes.jsonl")
    assert [turn.get("parent") for turn in json.loads(log.read_text().splitlines()[0])["turns"]] == PARENTS
    loaded = GRPO.load_from_checkpoint("out/checkpoints/last.ckpt", trusted=True)
    assert loaded.settings.environment.function is rewriting


def look_up(number: int) -> str:
    """Look a number up."""
    return "even" if number % 2 == 0 else "odd"


def with_the_openai_client(row, base_url, api_key):
    from openai import OpenAI

    parameters = {"type": "object", "properties": {"number": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": parameters}}]
    messages, found = [user(row["prompt"])], []
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(2):
            message = client.chat.completions.create(model="gpt", messages=messages, tools=tools).choices[0].message
            messages.append(message)
            for call in message.tool_calls or ():
                found.append(look_up(**json.loads(call.function.arguments)))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": found[-1]})
            if not message.tool_calls:
                break
    return found.count("even") - found.count("odd")


async def with_the_agents_sdk(row, base_url, api_key):
    import agents
    from openai import AsyncOpenAI

    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        model = agents.OpenAIChatCompletionsModel("gpt", client)
        agent = agents.Agent("finder", instructions="Find.", tools=[agents.function_tool(look_up)], model=model)
        try:
            if row["streams"]:
                run = agents.Runner.run_streamed(agent, row["prompt"], max_turns=2)
                async for _ in run.stream_events():
                    pass
            else:
                run = await agents.Runner.run(agent, row["prompt"], max_turns=2)
        except agents.MaxTurnsExceeded as error:
            run = error.run_data
    found = [item.output for item in run.new_items if isinstance(item, agents.ToolCallOutputItem)]
    return found.count("even") - found.count("odd")


@pytest.mark.slow
@pytest.mark.parametrize("function", [with_the_openai_client, with_the_agents_sdk])
def test_a_real_agent_learns_to_call_its_tool_well(function, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    agents.set_tracing_disabled(True)
    agents.set_trace_processors([])
    # Each is one token, so that a random model calls the tool. No text is tokenised as one, so only ids can keep them.
    calls = [f'<tool_call>{{"name":"look_up","arguments":{{"number":{number}}}}}</tool_call>' for number in range(60)]
    tokenizer = make_tokenizer([*string.printable[:97], *calls])
    module = GRPO(
        make_model("llama", tokenizer, max_position_embeddings=1024),
        tokenizer=tokenizer,
        environment=Agent(function),
        limits=EpisodeLimits(timeout=200),
        sampling=Sampling(max_new_tokens=2),
        group_size=8,
        lr=2e-2,
        seed=0,
    )
    rows = [{"prompt": "Go.", "streams": streams} for streams in (False, True)]
    run = trace(module, RLDataModule(train=rows, batch_size=2), EpisodeLog(), max_steps=10)

    assert not any(run.logged("environment_failures"))
    assert max(filter(None, run.logged("logprob_gap"))) < 1e-4
    assert fmean(run.logged("reward")[-2:]) > fmean(run.logged("reward")[:2]) + 1.5
    for streams in (False, True):
        later = [step for e in run.episodes if e.sample.metadata["streams"] == streams for step in e.steps[1:]]
        assert {(step.parent, step.observation[0]["role"]) for step in later} == {(None, "tool")}
