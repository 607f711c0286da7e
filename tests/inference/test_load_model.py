"""`rebec.load_model`, on each kind of source."""

import jax
import numpy as np
import pytest

import rebec
from rebec import ConfigError
from rebec.inference.decoder import Decoder, Rows, Shape
from rebec.inference.sampling import Sampler
from rebec.resolving.resolve import resolve
from support import command, experiment, small

PAIRS = [("12 times", " 12"), ("12 times", " 1"), ("", "1")]
KNOBS = {"NUM_TRAIN_STEPS": 4, "CHECKPOINT_EVERY_N_STEPS": 2, "EVAL_INTERVAL_STEPS": 0, "SUMMARY_INTERVAL_STEPS": 2}


@pytest.mark.slow
def test_live_weights_give_the_scores_of_their_checkpoint(text_file, compilations):
    models, scores, compiled = {}, {}, {}

    class Scoring(rebec.Callback):
        def on_save(self, run):
            compilations.clear()
            models[run.step] = rebec.load_model(run)
            scores[run.step] = models[run.step].score(PAIRS)
            compiled[run.step] = len(compilations)

    knobs = KNOBS | {"USE_REPEATED_LAYER": True, "CALLBACKS": [rebec.Config(Scoring)]}
    result = rebec.train(small(text_file, **knobs), "run")
    assert scores[2] != scores[4] == rebec.load_model(result).score(PAIRS) and compiled[2] and not compiled[4]
    assert rebec.load_model("run", step=2).score(PAIRS) == pytest.approx(scores[2], abs=1e-5)
    assert rebec.load_model("run/checkpoints/checkpoint_00000002").step == 2
    with pytest.raises(ConfigError, match="has trained on since step 2"):
        models[2].score(PAIRS)

    model = rebec.load_model("run", mesh=[2, 2, 2])
    ids = model.tokenizer.prompt("12 times 12")
    logprobs = jax.nn.log_softmax(model.logits(ids))[np.arange(len(ids) - 4, len(ids) - 1), ids[-3:]]
    assert logprobs.sum() == pytest.approx(scores[4][0], abs=1e-5)
    np.testing.assert_allclose(model.logits([ids, ids[:3]])[1], model.logits(np.array([ids, ids]))[1, :3], atol=1e-5)


@pytest.mark.slow
def test_the_compiled_loop_copies_neither_stacked_weights_nor_the_cache():
    sizes = {"NUM_LAYERS": 8, "MODEL_DIMS": 256, "HIDDEN_DIMS": 1024, "NUM_HEADS": 8, "USE_REPEATED_LAYER": True}
    job = resolve(experiment(**sizes, ICI_MESH_SHAPE=[1, 1, 1])).job
    bound = job.bound_model(job.sample_batch())
    decoder, shape = Decoder(bound, seed=0), Shape(slots=8, length=256)
    column, pairs = np.zeros(8, np.int32), np.zeros((8, 2), np.int32)
    arguments = Rows(column, column, column > 0, pairs, pairs), Sampler(np.ones(decoder.layout.num_logits, bool)), 1
    cache, variables = decoder.abstract_cache(shape), bound.variables(bound.abstract_weights)
    usage = decoder.program("write", shape).lower(cache, variables, *arguments).compile().memory_analysis()
    weights_size, cache_size = (sum(4 * x.size for x in jax.tree.leaves(tree)) for tree in (variables, cache))
    assert usage.alias_size_in_bytes == cache_size and usage.temp_size_in_bytes < weights_size / 3


@pytest.mark.slow
def test_an_open_model_is_never_the_run_that_began_from_it(text_file):
    sizes = {"NUM_LAYERS": 1, "MODEL_DIMS": 16, "HIDDEN_DIMS": 16, "NUM_HEADS": 2, "VOCAB_SIZE": 264}
    knobs = KNOBS | {"TRAIN_DATA": text_file, "MAX_SEQ_LEN": 16, "BATCH_SIZE": 8, "LEARNING_RATE": 0.01}
    first = rebec.train(experiment(rebec.experiments.Llama, **sizes, **knobs, FPROP_DTYPE="float32"), "first")
    assert command("export", "--job_log_dir=first", "--format=hf", "--to=open").status == 0
    assert command("--exp=hf:open", *(f"--fdl.{name}={value}" for name, value in knobs.items())).status == 0
    expected = rebec.load_model(first).score(PAIRS)
    for source in ("hf:open", "open"):
        assert rebec.load_model(source).score(PAIRS) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_a_run_on_raw_ids_with_a_notebooks_callback_continues_ids(monkeypatch):
    np.save("ids.npy", np.tile(np.arange(3, 9), 500))
    watcher = type("Watcher", (rebec.Callback,), {"__module__": "__main__"})
    knobs = KNOBS | {"NUM_TRAIN_STEPS": 2, "CALLBACKS": [rebec.Config(watcher)]}
    with monkeypatch.context() as notebook:
        notebook.setattr("__main__.Watcher", watcher, raising=False)
        rebec.train(small("ids.npy", **knobs), "run")
    model = rebec.load_model("run")
    (answer,) = model.generate([[3, 4]], max_tokens=3)
    assert (answer.text, answer.ids) == ("", model.logits([3, 4, *answer.ids])[1:-1].argmax(axis=-1).tolist())
    with pytest.raises(ConfigError, match="Nothing says what this model's ids stand for"):
        model.generate([[3, 4]], stop="a")


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [("absent", {}, "no run, no checkpoint"), ("hf:a/b", {"step": 3}, "has no steps"), (3, {}, "takes a run's folder")],
)
def test_a_wrong_source_is_refused(source, arguments, message):
    with pytest.raises(ConfigError, match=message):
        rebec.load_model(source, **arguments)
