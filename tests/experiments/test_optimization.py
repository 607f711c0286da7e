"""OPTIMIZER, LR_SCHEDULE and FREEZE."""

import chex
import fiddle as fdl
import jax
import numpy as np
import optax
import pytest

import rebec
from rebec import Config, ConfigError, experiments
from rebec.core import memory
from rebec.experiments.optimization import NAMES
from rebec.pax import catalogue
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import resolve
from rebec.runs import settings
from rebec.trainer import optimizers, schedules
from rebec.trainer.program import Program
from support import SMALL, assert_close, captured_log, command, experiment, flat, restack, rows, small, small_flags

LAYER = "lm/transformer/x_layers_0"
FLAT_RATE = {"LEARNING_RATE": 0.1, "LR_SCHEDULE": "constant", "WARMUP_STEPS": 0}


def job_of(base=experiments.TinyLm, flags=None, **knobs):
    return resolve(experiment(base, **knobs), Overrides(flags or {})).job


def program_of(**knobs):
    job = job_of(**SMALL | knobs)
    return Program(job.task, job.abstract_mesh, job.sample_batch())


def noise(weights, seed):
    random = np.random.default_rng(seed)
    return {path: random.standard_normal(weight.shape, np.float32) for path, weight in weights.items()}


def change(learner, weights, params, grads):
    """What the first step adds to the weights."""

    def step(params, grads):
        return learner.update(weights, params, grads, learner.transformation(weights).init(params))[0]

    return jax.tree.map(np.subtract, jax.device_get(jax.jit(step)(params, grads)), params)


@pytest.fixture(scope="module")
def matrix():
    return {path: weight for path, weight in program_of().weights.items() if path.endswith("ffn_layer1/linear/w")}


@pytest.mark.parametrize("name", NAMES["OPTIMIZER"])
def test_every_named_optimizer_obeys_the_rate_and_the_decay(matrix, name):
    def changed(**knobs):
        learner = job_of(OPTIMIZER=name, **FLAT_RATE | knobs).task.train.learner
        return next(iter(change(learner, matrix, noise(matrix, 0), noise(matrix, 1)).values()))

    plain, (weight,), (grad,) = changed(WEIGHT_DECAY=None), noise(matrix, 0).values(), noise(matrix, 1).values()
    assert np.vdot(plain, grad) < 0
    decayed = changed(WEIGHT_DECAY=0.5, LEARNING_RATE=0.2)
    if name == "lamb":  # It rescales the sum of the two.
        assert np.vdot(decayed - 2 * plain, weight) < -1
    else:
        np.testing.assert_allclose(decayed, 2 * plain - 0.2 * 0.5 * weight, atol=1e-5)


def test_a_config_of_optax_gives_optaxs_steps_after_clipping_and_on_schedule(matrix):
    knobs = {"WEIGHT_DECAY": 0.3, "LEARNING_RATE": 0.1, "CLIP_GRADIENT_NORM_TO_VALUE": 2.0}
    knobs |= {"LR_SCHEDULE": Config(optax.linear_schedule, 1.0, 0.0, 4), "OPTIMIZER": Config(optax.adamw, eps=0.1)}
    learner = job_of(**knobs).task.train.learner
    reference = optax.adamw(optax.linear_schedule(0.1, 0.0, 4), eps=0.1, weight_decay=0.3)
    reference = optax.chain(optax.clip_by_global_norm(2.0), reference)
    params = expected = noise(matrix, 0)
    state, expected_state = learner.transformation(matrix).init(params), reference.init(params)
    update, expected_update = jax.jit(lambda *args: learner.update(matrix, *args)), jax.jit(reference.update)
    for seed in (1, 2, 3):
        params, state, _ = update(params, noise(matrix, seed), state)
        updates, expected_state = expected_update(noise(matrix, seed), expected_state, expected)
        expected = optax.apply_updates(expected, updates)
    assert_close(params, expected, atol=1e-6)


def test_the_later_of_a_knob_and_a_configs_own_value_wins():
    def rate(base, flags=None, **knobs):
        return job_of(base, flags, **knobs).task.train.learner.optimizer.learning_rate

    lion = fdl.Config(optax.lion, learning_rate=0.2)
    assert rate(type(experiment(LEARNING_RATE=0.1)), OPTIMIZER=lion) == 0.2
    assert rate(type(experiment(OPTIMIZER=lion)), LEARNING_RATE=0.1) == 0.1
    assert rate(experiments.TinyLm, {"LEARNING_RATE": "0.3"}, OPTIMIZER=optimizers.Adam.config(learning_rate=1)) == 0.3
    assert lion == fdl.Config(optax.lion, learning_rate=0.2)


def test_a_configs_own_schedule_wins_over_earlier_knobs():
    class OwnTask(type(experiment(LR_SCHEDULE="linear"))):
        OPTIMIZER = optimizers.Adam.config(lr_schedule=schedules.LinearRampupConstant.config(warmup_steps=4000))

        def task(self):
            return super().task()

    def schedule(flags):
        config = job_of(OwnTask, flags).task_config.train.learner.optimizer.lr_schedule
        return config.cls, config.warmup_steps

    assert schedule({}) == (schedules.LinearRampupConstant, 4000)
    assert schedule({"WARMUP_STEPS": "7"}) == (schedules.LinearRampupConstant, 7)
    assert schedule({"LR_SCHEDULE": "cosine", "WARMUP_STEPS": "7"}) == (schedules.LinearRampupCosineDecay, 7)


def test_the_knobs_reach_a_pax_file_and_leave_it_its_own():
    class Replaces(experiments.TransformerLmSpmdAdafactor):
        LR_SCHEDULE = "its_own"

        def task(self):
            task = super().task()
            experiments.set_default_adam(task, 0.5, 0.25, warmup_steps=len(self.LR_SCHEDULE), decay_start=8)
            return task

    flags = {"OPTIMIZER": "lion", "train.learner.optimizer.rule.b1": "0.8", "GRAD_ACCUM_STEPS": "2", "FREEZE": "bias"}
    train = job_of(Replaces, flags).task.train
    lion = train.learner.optimizer
    assert (lion.rule.cls, lion.rule.b1, lion.learning_rate, lion.weight_decay) == (optax.lion, 0.8, 0.5, 0.25)
    assert (lion.lr_schedule.warmup_steps, train.grad_accum_steps, train.freeze) == (7, 2, "bias")
    c4 = job_of(catalogue.TransformerLmSpmdAdam, NUM_HEADS=8, LR_SCHEDULE="linear_rampup_cosine_decay")
    assert c4.task.train.learner.optimizer.lr_schedule.decay_end == 300_000


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"OPTIMIZER": "adamm"}, "OPTIMIZER='adamm' must be one of adam, "),
        ({"OPTIMIZER": optax.adam(1e-3)}, "a config such as rebec.Config(optax.lion"),
        ({"OPTIMIZER": Config(optax.scale_by_adam)}, "scale_by_adam takes no learning_rate"),
        ({"OPTIMIZER": Config(optax.lbfgs)}, "lbfgs cannot make an update from the gradients and the weights alone"),
        ({"OPTIMIZER": Config(optax.noisy_sgd, key=0)}, "keeps a random key"),
        ({"OPTIMIZER": Config(optax.sgd, optax.constant_schedule(1))}, "A schedule goes in LR_SCHEDULE"),
        ({"OPTIMIZER": Config(optax.sgd, 1), "LEARNING_RATE": 2}, "both LEARNING_RATE and the learning_rate"),
        ({"LR_SCHEDULE": "cos"}, "LR_SCHEDULE='cos' must be one of cosine, "),
        ({"FREEZE": ["softmax", "sofmax"]}, "'sofmax' in FREEZE is found in no weight's path"),
        ({"FREEZE": "*softmax"}, "is not a regular expression"),
        ({"FREEZE": "lm"}, "no weight to train"),
        ({"FREEZE": "x_layers_1", "NUM_LAYERS": 2, "USE_REPEATED_LAYER": True}, "only some of the layers"),
    ],
)
def test_refusals(knobs, message):
    with pytest.raises(ConfigError) as refusal:
        program_of(**knobs)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("knobs", "factors"),
    [
        ({"LR_SCHEDULE": "cosine"}, [0.5, 1, 0.55, 0.1]),
        ({"LR_SCHEDULE": "cosine", "DECAY_END": 10}, [0.5, 1, 0.1, 0.1]),
        ({"LR_SCHEDULE": "cosine", "NUM_TRAIN_STEPS": 3}, [0.5, 1, 0.1, 0.1]),
        ({"LR_SCHEDULE": "linear"}, [0.5, 1, 0.5, 0]),
        ({"LR_SCHEDULE": "exponential"}, [0.5, 1, 0.1**0.5, 0.1]),
        ({"LR_SCHEDULE": "constant"}, [0.5, 1, 1, 1]),
        ({"LR_SCHEDULE": schedules.LinearRampupSqrtDecay.config()}, [0.5, 0.8**0.5, 0.4**0.5, (4 / 15) ** 0.5]),
    ],
)
def test_schedules(knobs, factors):
    with captured_log() as log:
        train = job_of(**{"WARMUP_STEPS": 4, "NUM_TRAIN_STEPS": 15, "LEARNING_RATE": 1} | knobs).task.train
    assert [train.learner.optimizer.get_learning_rate(step) for step in (2, 5, 10, 15)] == pytest.approx(factors)
    assert "DECAY_END" not in log.getvalue() and "WARMUP_STEPS" not in log.getvalue()


def test_another_length_is_another_run_only_if_the_schedule_follows_it():
    before = job_of(LR_SCHEDULE="cosine", NUM_TRAIN_STEPS=100).settings()
    changes = settings.material_changes(before, job_of(LR_SCHEDULE="cosine", NUM_TRAIN_STEPS=200).settings())
    assert changes == [("train.learner.optimizer.lr_schedule.decay_end", 100, 200)]
    pinned = job_of(LR_SCHEDULE="cosine", NUM_TRAIN_STEPS=200, DECAY_END=100)
    assert not settings.material_changes(before, pinned.settings())


def test_muon_orthogonalises_the_right_matrices_and_leaves_the_rest_to_adam():
    program = program_of(OPTIMIZER="muon", WEIGHT_DECAY=0, TRAINABLE_POSITION_EMB=True, **FLAT_RATE)
    grads = noise(program.weights, 1)
    changes = change(program.learner, program.weights, noise(program.weights, 0), grads)
    matrices = {
        f"{LAYER}/self_attention/combined_qkv/w": (3, 16, 16),
        f"{LAYER}/self_attention/post/w": (1, 16, 16),
        f"{LAYER}/ff_layer/ffn_layer1/linear/w": (1, 16, 32),
        f"{LAYER}/ff_layer/ffn_layer2/linear/w": (1, 32, 16),
    }
    for path, shape in matrices.items():
        left, _, right = np.linalg.svd(grads[path].reshape(shape), full_matrices=False)
        orthogonal = -0.1 * 0.2 * max(shape) ** 0.5 * left @ right
        assert np.linalg.norm(changes[path].reshape(shape) - orthogonal) < 0.3 * np.linalg.norm(orthogonal), path
    for path in changes.keys() - matrices:  # Adam's first step has one size, whatever the gradient's.
        sizes = (-changes[path] * np.sign(grads[path]))[np.abs(grads[path]) > 0.1]
        np.testing.assert_allclose(sizes, sizes.mean(), rtol=1e-3, err_msg=path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", "lamb"])
def test_stacked_layers_change_as_unrolled_ones_do(name):
    knobs = FLAT_RATE | {"OPTIMIZER": name, "NUM_LAYERS": 2}
    unrolled, stacked = program_of(**knobs), program_of(**knobs, USE_REPEATED_LAYER=True)
    arrays = noise(unrolled.weights, 0), noise(unrolled.weights, 1)
    changes = change(stacked.learner, stacked.weights, *(restack(x, stacked.weights) for x in arrays))
    expected = change(unrolled.learner, unrolled.weights, *arrays)
    assert_close(restack(changes, unrolled.weights), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["muon", "lion"])
def test_the_state_is_split_like_the_weights(name):
    def size(shape):
        program = program_of(OPTIMIZER=name, MODEL_DIMS=512, HIDDEN_DIMS=2048, ICI_MESH_SHAPE=shape)
        return memory.bytes_per_device(program.abstract_state.optimizer)

    assert size([1, 1, 1]) / size([1, 2, 4]) > 7


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["muon", Config(optax.lion, b1=0.8)], ids=["muon", "lion"])
def test_resuming_on_a_mesh_gives_the_same_bits(text_file, optimizer):
    knobs = {"OPTIMIZER": optimizer, "LR_SCHEDULE": "cosine", "ICI_MESH_SHAPE": [1, 2, 1], "EVAL_INTERVAL_STEPS": 0}
    straight = rebec.train(small(text_file, **knobs), "straight")
    rebec.train(small(text_file, **knobs), "stopped", stop_after=3)
    chex.assert_trees_all_equal(rebec.train(small(text_file, **knobs), "stopped").state, straight.state)
    assert straight.metrics["loss"] < rows("straight")[0]["loss"]


def test_frozen_weights_have_neither_gradient_nor_state():
    program = program_of(FREEZE=["softmax", "x_layers_[01]/ff_layer"], NUM_LAYERS=2, USE_REPEATED_LAYER=True)
    grads, _, _ = jax.eval_shape(program.gradients, program.abstract_state, program.abstract_batch)
    assert set(grads) == {path for path in program.weights if "softmax" not in path and "ff_layer" not in path}
    state = str(jax.tree.structure(program.abstract_state.optimizer))
    assert {path for path in program.weights if path in state} == set(grads)


@pytest.mark.slow
def test_frozen_weights_keep_their_bits_and_each_evaluation_set_is_scored(text_file, tmp_path):
    (tmp_path / "other.txt").write_text("Something else entirely. " * 20)
    sets = {"same": str(text_file), "other": "other.txt"}
    flags = small_flags(text_file, FREEZE="softmax", WEIGHT_DECAY=0.5, CHECKPOINT_EVERY_N_STEPS=1, EVAL_DATA=sets)
    assert command(*flags, "--job_log_dir=run").status == 0
    first, last = (flat(rebec.load("run", step=step)[1]) for step in (1, 6))
    assert {path for path in first if np.array_equal(first[path], last[path])} == {p for p in first if "softmax" in p}
    scored, row = command("eval", "--job_log_dir=run", "--json").json["sets"], rows("run")[-1]
    assert scored["other"]["loss"] == pytest.approx(row["eval/other/avg_xent"], rel=1e-5)
    assert scored["same"]["tokens"] > 4000 and row["eval/same/avg_xent"] != row["eval/other/avg_xent"]


def steps_of(job):
    schedule = job.task.train.learner.optimizer.lr_schedule
    return schedule.warmup_steps, schedule.decay_end


class EditsItsSchedule(experiments.Llama):
    def task(self):
        task = super().task()
        task.train.learner.optimizer.lr_schedule.decay_end = 20_000  # The class's own number, but now the user's.
        return task


@pytest.mark.parametrize(
    ("base", "flags", "steps"),
    [
        (experiments.Llama, {}, (700, 20_000)),
        (experiments.Llama, {"NUM_TRAIN_STEPS": "175"}, (17, 175)),
        (experiments.Llama, {"NUM_TRAIN_STEPS": "100000"}, (700, 100_000)),
        (experiments.Llama, {"train.num_train_steps": "2000"}, (200, 2000)),
        (experiments.Llama, {"NUM_TRAIN_STEPS": "2000", "WARMUP_STEPS": "700"}, (700, 2000)),
        (experiments.Llama, {"NUM_TRAIN_STEPS": "2000", "DECAY_END": "500"}, (50, 500)),
        (experiments.Llama, {"NUM_TRAIN_STEPS": "90", "train.learner.optimizer.lr_schedule.decay_end": "99"}, (9, 99)),
        (experiments.Llama, {"NUM_TRAIN_STEPS": "175", "FIT_SCHEDULE": "False"}, (700, 20_000)),
        (EditsItsSchedule, {"NUM_TRAIN_STEPS": "175"}, (17, 20_000)),
        (experiments.TinyMlp, {"NUM_TRAIN_STEPS": "100", "LR_SCHEDULE": "cosine"}, (10, 100)),
        (experiments.Gpt3_1p3B, {}, (360, 248_000)),
        (experiments.TransformerLmPmapAdam, {"NUM_TRAIN_STEPS": "175"}, (4000, 300_000)),
    ],
)
def test_warm_up_and_decay_fit_the_run_unless_the_user_sets_them(base, flags, steps):
    assert steps_of(resolve(base(), Overrides(flags, mesh="1,1,1")).job) == steps


@pytest.mark.parametrize("base", [experiments.BertClassifier, experiments.ClassificationModelAdam])
def test_under_epochs_the_schedule_fits_the_data_and_a_single_step_learns(base):
    job = resolve(base(), Overrides({"NUM_EPOCHS": "1"}, mesh="1,1,1")).job
    assert steps_of(job.ending_by(200)) == (20, 200)
    optimizer = job.ending_by(1).task.train.learner.optimizer
    assert optimizer.get_learning_rate(0) == pytest.approx(optimizer.learning_rate)


def test_a_fitted_schedule_follows_a_longer_run_without_consent():
    before = job_of(NUM_TRAIN_STEPS=20, ICI_MESH_SHAPE=[1, 1, 1]).settings()
    assert not settings.material_changes(before, job_of(NUM_TRAIN_STEPS=40, ICI_MESH_SHAPE=[1, 1, 1]).settings())
    chosen = job_of(NUM_TRAIN_STEPS=40, DECAY_END=30, ICI_MESH_SHAPE=[1, 1, 1]).settings()
    assert settings.material_changes(before, chosen) == [("train.learner.optimizer.lr_schedule.decay_end", 20, 30)]


@pytest.mark.parametrize(
    ("base", "knobs"),
    [(experiments.Gpt2, {}), (experiments.Llama, {"OPTIMIZER": "adafactor", "USE_REPEATED_LAYER": True})],
)
def test_gpt2_and_llama_decay_neither_norms_nor_biases(base, knobs):
    job = job_of(base, **SMALL | FLAT_RATE | {"NUM_HEADS": 4, "VOCAB_SIZE": 264} | knobs)
    program = Program(job.task, job.abstract_mesh, job.sample_batch())
    params = noise(program.weights, 0)
    changes = change(program.learner, program.weights, params, jax.tree.map(np.zeros_like, params))
    expected = {path: x * (0 if path.endswith(("/b", "/bias", "/scale")) else -0.01) for path, x in params.items()}
    assert_close(changes, expected, atol=1e-6)
