import json

import pytest

from lit_rl import LitRLError
from lit_rl.credentials import HIDDEN, hide, is_credential, notice, redact
from lit_rl.errors import summarise
from lit_rl.runs.journal import without_keys

KEY = "made0up1for2this3test"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, "abc123") for name in ["api_key", "apiKey", "APIKEY", "hf_token", "client_secret", "token", "key"]],
        ("model.rewards.judge.init_args.api_keys.1", "abc123"),
        ("judge.extra_headers.X-Team", "abc123"),
        ("password", "john.smith"),
        ("token", "eyJhbGciOi.eyJzdWIi.SflKxwRJ"),
        ("token", "hvs.CA3SIJ7x9Qm2"),
        ("client", f"sk-{KEY}"),
        ("client", f"hf_{KEY}{KEY}"),
        ("greeting", f"Bearer {KEY}"),
        ("tracking_uri", "https://me:abc@example.invalid/runs"),
        ("url", "https://example.invalid/v1?model=a&API_KEY=abc"),
    ],
)
def test_credentials_are_known_by_name_or_by_looks(name, value):
    assert is_credential(name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.rewards.key_points", "my_rewards.key_points"),
        ("model.rewards.key_points.init_args.mode", "strict"),
        ("model.rewards.secret", "gsm8k.rewards.keeps_secret"),
        ("model.rewards.headers.class_path", "my_rewards.Headers"),
        ("model.sampling.stop", "</answer>"),
        ("model.tokenizer", "hf_tokenizers_of_mine/small"),
        ("model.sampling.max_new_tokens", 256),
        ("model.limits.max_tokens", "131072"),  # the report reads every value as text
        ("api_key", "null"),
        ("api_key", None),
        ("api_key", ""),
        ("think_token", "<think>"),
        ("stop_tokens.0", "END"),
        ("answer_key", "solution"),
        ("prompt_key", "question"),
        ("animal", "monkey"),
        ("monkey", "yes"),
        ("data.train", "task-with-a-rather-long-name.jsonl"),
        ("url", "http://example.invalid:8000/v1?model=a"),
        ("system_prompt", "Call login(password=password), with --token YOUR_TOKEN and eos_token=128009123"),
        ("system_prompt", "Write token=b64encode(name)"),
    ],
)
def test_other_settings_are_not_taken_for_them(name, value):
    assert not is_credential(name, value)


def test_a_key_from_the_environment_is_known_under_any_name(monkeypatch):
    settings = {"judges": [{"url": f"https://example.invalid/{KEY}/v1", "retries": 3}]}
    assert hide(settings) == settings
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    assert hide(settings) == {"judges": [{"url": HIDDEN, "retries": 3}]}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("api_key", KEY),
        ("headers.Authorization", f"Bearer {KEY}"),
        ("url", f"https://me:{KEY}@example.invalid"),
        ("url", f"https://example.invalid/v1?key={KEY}&model=a"),
        ("dsn", f"host=db password={KEY} user=me"),
        ("storage", f"Name=me;AccountKey={KEY};"),
        ("command", f"judge --api-key {KEY} --fast"),
        ("jwt", KEY),
    ],
)
def test_a_key_that_was_noticed_is_hidden_in_any_text(name, value):
    error = f"{'.' * 290} {KEY} was refused"
    assert redact(error) == error
    assert notice(name, value)
    assert redact({"a": [error, 1]}) == {"a": [error.replace(KEY, HIDDEN), 1]}
    assert KEY[:5] not in summarise(OSError(error)) + str(LitRLError(error))


def test_a_word_under_a_doubtful_name_stays_in_other_text():
    assert hide({"key": "solution", "prompt": "Give the solution."}) == {"key": HIDDEN, "prompt": "Give the solution."}


def test_a_key_is_hidden_as_a_url_json_or_repr_would_spell_it():
    notice("password", key := "s\u00e9same\\ /1")
    assert redact("GET /login/s%C3%A9same%5C%20%2F1") == f"GET /login/{HIDDEN}"
    assert redact(f"{json.dumps(key)} {key!r}") == f"\"{HIDDEN}\" '{HIDDEN}'"


def test_a_flag_in_a_list_of_arguments_names_the_key_after_it():
    assert hide(["--model", "small", "--api-key", KEY]) == ["--model", "small", "--api-key", HIDDEN]


def test_an_episode_keeps_what_only_looks_like_a_key_unless_users_code_said_it():
    example = "postgres://me:pw@db/app"
    turn = {"action": example, "observation": example}
    hidden = f"postgres://me:{HIDDEN}@db/app"
    assert without_keys({"prompt": example, "error": example, "turns": [turn]}) == {
        "prompt": example,
        "error": hidden,
        "turns": [{"action": example, "observation": hidden}],
    }


def test_a_key_that_the_policy_repeats_is_not_left_in_its_tokens():
    notice("api_key", KEY)
    tokens = {"id": [4, 5, 6], "text": ["Use ", KEY[:7], KEY[7:]], "entropy": [1, 2, 3]}
    (turn,) = without_keys({"turns": [{"action": f"Use {KEY}", "tokens": tokens}]})["turns"]
    assert turn["tokens"] == {"id": [None] * 3, "text": [f"Use {HIDDEN}", "", ""], "entropy": [1, 2, 3]}
