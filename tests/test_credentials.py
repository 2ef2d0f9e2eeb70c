import pytest

from lit_rl.credentials import HIDDEN, hide, is_credential, refer_to_environment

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
        ("animal", "monkey"),
        ("monkey", "yes"),
        ("data.train", "task-with-a-rather-long-name.jsonl"),
        ("url", "http://example.invalid:8000/v1?model=a"),
    ],
)
def test_other_settings_are_not_taken_for_them(name, value):
    assert not is_credential(name, value)


def test_a_key_from_the_environment_is_known_under_any_name(monkeypatch):
    settings = {"judges": [{"url": f"https://example.invalid/{KEY}/v1", "retries": 3}]}
    assert hide(settings) == settings
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    assert hide(settings) == {"judges": [{"url": HIDDEN, "retries": 3}]}


def test_only_what_came_from_a_variable_refers_to_it(monkeypatch):
    for name, value in {"JUDGE_API_KEY": KEY, "PW": "a.c", "SEED": "1", "USER": "me"}.items():
        monkeypatch.setenv(name, value)
    named = ["PW", "SEED", "NOT_SET"]
    assert refer_to_environment(f"Bearer {KEY}", named) == "Bearer ${oc.env:JUDGE_API_KEY}"
    assert refer_to_environment("https://me:a.c@abc/v1", named) == "https://me:${oc.env:PW}@abc/v1"
