"""The adapters, against the real packages."""

import json
import os
import pickle
import re
import socket
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from lit_rl import GRPO, EpisodeLimits, LitRLError, RLDataModule, Sampling, StopReason
from lit_rl.advantages import ReinforcePlusPlus
from lit_rl.chat import ChatFormat
from lit_rl.chat.parsing import read_text
from lit_rl.checkpoints.hparams import describe, revive
from lit_rl.envs import OpenEnv, ReasoningGym, StepResult, TextArena
from lit_rl.envs.adapters import opening
from lit_rl.envs.adapters.reasoning_gym import EVALUATING
from lit_rl.envs.pool import EnvironmentPool
from lit_rl.runtime.background import resolve
from lit_rl.types import Step
from tests.envs.calling import reset, step, wait_for
from tests.support.cli import lit_rl, write_config
from tests.support.runs import trace
from tests.support.templates import user
from tests.support.tiny import make_model, make_tokenizer, save_model

slow = pytest.mark.slow


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("prompt", "text", "messages"),
    [
        (None, "Go.", [user("Go.")]),
        ("Play.", "Go.", [user("Play.\n\nGo.")]),
        ([SYSTEM], "Go.", [SYSTEM, user("Go.")]),
        ([SYSTEM, user("Play.")], "", [SYSTEM, user("Play.")]),
    ],
)
def test_an_opening_follows_the_rows_prompt(prompt, text, messages):
    assert opening({"prompt": prompt}, text) == messages


@pytest.mark.parametrize("name", ["OpenEnv", "ReasoningGym", "TextArena"])
def test_an_untrusted_checkpoint_starts_no_adapter(name):
    with pytest.raises(LitRLError, match="runs code from outside lit_rl, or calls a server"):
        revive({"class_path": f"lit_rl.envs.{name}", "init_args": {}}, trusted=False)


def pool_of(factory, **limits):
    return EnvironmentPool(factory, EpisodeLimits(**limits), ChatFormat(make_tokenizer()))


def say(pool, *turns):
    steps = [Step(0, action=turn, message=read_text(turn, [])) for turn in turns]
    return list(step(pool, dict(enumerate(steps))).values())


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def train(environment, prompts=4, group_size=4, rewards=None, advantage=None, **limits):
    tokenizer = make_tokenizer()
    model = make_model("llama", tokenizer, max_position_embeddings=4096)
    settings = {"group_size": group_size, "sampling": Sampling(4), "limits": EpisodeLimits(**limits), "seed": 0}
    settings |= {"advantage": advantage} if advantage else {}
    module = GRPO(model, rewards=rewards, tokenizer=tokenizer, environment=environment, **settings)
    return trace(module, RLDataModule(train="seeds", batch_size=prompts))


def fit_from_yaml(folder, policy, environment, hash_seed, **limits):
    """The episodes that the command line logs."""
    module = {"policy": policy, "environment": environment, "limits": limits, "group_size": 3}
    trainer = {"max_steps": 2, "default_root_dir": folder, "accelerator": "cpu"}
    sections = {"seed_everything": 0, "data": {"train": "seeds", "batch_size": 2}, "trainer": trainer}
    write_config(module | {"sampling": {"max_new_tokens": 4}}, **sections)
    lit_rl("fit", "-c", "run.yaml", env={"PYTHONHASHSEED": hash_seed})
    (path,) = Path(folder).rglob("episodes.jsonl")
    (checkpoint,) = Path(folder).rglob("last.ckpt")
    return path.read_text(encoding="utf-8"), torch.load(checkpoint)["state_dict"]


@pytest.fixture(scope="module")
def server():
    quiet = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_DISABLE_TELEMETRY": "1", "FASTMCP_CHECK_FOR_UPDATES": "off"}
    command = [sys.executable, Path(__file__).with_name("openenv_server.py")]
    with subprocess.Popen(command, env=os.environ | quiet, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


@slow
@needs("openenv")
class TestOpenEnv:
    def test_256_episodes_share_8_sessions_and_a_reward_asks_each_for_its_state(self, server):
        async def steps(environments):
            return [(await each.state())["step_count"] for each in environments]

        episodes = train(OpenEnv(f"{server}/words"), 32, 8, steps, max_open=8).episodes
        assert len(episodes) == 256
        for episode in episodes:
            assert (episode.stop_reason, episode.rewards["steps"]) == (StopReason.DONE, 2)
            assert episode.prompt == [user(f"Game {episode.sample.metadata['seed']}, easy.")]
            assert [turn.reward for turn in episode.steps] == [len(turn.message["content"]) for turn in episode.steps]

    @pytest.mark.filterwarnings("ignore")
    def test_a_full_server_names_max_open(self, server, monkeypatch):
        monkeypatch.setattr("lit_rl.envs.adapters.openenv.FULL_SECONDS", 0.5)
        with pytest.raises(LitRLError, match=r"(?s)24 of 32 episodes.*Set limits\.max_open to 8"):
            train(OpenEnv(f"{server}/words"), 8, 4)

    def test_a_server_that_ignores_the_seed_is_refused_where_episodes_are_compared(self, server):
        with pytest.raises(LitRLError, match=r"ignores the seed.*Game \d.* and .*Game \d.*Have its reset take"):
            train(OpenEnv(f"{server}/unseeded"), 2, 2)
        assert len(train(OpenEnv(f"{server}/unseeded"), 2, 2, advantage=ReinforcePlusPlus()).episodes) == 4

    def test_text_is_the_action_without_its_reasoning(self, server):
        with pool_of(OpenEnv(f"{server}/words", reset_columns=["level"])) as pool:
            assert reset(pool, [({"level": "hard"}, 7)] * 3)[0].prompt == [user("Game 7, hard.")]
            fine, invalid, crashed = say(pool, "<think>hm</think>hello", "x" * 51, "crash")
            assert pool.environments[0].observations[0]["metadata"] == {"answer": "secret"}
        assert fine == StepResult("HELLO", 5.0)
        assert invalid == StepResult("Error: message: String should have at most 50 characters")
        assert "the game broke" in crashed.traceback

    def test_an_action_of_several_fields_is_a_tool(self, server):
        with pool_of(OpenEnv(f"{server}/board")) as pool:
            start, *_ = reset(pool, [({}, 0)] * 3)
            resolve(pool.environments[2].close())
            won, invalid, lost = say(pool, call("act", right=3, up=1), *[call("act", right=-1, up=1)] * 2)
        assert start.prompt == [user('{"x": 0, "y": 0}')]
        assert list(start.tools[0]["function"]["parameters"]["properties"]) == ["right", "up"]
        assert (won.observation[0]["content"], won.reward, won.done) == ('{"x": 3, "y": 1}', 1.0, True)
        assert "right: Input should be greater than or equal to 0" in invalid.observation[0]["content"]
        assert "ConnectionClosed" in lost.traceback

    def test_an_action_that_names_a_tool_of_its_own_is_no_mcp_call(self, server):
        with pool_of(OpenEnv(f"{server}/workshop")) as pool:
            reset(pool, [({}, 0)])
            (result,) = say(pool, call("act", tool_name="saw", target="plank"))
        assert result.observation[0]["content"] == "saw on plank"

    def test_an_mcp_environments_tools_are_the_policys(self, server):
        with pool_of(OpenEnv(f"{server}/calculator")) as pool:
            start, _, bare = reset(pool, [({"prompt": "Divide."}, 0)] * 2 + [({}, 0)])
            fine, failed = say(pool, call("divide", a=6, b=4), call("divide", a=6, b=0))
        assert (start.prompt, start.tools[0]["function"]["description"]) == ([user("Divide.")], "Divide two numbers.")
        assert fine.observation[0]["content"] == "1.5"
        assert re.match("Error: .*division by zero", failed.observation[0]["content"])
        assert "the row has no prompt" in bare.traceback

    @pytest.mark.parametrize(("observation", "text"), [("y", "2"), (lambda seen: f"at {seen['x']}", "at 1")])
    def test_actions_and_observations_may_be_the_users_own(self, server, observation, text):
        def action(text):
            return dict(zip(["right", "up"], text.split(), strict=True))

        with pool_of(OpenEnv(f"{server}/board", action, observation), own_process=True) as pool:
            reset(pool, [({}, 0)])
            assert say(pool, "1 2") == [StepResult(text, 0.0)]

    def test_mistakes_name_their_cure(self, server):
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            for environment, text in [
                (OpenEnv(f"http://127.0.0.1:{unused.getsockname()[1]}"), "No OpenEnv server answers"),
                (OpenEnv(f"{server}/board", observation="z"), "Name one of ['x', 'y']"),
                (OpenEnv(f"{server}/words", reset_columns=["level"]), "reset_columns names"),
            ]:
                with pool_of(environment) as pool:
                    assert text in reset(pool, [({}, 0)])[0].traceback
        with pytest.raises(LitRLError, match="must start with http"):
            OpenEnv("localhost:8000")

    def test_from_yaml(self, server, tmp_path):
        environment = {
            "class_path": "lit_rl.envs.OpenEnv",
            "init_args": {"url": f"{server}/words", "observation": "text"},
        }
        assert "easy." in fit_from_yaml("run", save_model(tmp_path / "policy"), environment, "1", max_open=2)[0]


# TextArena's other one-player games download word lists, ask a hosted model, or are broken (Klondike).
OFFLINE_GAMES = (
    "2048 Bandit Blackjack Countdown Crosswords Cryptarithm FifteenPuzzle FrozenLake GuessTheNumber LightsOut "
    "LogicPuzzle Mastermind Minesweeper PegJump RushHour Secretary Set Slitherlink Sokoban Sudoku ThreeCardMonte "
    "TowerOfHanoi"
)


@slow
@needs("textarena")
class TestTextArena:
    def test_a_run_repeats_exactly_and_a_group_meets_the_same_game(self, tmp_path):
        games = {"Sudoku-v0": {"clues": 70}, "2048-v0-3x3": None}
        environment = {"class_path": "lit_rl.envs.TextArena", "init_args": {"games": games}}
        policy = save_model(tmp_path / "policy", max_position_embeddings=4096)
        first, second = (fit_from_yaml(name, policy, environment, name, max_turns=2) for name in "12")
        assert first[0] == second[0]
        torch.testing.assert_close(first[1], second[1], rtol=0, atol=0)
        episodes = train(TextArena(games), max_turns=1).episodes
        assert len({episode.prompt_ids for episode in episodes}) == 4
        assert len({(episode.group, episode.prompt_ids) for episode in episodes}) == 4

    def test_the_draws_of_games_in_progress_are_those_of_each_game_alone(self):
        import textarena

        moves, alone = ["[up]", "[left]", "[down]", "[right]"] * 2, textarena.make("2048-v0")
        alone.reset(num_players=1, seed=5)
        with pool_of(pickle.loads(pickle.dumps(TextArena("2048-v0")))) as pool:  # as under ddp_spawn
            reset(pool, [({"seed": 5}, seed) for seed in range(4)])
            for move in moves:
                alone.step(move)
                assert len({result.observation for result in say(pool, *[move] * 4)}) == 1
            assert pool.environments[0].game.state.game_state == alone.state.game_state

    def test_the_choice_of_game_and_side_leaves_the_deal_fair(self):
        def matches(factory):
            for seed in range(600):
                (match := factory()).reset({}, seed)
                yield match, match.game.state.game_state

        mixed = TextArena({"GuessTheNumber-v0": {"max_number": 16}, "Mastermind-v0": None})
        assert {state["game_number"] for _, state in matches(mixed) if "game_number" in state} == set(range(1, 17))
        poker = TextArena("KuhnPoker-v0", lambda seen: "[check]")
        hands = Counter((match.player, state["player_cards"][match.player]) for match, state in matches(poker))
        assert list(hands.values()) == pytest.approx([100] * 6, abs=30)

    def test_only_news_is_shown_and_a_limit_gives_the_games_own_partial_credit(self):
        import textarena

        alone = textarena.make("GuessTheNumber-v0", max_turns=1)
        alone.reset(num_players=1, seed=5)
        target = alone.state.game_state["game_number"]
        assert not alone.step("[1]")[0]
        credit = alone._get_percentage_completion()
        with pool_of(TextArena("GuessTheNumber-v0")) as pool:
            reset(pool, [({}, 5)] * 2)
            wrong, right = say(pool, f"<think>[{target}]?</think>[1]", f"[{target}]")
            pool.reward_at_limit(0, StopReason.MAX_TURNS)
            assert wait_for(pool) == {0: credit}
        assert credit == 1 - (target - 1) / 19
        assert wrong == StepResult("The target number is higher.")
        assert (right.reward, right.done, "Congratulations" in right.observation) == (1, True, True)

    @pytest.mark.timeout(900)
    def test_every_game_that_needs_no_network_starts_the_same_for_a_seed_and_survives_nonsense(self):
        for name in OFFLINE_GAMES.split():
            with pool_of(TextArena(f"{name}-v0")) as pool:
                first, second = reset(pool, [({"seed": 3}, 1), ({"seed": 3}, 2)])
                assert first == second, name
                assert first.prompt, name
                pool.reward_at_limit(1, StopReason.MAX_TURNS)
                assert isinstance(wait_for(pool)[1], float | None), name
                for _ in range(3):
                    (result,) = say(pool, "nonsense")
                    assert isinstance(result, StepResult), (name, result)
                    if result.done:
                        break

    @pytest.mark.parametrize(("name", "heard"), [("KuhnPoker-v0", True), ("KuhnPoker-v0-train", False)])
    def test_an_opponents_words_are_hidden_where_the_game_hides_them(self, name, heard):
        match = TextArena(name, lambda seen: "My card is weak. [check]")()
        read = match.reset({}, 0)[0]["content"] + match.step("[check]").observation
        assert ("My card is weak" in read, f"Player {1 - match.player}, submitted move" in read) == (heard, True)

    def test_a_game_is_not_cut_short_by_default(self):
        assert EpisodeLimits().turns_for(TextArena("Sudoku-v0")) >= 81

    def test_an_opponent_takes_the_other_side(self):
        def lowest_free_cell(seen):
            return re.findall(r"Available Moves: '(\[\d\])'", seen)[-1]

        with pool_of(TextArena("TicTacToe-v0", lowest_free_cell)) as pool:
            reset(pool, [({}, seed) for seed in range(8)])
            assert {match.player for match in pool.environments} == {0, 1}
            firsts = [match.player == 0 for match in pool.environments]
            results = [say(pool, *[move] * 8) for move in ("[6]", "[7]")][-1]
            results = [
                r if r.done else step(pool, {p: Step(0, message={"content": "[8]"})})[p] for p, r in enumerate(results)
            ]
        assert [(result.done, result.reward) for result in results] == [(True, 1 if first else -1) for first in firsts]

    @pytest.mark.parametrize(
        ("games", "text"),
        [
            ("Sudoku", "Did you mean 'Sudoku-v0'"),
            ("TicTacToe-v0", "can't start with one player"),
            ({"Sudoku-v0": {"hints": 3}}, "hints"),
            ([], "games is empty"),
        ],
    )
    def test_mistakes_are_refused_at_once(self, games, text):
        with pytest.raises(LitRLError, match=text):
            TextArena(games)

    def test_an_opponent_that_cannot_travel_is_refused_at_once(self):
        with pytest.raises(LitRLError, match="pass a function that makes the agent"):
            TextArena("TicTacToe-v0", partial(print, threading.Lock()))

    def test_a_checkpoint_can_name_it(self):
        assert revive(describe(TextArena({"Sudoku-v0": {"clues": 70}})), trusted=True).games == {
            "Sudoku-v0": {"clues": 70}
        }


@slow
@needs("reasoning_gym")
class TestReasoningGym:
    def test_problems_and_scores_are_the_librarys(self):
        import reasoning_gym

        entry = reasoning_gym.create_dataset("prime_factorization", seed=9, size=1, max_value=500)[0]
        right = f"<answer>{entry['answer']}</answer>"
        environment = ReasoningGym({"prime_factorization": {"max_value": 500}})
        with pool_of(pickle.loads(pickle.dumps(environment))) as pool:  # as under ddp_spawn
            start, *_ = reset(pool, [({"seed": 9}, 0)] * 4)
            assert pool.environments[0].entry == entry
            results = say(pool, right, f"<think>{right}</think>", entry["answer"], "<answer>no number</answer>")
        assert ("<answer>" in start.prompt[0]["content"], start.prompt[1]) == (True, user(entry["question"]))
        assert [(result.reward, result.done) for result in results] == [(1, True), (0, True), (0, True), (0, True)]

    def test_the_tasks_that_need_consent_are_those_that_run_an_answer(self, monkeypatch):
        import reasoning_gym

        ran = set()
        monkeypatch.setattr(sys, "note_task", ran.add, raising=False)
        for name in reasoning_gym.factory.DATASETS.keys() - {"composite"}:
            dataset = reasoning_gym.create_dataset(name, seed=0, size=1)
            entry, code = dataset[0], f"__import__('sys').note_task('{name}')"
            for answer in (code, f"[{code}]", f"[[{code}]]"):
                with suppress(Exception):
                    dataset.score_answer(answer, entry)
        assert ran == EVALUATING

    def test_they_are_refused_without_it_also_in_a_composite(self):
        from reasoning_gym.composite import DatasetSpec

        for tasks in (["gcd", "countdown"], {"composite": {"datasets": [DatasetSpec("countdown", 1.0, {})]}}):
            with pytest.raises(LitRLError, match=r"answers to \['countdown'\] as Python.*set allow_eval"):
                ReasoningGym(tasks)
            assert ReasoningGym(tasks, allow_eval=True)().reset({}, 0)

    def test_an_answer_that_is_evaluated_for_ever_costs_its_episode_alone(self):
        with pool_of(ReasoningGym("spiral_matrix", system_prompt="", allow_eval=True), timeout=3) as pool:
            assert [message["role"] for message in reset(pool, [({}, 0)] * 2)[0].prompt] == ["user"]
            hung, wrong = say(pool, "<answer>9**9**9**9</answer>", "<answer>1</answer>")
        assert (hung.reason, wrong.done) == (StopReason.ENVIRONMENT_TIMEOUT, True)

    def test_from_yaml(self, tmp_path):
        environment = {"class_path": "lit_rl.envs.ReasoningGym", "init_args": {"tasks": ["leg_counting", "gcd"]}}
        policy = save_model(tmp_path / "policy", max_position_embeddings=4096)
        assert re.search("legs|GCD", fit_from_yaml("run", policy, environment, "1")[0])

    @pytest.mark.parametrize(
        ("tasks", "text"),
        [
            ("leg_count", "Did you mean 'leg_counting'"),
            ({"gcd": {"size": 3}}, "Remove"),
            ({"gcd": {"n": 3}}, "refuses"),
        ],
    )
    def test_mistakes_are_refused_at_once(self, tasks, text):
        with pytest.raises(LitRLError, match=text):
            ReasoningGym(tasks)
