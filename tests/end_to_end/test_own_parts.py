"""Models and inputs of the user's own, and the slips that are made in writing them."""

import functools
import inspect
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rebec
from rebec import Config, ConfigError, layers, trainer
from rebec.experiments import set_default_adam
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import resolve
from rebec.runs import settings
from rebec.trainer import evaluation
from support import captured_log, command, rows, small, small_flags


class Numbers(rebec.BaseInput):
    count: int = 10**9
    extra: str | None = None

    def __post_init__(self):
        self.served = 0

    def get_next(self):
        if self.served == self.count:
            raise StopIteration
        self.served += 1
        return {"x": np.full(8, self.served, np.float32)} | ({"name": np.full(8, self.extra)} if self.extra else {})


class Mean(rebec.BaseModel):
    slip: str | None = None

    def setup(self):
        self.create_variable("w", layers.WeightHParams([1], layers.WeightInit.Constant(0.0)))
        if self.slip == "class":
            self.create_child("norm", layers.RmsNorm, dim=1)

    def compute_predictions(self, batch):
        if self.slip == "aux":
            self.add_aux_loss("size", 100)
        return self.theta.w

    def compute_loss(self, predictions, batch):
        metrics = {"total_loss": (jnp.square(predictions - batch.x).mean(), 8)}
        metrics |= {"bare": predictions.sum()} if self.slip == "bare" else {}
        return metrics if self.slip == "one" else (metrics, {})


def own(slip=None, make=Config, **evaluation):
    class Own(rebec.BaseExperiment):
        NUM_TRAIN_STEPS, EVAL_INTERVAL_STEPS = 4, 1

        def task(self):
            set_default_adam(task := Config(trainer.SingleTask, model=Config(Mean, slip=slip)), 0.1, 0.0)
            return task

        def datasets(self):
            return [make(Numbers, is_training=True), make(Numbers, name="other", **evaluation)]

    return Own


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (own("class"), "A template must be a config"),
        (own("one"), "must return two dicts"),
        (own(make=lambda cls, **fields: cls(**fields)), r"must return configs, such as rebec.Config\(Numbers"),
        (own(extra="a"), "entry 'name' holds text"),
        (own(count=1, eval_loop_num_batches=None), "other gave no batch. Does its reset"),
        ("TinyLm", "takes an experiment or its class"),
    ],
)
def test_a_slip_gets_a_short_error(model, message):
    with pytest.raises(ConfigError, match=message):
        rebec.train(model, "run")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (own("bare"), "these are left out: bare"),
    ],
)
def test_what_would_vanish_gives_a_warning(model, message):
    with captured_log() as log:
        rebec.train(model, "run")
    assert message in log.getvalue()


def test_an_evaluation_input_that_moves_on_is_where_it_was_after_a_restart():
    rebec.train(own(), "straight")
    rebec.train(own(), "stopped", stop_after=2)
    rebec.train(own(), "stopped")
    straight, stopped = ([row["eval_loss"] for row in rows(run)] for run in ("straight", "stopped"))
    assert straight == stopped == sorted(set(straight))


def test_a_score_reads_an_input_to_its_end():
    def batches(**fields):
        job = resolve(own(**fields)(), Overrides(mesh="1,1,1")).job
        return len(list(job.reader(evaluation.whole_input(job, job.eval_inputs[0])).one_pass()))

    assert (
        batches(count=10, reset_for_eval=True) == batches(count=10, reset_for_eval=True, eval_loop_num_batches=2) == 10
    )
    assert (batches(count=1000), batches(count=10, eval_loop_num_batches=2), batches()) == (1000, 10, 1)
    assert batches(count=1001, reset_for_eval=True) == batches(count=1001, eval_loop_num_batches=None) == 1001
    assert batches(reset_for_eval=True, eval_loop_num_batches=2) == 2  # It is endless.
    with pytest.raises(ConfigError, match="other has not ended after 10,000 batches"):
        batches(reset_for_eval=True)


def test_the_score_of_a_part_says_so():
    Path("parts.py").write_text(
        f"import rebec\nfrom rebec import Config, layers, trainer\nfrom rebec.experiments import set_default_adam\n"
        f"import jax.numpy as jnp\nimport numpy as np\n{''.join(map(inspect.getsource, (Numbers, Mean, own)))}\n"
        "class Long(own()): pass\nclass Short(own(count=3)): pass"
    )
    assert command("--exp=parts.py:Long", "--job_log_dir=run", "--mesh=1,1,1").status == 0
    assert "other, in part (eval_loop_num_batches=1" in command("eval", "--job_log_dir=run").out
    assert command("eval", "--job_log_dir=run", "--json").json["partial"] == {"other": 1}
    whole = command("eval", "--exp=parts.py:Short", "--job_log_dir=run", "--json").json
    assert "partial" not in whole and whole["tokens"] == 24


def test_an_input_may_use_the_usual_names_for_its_own_ends():
    class Named(Numbers):
        num_epochs: int = 1
        tokenizer: str = "not a file"
        seq_len = paths = files = data_files = cache_dir = describe = fingerprint = prepare = shape = position = "mine"

    class Own(own()):
        def datasets(self):
            return [config.set(cls=Named) for config in super().datasets()]

    rebec.train(Own, "stopped", stop_after=2)
    resumed, plain = rebec.train(Own, "stopped"), rebec.train(own(), "plain")
    assert (resumed.step, resumed.metrics["loss"]) == (4, plain.metrics["loss"])


def test_a_text_input_may_keep_a_state_of_its_own(text_file):
    class Counting(trainer.TextInput):
        def get_state(self):
            return {"row": super().get_state()}

        def set_state(self, state):
            super().set_state(state["row"])

    class Lm(type(small(text_file))):
        def datasets(self):
            return [super().datasets()[0].set(cls=Counting)]

    rebec.train(Lm, "stopped", stop_after=2)
    assert rebec.train(Lm, "stopped").metrics["loss"] == rebec.train(Lm, "straight").metrics["loss"]


def test_an_auxiliary_loss_is_added_in_any_model():
    plain, extra = (rebec.train(own(slip), slip or "plain", stop_after=1).metrics for slip in (None, "aux"))
    assert extra["aux_loss"] == 100 and extra["loss"] == pytest.approx(plain["loss"] + 100)


def test_a_new_knob_replaces_the_path_that_an_earlier_start_gave():
    earlier = Overrides({"train.num_train_steps": "2", "train.random_seed": "1"})
    assert Overrides({"NUM_TRAIN_STEPS": "4"}).over(earlier).settings == {
        "train.random_seed": "1",
        "NUM_TRAIN_STEPS": "4",
    }


def test_a_profile_that_was_not_reached_is_mentioned(text_file):
    assert "No profile was written" in command(*small_flags(text_file, NUM_TRAIN_STEPS=1), "--profile").err


def test_functions_differ_by_the_numbers_within_them():
    low, same, high = (settings.flatten(optax.warmup_cosine_decay_schedule(0.0, peak, 10, 100)) for peak in (1, 1, 2))
    assert low == same != high
    assert "(code " in settings.flatten(functools.wraps(np.sin)(lambda x: x))[""]
