"""What counts as a secret, and what does not."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from mcpyard.core.masking import Masker

FILL = "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6"
masker = Masker(['the "known" one', "short"])


@pytest.mark.parametrize(
    "name",
    """password PGPASSWORD db_passwd pass pwd password2 password_confirmation apiKey API_KEY
    x-api-key apikey APIKey token access_token refreshTokens GITHUB_TOKEN client_secret secretKey
    AWS_SECRET_ACCESS_KEY privateKey Authorization Set-Cookie credentials connectionString
    SENTRY_DSN passphrase auth jwt otp cvv""".split(),  # noqa: SIM905
)
def test_a_secret_is_known_by_its_name(name):
    assert masker.value({"a": [{name: "hunter2"}]}) == {"a": [{name: "***"}]}
    assert masker.value({name: {"nested": 1234}}) == {name: "***"}
    assert masker.text(f"run {name}=hunter2 now") == f"run {name}=*** now"


@pytest.mark.parametrize(
    "name",
    """max_tokens maxTokens tokens token_count tokenizer pageToken next_token progressToken key
    sort_key keyword primaryKey author passenger bypass secretary secret_name secretId
    password_file token_type api_key_id design signal""".split(),  # noqa: SIM905
)
def test_a_name_that_only_resembles_one_is_left_alone(name):
    assert masker.value({name: "plain"}) == {name: "plain"}


@pytest.mark.parametrize(
    "secret",
    [
        *(f"{start}{FILL}" for start in ("mcpy_", "sk-ant-", "sk_live_", "ghp_", "github_pat_")),
        *(f"{start}{FILL}" for start in ("glpat-", "xoxb-", "xapp-", "AIza", "ya29.", "hf_")),
        *(f"{start}{FILL}" for start in ("npm_", "pypi-AgE", "whsec_", "rk_test_")),
        "AKIA" + FILL[:16].upper(),
        f"eyJ{FILL}.eyJ{FILL}.{FILL}",
        f"-----BEGIN RSA PRIVATE KEY-----\n{FILL}\n-----END RSA PRIVATE KEY-----",
        'the "known" one',
    ],
)
def test_a_secret_is_known_by_its_shape_wherever_it_stands(secret):
    assert masker.text(f"use {secret}, please") == "use ***, please"
    assert masker.value({"a": [secret], secret: None}) == {"a": ["***"], "***": None}


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("postgres://ann:hunter2@db/x", "postgres://ann:***@db/x"),
        ("redis://:p@ss@host:6379", "redis://:***@host:6379"),
        ("mysql://ann:a/b+c@db/x", "mysql://ann:***@db/x"),
        ("https://h/p?a=1&access_token=abc&b=2", "https://h/p?a=1&access_token=***&b=2"),
        ("curl -H 'Authorization: Basic YTpi' h", "curl -H 'Authorization: ***' h"),
        ("Cookie: a=1; b=2\nHost: h", "Cookie: ***\nHost: h"),
        (f"sent Bearer {FILL} to it", "sent Bearer *** to it"),
        ("curl -u ann:hunter2 h", "curl -u ann:*** h"),
        ("tool --password hunter2 --force", "tool --password *** --force"),
        ("export TOKEN='a b c'; ls", "export TOKEN='***'; ls"),
        (r'{"password": "a \" b", "n": 1}', '{"password": "***", "n": 1}'),
        (r'"{\"password\":\"a b\",\"n\":1}"', r'"{\"password\":\"***\",\"n\":1}"'),
        ("ALTER ROLE ann PASSWORD 'hunter2'", "ALTER ROLE ann PASSWORD '***'"),
        ("http://host:8080/@ann and a short risk-free password reset", None),
        ("git@example.com:a/b.git --token --verbose max_tokens=5", None),
    ],
)
def test_secrets_within_text(text, masked):
    assert masker.text(text) == (masked or text)


def test_a_name_may_stand_beside_its_secret_or_be_escaped():
    assert masker.value({"name": "API_KEY", "value": "x"})["value"] == "***"
    assert masker.value(["--token", "x", "--name", "y"]) == ["--token", "***", "--name", "y"]
    assert masker.json(Raw(rb'{"p\u0061ssword":' + b'\n"x"}')) == '{"password":"***"}'
    assert "hunter2" not in masker.json(Raw(rb'{"a":"\ud800","password":"hunter2"}'))


def test_a_long_member_neither_crowds_out_the_others_nor_shows_half_a_secret():
    for padding in range(440, 520, 7):
        value = {"text": "x" * padding + f" ghp_{FILL} " + "y" * 10**6, "path": "/etc/hosts"}
        masked = masker.value(value, 1000)
        assert masked["path"] == "/etc/hosts"
        assert "ghp_" not in masked["text"]
        assert masked["text"].endswith("more characters]")


@pytest.mark.parametrize("unit", ["a", "://a:", "eyJ", "token=", "-----BEGIN ", 'key="\\', "a-"])
def test_text_that_would_make_a_pattern_backtrack_gets_through(unit):
    assert masker.text(unit * 30_000 + " password=hunter2").count("hunter2") == 0


_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)


@settings(max_examples=25)
@given(_values)
def test_any_value_becomes_one_bounded_line_of_json(value):
    text = masker.json([value] * 300, 1000)
    assert "\n" not in text
    assert len(json.dumps(json.loads(text), ensure_ascii=False)) < 20_000


ORDINARY = [
    "Authorization: missing scope repo:write",
    "Authorization: required",
    "Invalid token: expired at 12:00",
    "Invalid token: expired.",
    "Cookie: banner was dismissed",
    "Bearer authentication is required",
    "password = get_password(user)",
    "password = args.password",
    "connect(user=user, password=password)",
    'token = os.environ["TOKEN"]',
    "secret = await vault.read()",
    "api_key = load_from_file",
    "def login(password: str, token: Optional[str] = None):",
    "if password == other or token != 3:",
    "UPDATE users SET password = ? WHERE id = ?",
    "export API_KEY=${API_KEY} TOKEN=$TOKEN SECRET=$(cat file) PASSWORD=<yours>",
    '{"apiKey": "${KEY}", "token": ""}',
    "docker run -u 1000:1000 image",
    "pip install sk-learn-compatible-estimators",
    "GIT_AUTHOR_NAME=Ada PWD=/srv/app SORT_KEY=created",
    "The password is too short, and the token has expired.",
]


@pytest.mark.parametrize("text", ORDINARY)
def test_prose_and_code_stay_whole(text):
    assert masker.text(text) == text
    assert masker.value({"content": text}) == {"content": text}


@pytest.mark.parametrize(
    "text",
    [
        "password: swordfish",
        "password: swordfish user: ann",
        "password = swordfish",
        "Invalid token: sw0rdfish was refused",
        "Authorization: swordfish-0123",
        'password = "swordfish" + salt',
        "OPENAI_KEY=swordfish GITHUB_PAT=swordfish",
    ],
)
def test_a_value_among_words_is_still_masked(text):
    assert "rdfish" not in masker.text(text)


def test_of_millions_of_values_only_the_start_is_read():
    rows = [{"n": 1, "password": "hunter2"}] * 50_000
    masked = masker.value({"rows": rows, "table": "people"}, 1000)
    assert masked["table"] == "people"
    assert masked["rows"]["start"][0] == {"n": 1, "password": "***"}
