"""A run of release 1.0.0 keeps each source's place, and never changes its tokens silently."""

import ast
import json
import shutil
from pathlib import Path

import grain
import pytest
from stored_runs import copy_of, edit, files, flags, resume

import rebec
from rebec import experiments
from rebec.data import places, tokenizers
from rebec.runs import migrations
from rebec.weights import checkpoints
from support import command, rows

EVALUATE = "--fdl.EVAL_INTERVAL_STEPS=3"


def test_each_source_carries_on_from_where_grain_s_mixer_left_it():
    weights = {"/old/a.txt": 1.0, "/old/b.txt": 1.009, "/old/c.txt": 0.37, "/old/d.txt": 5.0}
    shares = [weight / sum(weights.values()) for weight in weights.values()]
    old = grain.MapDataset.mix([grain.MapDataset.source([name]).repeat() for name in weights], shares)
    served = [old[row] for row in range(1234)]
    sources = [places.Source(name, f"/new/{name}.txt", ord(name), (), False) for name in "dbeca"]
    start = {"step": 0, "tokenizer": {"fingerprint": ""}, "paths": {}}
    state, _ = migrations.migrate_position("1234", 5, [start], {"train_input.paths": weights}, {}, sources)
    earlier = [places.Place(*place) for place in state["places"]]
    assert places.slots(sources, earlier) == [3, 1, 4, 2, 0]
    assert [place.rows for place in earlier] == [served.count(name) for name in weights]


@pytest.mark.slow
def test_a_stored_mixture_takes_new_weights_and_keeps_its_held_out_data(monkeypatch):
    run = copy_of("Mixture", monkeypatch)
    weights = "--fdl.TRAIN_DATA={'sums.txt': 1, 'sums.jsonl': 1}"
    refusal = resume(run, weights)
    assert refusal.status == 2 and "carries on from its own place" in refusal.err and "1.0.0" not in refusal.err
    for rollback in ([], ["--restore_checkpoint_step=3"]):
        outcome = resume(run, weights, EVALUATE, "--allow_config_change", *rollback)
        assert outcome.status == 0 and "Resuming from step 3" in outcome.err, outcome.err
        (position,) = checkpoints.saved(run / "checkpoints")[-1].progress().input_positions
        assert [place[-1] for place in ast.literal_eval(position)["places"]] == [9 + 6, 3 + 6]
        assert "eval_loss" in rows(run)[-1]


@pytest.mark.slow
def test_a_stored_run_takes_new_sources_and_scores_each(monkeypatch):
    run = copy_of("Adafactor", monkeypatch)
    data = {"sums.jsonl": 1, "sums.txt": 1}
    outcome = resume(run, EVALUATE, f"--fdl.TRAIN_DATA={data}", "--allow_config_change")
    assert outcome.status == 0 and "repeat" not in outcome.err and "1.0.0" not in outcome.err, outcome.err
    (position,) = checkpoints.saved(run / "checkpoints")[-1].progress().input_positions
    assert [place[-1] for place in ast.literal_eval(position)["places"]] == [12 + 6, 6]
    assert {f"eval/held_out/{name}/loss" for name in data} <= rows(run)[-1].keys()

    Path("new.txt").write_text("Other words. " * 100)
    grown = resume(run, f"--fdl.TRAIN_DATA={data | {'new.txt': 1}}")
    assert grown.status == 2 and "without evaluation" not in grown.err
    Path("sums.txt").write_text(Path("sums.txt").read_text()[:-50])  # Its end is now text that was trained on.
    assert "without evaluation" in resume(run, f"--fdl.TRAIN_DATA={data}").err


def add_token(run, text):
    """Lists a token only in the tokenizer's settings, where 1.0.0 passed over it, and Transformers does not."""
    added = json.dumps({"75": {"content": text, "special": False, "normalized": False}})
    edit(run / "experiment/tokenizer/tokenizer_config.json", "{", f'{{"added_tokens_decoder": {added},')


@pytest.mark.slow
def test_a_tokenizer_that_is_now_read_otherwise_asks_nothing_if_the_data_gives_the_same_tokens(monkeypatch):
    run = copy_of("Examples", monkeypatch)
    add_token(run, "<tool>")
    outcome = resume(run, EVALUATE)
    assert outcome.status == 0 and "Warning" not in outcome.err, outcome.err
    stored_losses = json.loads(Path("losses.json").read_text())["Examples"]
    assert [row["loss"] for row in rows(run)] == pytest.approx(stored_losses, rel=1e-4)
    assert "eval_loss" in rows(run)[-1]


def test_other_tokens_for_a_stored_run_s_data_need_consent(monkeypatch):
    run = copy_of("Examples", monkeypatch)
    add_token(run, "plus 1")
    before, refusal = files(run), resume(run)
    assert refusal.status == 2 and files(run) == before
    assert "this release gives other tokens" in refusal.err.partition("--allow_config_change")[0], refusal.err


@pytest.mark.slow
def test_with_consent_a_stored_run_carries_on_from_its_place_in_the_new_tokens(monkeypatch):
    run = copy_of("Examples", monkeypatch)
    add_token(run, "plus 1")
    outcome = resume(run, EVALUATE, "--allow_config_change")
    assert outcome.status == 0 and "this release gives other tokens" in outcome.err, outcome.err
    (position,) = checkpoints.saved(run / "checkpoints")[-1].progress().input_positions
    assert [place[-1] for place in ast.literal_eval(position)["places"]] == [6 * 4]
    assert "eval_loss" not in rows(run)[-1]  # What was held out cannot be told from what was trained on.
    again = resume(run, "--fdl.NUM_TRAIN_STEPS=7")
    assert again.status == 0 and "other tokens for" not in again.err


@pytest.mark.slow
def test_a_stored_run_keeps_the_ids_of_its_tokenizer_json_whatever_its_class(monkeypatch):
    run = copy_of("Examples", monkeypatch)
    copy = run / "experiment/tokenizer"
    expected = rebec.load_tokenizer(run).prompt("1 PLUS 1").tolist()
    edit(copy / "tokenizer_config.json", "PreTrainedTokenizerFast", "BertTokenizer")
    (copy / "generation_config.json").write_text('{\n  "eos_token_id": 0\n}\n')
    shutil.copytree(copy, "original")
    assert tokenizers.load("original").prompt("1 PLUS 1").tolist() != expected

    assert rebec.load_tokenizer(run).prompt("1 PLUS 1").tolist() == expected
    assert command("eval", *flags(run), "--json").json["step"] == 3
    assert command("export", *flags(run), "--to=out", "--json").json["step"] == 3
    assert tokenizers.load("out/model.safetensors").prompt("1 PLUS 1").tolist() == expected
    fine_tune = rebec.resolve(experiments.TinyLm(INIT_FROM=run, EXTRA_TOKENS=["<tool>"]))
    assert tokenizers.load(fine_tune.train_input.tokenizer).prompt("1 PLUS 1").tolist() == expected

    for more in ([], ["--fdl.TOKENIZER=original", "--fdl.NUM_TRAIN_STEPS=7"]):
        outcome = resume(run, EVALUATE, *more)
        assert outcome.status == 0 and "Warning" not in outcome.err and "has changed" not in outcome.err, outcome.err
    stored_losses = json.loads(Path("losses.json").read_text())["Examples"]
    assert [row["loss"] for row in rows(run)[:6]] == pytest.approx(stored_losses, rel=1e-4)
    assert "eval_loss" in rows(run)[-1]
    assert rebec.load_tokenizer(run).prompt("1 PLUS 1").tolist() == expected
