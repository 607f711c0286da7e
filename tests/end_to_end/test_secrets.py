"""No credential and no data reaches a run, a report, an export or the terminal."""

import dataclasses
import functools
import json
import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import rebec
from rebec.core import redaction
from rebec.data import tokenizers
from rebec.runs import migrations, settings
from support import SMALL, command, small, small_flags

KNOBS = "".join(f"    {name} = {value}\n" for name, value in SMALL.items())
LEAKY = f"""
import os
import rebec

def notifier(address):
    return lambda *_: not address

class Lm(rebec.experiments.TinyLm):
{KNOBS}    HF_TOKEN = os.environ["PLACE"] + "-of-a-knob"
    WANDB_API_KEY = None

    def task(self):
        assert self.HF_TOKEN and self.WANDB_API_KEY != ""
        return super().task().set(early_stopping_fn=notifier(os.environ["PLACE"]), name="by " + self.HF_TOKEN)
"""


def everything_in(*paths):
    files = [file for path in map(Path, paths) for file in (path, *path.rglob("*")) if file.is_file()]
    return "".join(file.read_bytes().decode("latin-1") for file in files)


def test_no_credential_is_stored_or_printed(text_file, monkeypatch):
    monkeypatch.setenv("PLACE", "s3cr3t")
    Path("leaky.py").write_text(LEAKY)
    flags = ["--exp=leaky.py:Lm", f"--fdl.TRAIN_DATA={text_file}", "--fdl.WANDB_API_KEY=s3cr3t-of-a-flag"]
    outcomes = [
        command(*flags, "--job_log_dir=run"),
        command("show", *flags, "--graph=graph.dot"),
        command("show", "--job_log_dir=run", "--json"),
        command("diff", *flags, "--against=TinyLm"),
        command("report", "run", "--to=page.html"),
    ]
    assert [outcome.status for outcome in outcomes] == [0] * 5
    assert outcomes[2].json["knobs"]["HF_TOKEN"] == "<hidden>"
    assert "s3cr3t" not in str(outcomes) + everything_in("run", "graph.dot", "page.html")
    assert "already finished" in command("--job_log_dir=run").err


@pytest.mark.parametrize("flag", ["--fdl.TRAIN_DATA=", "--fdl.TOKENIZER=hf:", "--job_log_dir=", "--seed=", ""])
def test_an_error_does_not_repeat_a_urls_password(text_file, flag):
    outcome = command(*small_flags(text_file), f"{flag}https://me:hunter2@127.0.0.1:9/a")
    assert outcome.status == 2 and "hunter2" not in outcome.err and "me:<hidden>@" in outcome.err


def test_nor_does_an_error_in_python():
    with pytest.raises(rebec.ConfigError, match="me:<hidden>@"):
        rebec.train(small("a.txt"), "s3://me:hunter2@127.0.0.1:9/a")


@pytest.mark.parametrize(
    ("name", "value", "is_hidden"),
    [
        ("db.password", "x", True),
        ("apiKey", "x", True),
        ("SERVICE_TOKEN", "x7Kq2mVb9ZpL4sTd", True),
        ("POOL_TOKEN", "first_position", False),
        ("SIGNING_KEY", "0123456789abcdef0123", True),
        ("headers", {"Authorization": "Basic abc"}, True),
        ("url", "https://example.com/a?sig=abc&b=1", True),
        ("note", "use hf_" + "a" * 34, True),
        ("eos_token", "endoftext", False),
        ("IMAGE_TOKEN", "<image>", False),
        ("MAX_TOKEN", 5, False),
        ("cache_key", "shakespeare_v2_tokens", False),
        ("credentials", "account.json", False),
        ("TOKENIZER", "hf:owner/name@revision", False),
        ("DB_PASS", "opensesame", True),
        ("SMTP_PWD", "opensesame", True),
        ("STORE_PASS", "x7Kq2mVb9", True),
        ("PAD_TOKEN", "<|reserved_special_token_0|>", False),
        ("NUM_PASSES", "2", False),
        ("FORWARD_PASS", "fp8_e4m3", False),
        ("SECOND_PASS", "bfloat16", False),
        ("PWD", "/home/bob/x7Kq2mVb9ZpL4sTd", False),
        ("DATA_KEY", "gs://bucket/x7Kq2mVb9ZpL4sTd", False),
        ("AUTH", "oauth2", False),
        ("url", "http://h.invalid:8000/@bob", False),
    ],
)
def test_a_credential_is_told_from_the_tokens_and_keys_of_a_model(name, value, is_hidden):
    assert (settings.flatten(value, name) != {name: value}) == is_hidden


def test_each_credential_in_a_list_is_hidden_wherever_else_it_appears():
    redaction.learn({"API_KEY": ["first-1234-abcd", "second-1234-abcd"]})
    assert redaction.hide("first-1234-abcd, second-1234-abcd") == "<hidden>, <hidden>"


def test_a_credential_of_the_environment_is_hidden_under_any_name(monkeypatch):
    monkeypatch.setenv("HOOK", "https://example.com/abc")
    assert redaction.hide("POST https://example.com/abc failed") == "POST <hidden> failed"


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("AUTH", ["bob", "s3cr3t"], ["bob", "<hidden>"]),
        ("CONN", "Server=x;User Id=bob;Password=s3 cr3t;Port=1", "Server=x;User Id=bob;Password=<hidden>;Port=1"),
        ("CONN", "host=x password=s3cr3t port=1", "host=x password=<hidden> port=1"),
        ("BOT", "https://h.invalid/bot123456789:s3-cr3t/send", "https://h.invalid/bot123456789:<hidden>/send"),
        ("URL", "https://bob:s3/cr@3t@h.invalid/x", "https://bob:<hidden>@h.invalid/x"),
    ],
)
def test_only_the_credential_is_hidden_and_a_run_that_stored_it_resumes(name, value, shown):
    assert settings.flatten(value, name) == {name: shown} and redaction.is_in_flag(name, repr(value))
    assert not settings.material_changes({name: value}, {name: shown})
    assert settings.material_changes({name: value[1:]}, {name: shown})


def test_a_web_address_from_the_environment_is_a_checksum_and_other_places_are_shown(monkeypatch):
    def recorded(value):
        monkeypatch.setenv("PLACE", value)
        return settings.flatten(rebec.Config(Holder, content=value), "x")

    address = "https://h.invalid/services/s3cr3t"
    first, other = recorded(address), recorded(address + "2")
    assert first["x.content"].startswith("https://h.invalid/<text ") and "s3cr3t" not in str(first)
    assert settings.material_changes(first, other)
    assert not settings.material_changes(first, {"x": "Holder", "x.content": address})  # Now the variable is unset.
    for place in ("/data/corpus", "gs://bucket/corpus", "hf:owner/name", "https://h.invalid/train.jsonl"):
        assert recorded(place)["x.content"] == place


@dataclasses.dataclass
class Holder:
    content: object


HOLDERS = {
    "closure": lambda x: lambda: x,
    "partial": lambda x: functools.partial(print, x),
    "object": Holder,
    "bytes": str.encode,
    "records": lambda x: [{"text": x}] * 100,
    "texts": lambda x: np.array([x] * 200),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_what_a_value_holds_is_a_checksum_that_tells_it_from_others(hold):
    first, same, other = (settings.flatten(hold(text), "x") for text in ("private", "private", "another"))
    assert first == same != other and "private" not in json.dumps(first)


@pytest.mark.parametrize("kind", [np.array, jnp.array, np.ndarray.tolist])
def test_an_array_is_a_shape_and_a_checksum(kind):
    array = np.arange(6000, dtype=np.float32).reshape(2000, 3)
    first, other = (settings.flatten({"a": kind(x)}, "x")["x"]["a"] for x in (array, array + (array == 3000)))
    assert first.startswith("<array [2000, 3] ") and len(first) < 30 and first != other


def test_a_record_of_format_1_is_read_without_its_secrets_and_still_matches():
    array, text = np.linspace(0, 1, 300, dtype=np.float32), "it's private"
    now = {"a": array, "f": lambda: text, "o": Holder(text), "hf_token": text, "plain": "two words"}
    then = now | {"a": array.tolist(), "f": f"<lambda> {text!r} (code 0123abcd)", "o": repr(Holder(text))}
    read = migrations.migrate_config({"version": 1, "settings": then})["settings"]
    assert "private" not in json.dumps(read) and read["a"].startswith("<array")
    assert not settings.material_changes(
        {name: read[name] for name in now}, {name: settings.flatten(x, name)[name] for name, x in now.items()}
    )


def test_a_tokenizers_files_travel_without_the_token_that_fetched_them():
    Path("t").mkdir()
    for name, content in tokenizers.load("bytes").files.items():
        Path("t", name).write_bytes(content)
    clean = tokenizers.load("t")
    config = json.loads(clean.files["tokenizer_config.json"])
    given = {"use_auth_token": "opensesame", "token": "opensesame", "name_or_path": "https://a:opensesame@example.com"}
    Path("t/tokenizer_config.json").write_text(json.dumps(config | given))
    Path("t/generation_config.json").write_text(json.dumps({"top_k": 3} | given))
    loaded = tokenizers.load("t")
    assert b"opensesame" not in b"".join(loaded.files.values()) and loaded.fingerprint == clean.fingerprint
    assert json.loads(loaded.files["generation_config.json"]) == {"top_k": 3}


@pytest.mark.parametrize(
    ("flags", "mode", "is_private"),
    [([], 0o644, True), (["--cache_dir=c"], 0o600, True), (["--cache_dir=c"], 0o644, False)],
)
def test_a_cache_shows_nobody_a_private_corpus(flags, mode, is_private, monkeypatch, request):
    request.addfinalizer(functools.partial(os.umask, os.umask(0o022)))
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("c"))
    Path("c/rebec").mkdir(0o755, parents=True)  # As release 1.0.0 left it.
    Path("a.txt").write_text("word " * 100)
    Path("a.txt").chmod(mode)
    assert command("prepare", *small_flags("a.txt"), *flags).status == 0
    files = [file for file in Path("c").rglob("tokens/**/*") if file.is_file() and file.stat().st_size]
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600 if is_private else 0o644}
    assert flags or Path("c/rebec").stat().st_mode & 0o777 == 0o700


def test_a_password_that_is_a_plain_word_costs_a_run_no_path(monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "research")
    flags = {"TRAIN_DATA": "/data/research/a.txt"}
    assert redaction.without_credentials(flags) == redaction.hide_within(flags) == flags
