"""What users' subclasses of Pax's classes set is honoured, or is so already."""

from pathlib import Path

import pytest

import rebec
from rebec import ConfigError, experiments
from rebec.core.mesh import Devices
from rebec.pax.layers import GroupedQueryAttention
from rebec.pax.params import c4, gpu_configs
from rebec.resolving import summary
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import resolve
from rebec.resolving.user_code import lookup
from rebec.trainer import optimizers
from support import experiment

SMALL = {"NUM_LAYERS": 1, "ICI_MESH_SHAPE": [1, 1, 1], "DCN_MESH_SHAPE": [1, 1, 1]}


def job_of(cls, flags=None, **knobs):
    return resolve(experiment(cls, **SMALL | knobs), Overrides(flags or {}), devices=Devices(1)).job


class OwnParts(gpu_configs.Synthetic126M):
    def task(self):
        task = super().task()
        layer = task.model.lm_tpl.stacked_transformer_tpl.transformer_layer_params_tpl
        layer.tr_atten_tpl = rebec.Config(GroupedQueryAttention, rope_min_max_timescales=(1, 10000))
        learner = task.train.learner
        learner.optimizer = optimizers.Adam.config(learning_rate=1e-3, lr_schedule=learner.optimizer.lr_schedule)
        return task


@pytest.mark.parametrize(
    ("cls", "knob", "held", "lost"),
    [
        (gpu_configs.LLaMA7B, "USE_REPEATED_LAYER", False, True),
        (gpu_configs.LLaMA7B, "SEPARATE_EMBEDDING", True, False),
        (gpu_configs.Synthetic126M, "SOFTMAX_CAP_LOGITS", None, 20.0),
        (OwnParts, "USE_ROTARY_POSITION_EMB", True, False),
    ],
)
def test_a_knob_is_accepted_only_with_the_value_that_the_job_has_anyway(cls, knob, held, lost):
    assert job_of(cls, **{knob: held}).settings() == job_of(cls).settings()
    with pytest.raises(ConfigError, match=f"{knob} has no effect"):
        job_of(cls, **{knob: lost})


def test_an_own_adam_keeps_its_clip_threshold_and_only_a_flag_is_refused():
    assert job_of(OwnParts, ADAM_CLIP_THRESHOLD=-1.0).task_config.train.learner.optimizer.clip_threshold == 1
    with pytest.raises(ConfigError, match="ADAM_CLIP_THRESHOLD has no effect"):
        job_of(OwnParts, {"ADAM_CLIP_THRESHOLD": "2.0"})


def test_bert_honours_the_language_models_name_for_the_checkpoints_to_keep():
    bert = experiment(experiments.TransformerBertSpmdAdafactor, NUM_LAYERS=1, CHECKPOINT_MAX_TO_KEEP=2)
    assert resolve(bert, devices=Devices(1)).job.task_config.train.save_max_to_keep == 2


@pytest.mark.parametrize("flags", [{}, {"TRAIN_DATA": "a.txt"}])
def test_the_mix_ins_call_dataset_common_and_text_replaces_an_input_with_seqios_fields(flags):
    class Edits(gpu_configs.Pile126M):
        FIELD = "batch_size"

        def _dataset_common(self, is_training):
            return super()._dataset_common(is_training).set(**{self.FIELD: 3})

    class Calls(Edits):
        def datasets(self):
            return [self._dataset_common(True)]

    assert job_of(Edits, flags).eval_inputs[0].batch_size == job_of(Calls, flags).train_input.batch_size == 3
    assert job_of(Edits, flags, FIELD="use_cached").train_input.batch_size == 4
    with pytest.raises(ConfigError, match="Did you mean batch_size"):
        job_of(Edits, flags, FIELD="bach_size")


def test_boolqs_answers_come_from_the_tokenizer_in_place_of_seqios_vocabulary():
    Path("own_answers.py").write_text(
        "from paxml.contrib.gpu.scripts_gpu import configs\n"
        "from paxml.seqio_input import vocabulary\n"
        "class Own(configs.LLaMA7B):\n"
        "    TRUE_TOKEN, FALSE_TOKEN = vocabulary.encode('yes'), vocabulary.encode('no')\n"
    )
    rebec.pax.install()
    assert job_of(lookup.find("own_answers.py:Own")).settings() == job_of(gpu_configs.LLaMA7B).settings()


def test_show_leaves_out_a_batch_size_that_does_not_apply():
    resolved = resolve(experiment(c4.C4SpmdAdam, **SMALL), devices=Devices(1))
    assert "BATCH_SIZE" not in summary.describe(resolved)["knobs"]


def test_a_class_that_a_shipped_module_lacks_is_told_from_a_missing_module():
    with pytest.raises(ConfigError, match=r"params\.c4 has no experiment Org1536"):
        lookup.find("tasks.lm.params.c4.Org1536")
