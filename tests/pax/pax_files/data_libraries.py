"""A file in Pax's style that does, while it is imported, all that such files do with names that Rebec lacks."""

import abc
import functools
import typing

import seqio
import t5.data
import tensorflow.compat.v2 as tf
from lingvo.core import base_input_generator
from paxml import experiment_registry, seqio_input
from paxml.tasks.lm import input_generator, model_params
from paxml.tasks.lm.params import lm_cloud, optimal_scaling
from praxis import base_layer, layers, optimizers, pax_fiddle
from praxis.layers import LayerNorn, glam
from praxis.layers.gpu_fast_attention import GpuTritonFusedDotProductAttention
from t5.data import preprocessors

try:
    import tensorflow_datasets
except ImportError:
    tensorflow_datasets = None
try:
    from praxis.layers import NewerNorm as Norm
except ImportError:
    Norm = layers.LayerNorm

VOCABULARY = t5.data.SentencePieceVocabulary("gs://bucket/vocabulary.model")
FEATURES = {"targets": t5.data.Feature(vocabulary=VOCABULARY, dtype=tf.int32)}
Template = pax_fiddle.Config[layers.Ngrammer]
INPUT = pax_fiddle.Config(seqio_input.SeqIOInput, mixture_name="words")


@seqio.map_over_dataset
def lowered(example: dict[str, tf.Tensor], vocabulary: typing.Optional[seqio.Vocabulary]) -> tf.Tensor | None:  # noqa: UP045
    return tf.strings.lower(example["text"])


class TaskRegistry(t5.data.TaskRegistry):
    @classmethod
    def add_versions(cls, name):
        cls.add(name, seqio.Task, preprocessors=[functools.partial(preprocessors.rekey, key_map={}), lowered])
        return super().add(name, source=seqio.TfdsDataSource(tfds_data_dir="gs://bucket"), output_features=FEATURES)


TaskRegistry.add_versions("words")


class Generator(base_input_generator.BaseInputGenerator, metaclass=abc.ABCMeta):
    pass


class Fused(GpuTritonFusedDotProductAttention):
    block: int = 0

    def __call__(self, x):
        return x


class Annotated(layers.LayerNorm):
    initial: "tf.Tensor | None" = None
    other: seqio.Feature[int] | None = None


@base_layer.registered
class Decorated(layers.LayerNorm):
    pass


@experiment_registry.register
class Works(model_params.TransformerLmSpmdAdafactor, lm_cloud.SyntheticDataset):
    NUM_LAYERS = 1
    ICI_MESH_SHAPE = [1, 1, 1]
    TRUE_TOKEN = VOCABULARY.encode("yes")[0] + 1
    EDIT = "nothing"

    def task(self):
        task = super().task()
        lm = task.model.lm_tpl
        assert not issubclass(lm.cls, layers.Ngrammer) and lm.cls != layers.Ngrammer
        lm.final_ln_tpl = pax_fiddle.Config(Annotated)
        if self.EDIT == "call":
            task.model.lm_tpl = glam.GlamUniTransformerLmHParams(name="lm")
        if self.EDIT == "config":
            task.train.learner.optimizer = pax_fiddle.Config(optimizers.Lion)
        if self.EDIT == "misspelt":
            lm.final_ln_tpl = LayerNorn.HParams()
        if self.EDIT == "subclass":
            lm.final_ln_tpl = pax_fiddle.Config(Fused)
        if self.EDIT == "decorated":
            lm.final_ln_tpl = pax_fiddle.Config(Decorated)
        if self.EDIT == "number":
            lm.vocab_size = self.TRUE_TOKEN
        if self.EDIT == "value":
            lm.final_ln_tpl.initial = FEATURES
        return task


class ReadsSeqio(Works):
    def datasets(self):
        return [pax_fiddle.Config(seqio_input.SeqIOInput, is_training=True)]


class ReadsRecords(Works):
    def datasets(self):
        return [input_generator.TFRecordBertInput.HParams(is_training=True)]


@experiment_registry.register
class LacksParent(optimal_scaling.OptimalScalingC4):
    NUM_LAYERS = 1
