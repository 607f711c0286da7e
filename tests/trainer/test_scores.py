"""A score depends on the weights and the evaluation data alone."""

import numpy as np
import pytest
from data_files import text_input, write

import rebec
from rebec import experiments
from rebec.layers import context
from rebec.layers.stacks import innermost_stack
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import resolve
from rebec.trainer.scoring import Scorer
from rebec.weights.initial_values import initial_weights
from support import SMALL, experiment, nested, small

TEXT = "".join(f"{n} times {n % 7} is {n * (n % 7)}.\n" for n in range(20))


def scored(model, weights=None, mesh=None, **settings):
    job = resolve(model, Overrides({name: str(value) for name, value in settings.items()}, mesh)).job
    batches = list(job.reader(job.open_input(job.eval_inputs[0])).one_pass())
    bound = job.task.bind(job.mesh, batches[0])
    weights = initial_weights(bound, job.task.train.random_seed, weights and dict(weights))
    return Scorer(bound, job.task.train).score(weights, batches), weights


class Experts(experiments.TinyLm):
    FACTOR = 0.5

    def task(self):
        task = super().task()
        stack = innermost_stack(task.model.lm_tpl.stacked_transformer_tpl)
        stack.set(num_experts=4, moe_layers=[0], num_groups=2, unadjusted_expert_capacity_factor=self.FACTOR)
        experiments.maybe_setup_moe_params(stack)
        return task


def test_a_score_is_the_plain_cross_entropy_whatever_the_regularisers():
    file = write("a.txt", TEXT)
    softmax = {"model.lm_tpl.softmax_tpl.label_smoothing_prob": 0.5, "model.lm_tpl.softmax_tpl.z_loss_weight": 1}
    model = small(file, EVAL_DATA=file, EVAL_BATCHES=None)
    score, weights = scored(model, DROPOUT_PROB=0.3, **softmax)
    batch = text_input(file, batch_size=24, seq_len=16).get_next()
    plain = resolve(model).job.task.model
    logits = np.float64(plain.apply({"params": nested(weights)}, batch, method="compute_predictions").logits)
    nats = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, batch.labels[..., None], -1)[..., 0]
    assert score.loss == score.metrics["total_loss"] == pytest.approx(nats[batch.weights == 1].mean(), rel=1e-5)
    assert score.tokens == score.metrics["num_predictions"] == len(TEXT) + 1


def test_berts_masks_follow_neither_the_batches_nor_the_mesh_nor_the_seed():
    file = write("a.txt", TEXT)
    knobs = {"NUM_LAYERS": 1, "MODEL_DIMS": 16, "HIDDEN_DIMS": 32, "NUM_HEADS": 2, "MAX_SEQ_LEN": 16}
    model = experiment(experiments.TinyBert, TRAIN_DATA=file, EVAL_DATA=file, EVAL_BATCHES=None, **knobs)
    one, weights = scored(model, mesh="1,1,1", BATCH_SIZE=3)
    other, _ = scored(model, weights, mesh="1,2,1", BATCH_SIZE=8, GRAD_ACCUM_STEPS=2, SEED=5)
    assert other.metrics == pytest.approx(one.metrics, rel=1e-5)
    assert one.tokens / len(TEXT) == pytest.approx(0.15, abs=0.06)


def test_experts_drop_nothing_for_a_score():
    file = write("a.txt", TEXT)
    knobs = SMALL | {"TRAIN_DATA": file, "EVAL_DATA": file, "EVAL_BATCHES": None, "USE_REPEATED_LAYER": True}
    model = experiment(Experts, **knobs)
    tight, weights = scored(model, BATCH_SIZE=3)
    roomy, _ = scored(model, weights, mesh="1,2,1", FACTOR=4.0)
    assert tight.metrics == pytest.approx(roomy.metrics, rel=1e-6)


def test_the_dropped_share_is_that_of_the_choices_which_found_no_slot():
    sizes = {"input_dims": 4, "hidden_dims": 4, "num_experts": 2, "num_groups": 1}
    config = rebec.Config(rebec.layers.TransformerFeedForwardMoe, unadjusted_expert_capacity_factor=0.5, **sizes)
    with context.enter() as notes:
        rebec.instantiate(config).init(
            rebec.weights.random_keys.key(0, "init", 0), np.ones((2, 8, 4), np.float32), None
        )
    assert notes.summaries == {"dropped_share": 0.75}  # 16 tokens choose both experts, and each has 4 slots.


def test_every_input_gets_the_seed_unless_it_has_one():
    class Own(experiments.TinyMlp):
        SEED = 7

        def datasets(self):
            fields = [{"is_training": True}, {"name": "a"}, {"name": "b", "input_random_seed": 3}]
            return [rebec.Config(rebec.BaseInput, **each) for each in fields]

    def seeds(**pinned):
        job = resolve(Own(), Overrides(mesh="1,1,1", defaults=pinned)).job
        return [config.input_random_seed for config in (job.train_input, *job.eval_inputs)]

    assert seeds() == [7, 7, 3]
    assert seeds(BaseInput={"takes_seed": "False"}) == [None, None, 3]
