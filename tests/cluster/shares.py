"""An experiment whose input gives each process a share of some numbered examples."""

import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import distributed

import rebec
from rebec import layers, trainer

if "--host_idx=1" in sys.argv:  # As on a busy node, it is slow to go. It must not outlive the coordinator.
    leave = os._exit
    os._exit = lambda status: time.sleep(0.5) or leave(status)


class Numbers(rebec.BaseInput):
    count: int = 10**9
    fails_at: int | None = None

    def __post_init__(self):
        self.reset()

    def get_next(self):
        first = (self.served * self.num_infeed_hosts + self.infeed_host_index) * self.batch_size
        if first >= self.count:
            raise StopIteration
        if self.served == self.fails_at and self.infeed_host_index == 1:
            raise KeyError("the first cause")
        self.served += 1
        return {"x": np.arange(first, min(first + self.batch_size, self.count), dtype=np.float32)}

    def reset(self):
        self.served = 0

    def get_state(self):
        return self.infeed_host_index, self.served

    def set_state(self, state):
        index, self.served = state
        assert index == self.infeed_host_index == jax.process_index()


class Mean(rebec.BaseModel):
    def setup(self):
        self.create_variable("w", layers.WeightHParams([1]))

    def compute_predictions(self, batch):
        return batch.x

    def compute_loss(self, x, batch):
        return {"total_loss": (jnp.mean(x) + 0 * self.theta.w[0], len(x))}, {}


class StopsOne(rebec.Callback):
    def on_metrics(self, run, row):
        if jax.process_index() == 1 and run.step == 3:
            self.stop_run()

    def on_save(self, run):
        if jax.process_index() == 1:
            raise KeyError("the first cause")


class Shares(rebec.BaseExperiment):
    NUM_TRAIN_STEPS = 2
    SUMMARY_INTERVAL_STEPS = CHECKPOINT_EVERY_N_STEPS = 1
    FAILS_AT = None
    HAS_OTHER_ORDER = False
    WAITS_FOR = None

    def task(self):
        task = rebec.Config(trainer.SingleTask, model=rebec.Config(Mean, name="mean"))
        task.train.learner.loss_name = "total_loss"
        task.train.learner.optimizer = rebec.Config(
            trainer.optimizers.Adam, learning_rate=0.1, lr_schedule=rebec.Config(trainer.schedules.Constant)
        )
        return task

    def datasets(self):
        if self.HAS_OTHER_ORDER:
            distributed.global_state.process_id = 1 - jax.process_index()
        while self.WAITS_FOR and not os.path.exists(self.WAITS_FOR):
            time.sleep(0.1)
        each = {"batch_size": 4, "eval_loop_num_batches": None, "reset_for_eval": True}
        return [
            rebec.Config(Numbers, is_training=True, fails_at=self.FAILS_AT, **each),
            *(rebec.Config(Numbers, name=f"of_{count}", count=count, **each) for count in (101, 1)),
        ]


class Watched(Shares):
    NUM_TRAIN_STEPS = CHECKPOINT_EVERY_N_STEPS = 9
    EVAL_INTERVAL_STEPS = None
    CALLBACKS = [rebec.Config(StopsOne)]
