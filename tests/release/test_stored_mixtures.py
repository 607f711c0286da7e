"""A run of release 1.0.0 keeps each source's place, and never changes its tokens silently."""

import ast

import grain
import pytest
from stored_runs import copy_of, edit, files, resume

from rebec.data import places
from rebec.runs import migrations
from rebec.weights import checkpoints
from support import rows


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
        outcome = resume(run, weights, "--allow_config_change", *rollback)
        assert outcome.status == 0 and "Resuming from step 3" in outcome.err, outcome.err
        (position,) = checkpoints.saved(run / "checkpoints")[-1].progress().input_positions
        assert [place[-1] for place in ast.literal_eval(position)["places"]] == [9 + 6, 3 + 6]
        assert "eval_loss" in rows(run)[-1]


def test_other_tokens_for_a_stored_run_s_data_need_consent(monkeypatch):
    run = copy_of("Examples", monkeypatch)
    edit(run / "config.json", '"train_input.fingerprint": "', '"train_input.fingerprint": "0')
    before, refusal = files(run), resume(run)
    assert refusal.status == 2 and "this release gives other tokens" in refusal.err, refusal.err
    assert "--allow_config_change" in refusal.err and files(run) == before
