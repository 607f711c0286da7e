"""The dataset mix-ins of Pax's GPU configs. Here they read TRAIN_DATA."""

from rebec.core.hints import Seed
from rebec.experiments.base import BaseExperiment
from rebec.layers import Config
from rebec.pax import absent_data
from rebec.trainer import BaseInput


class PileUnsupervisedDataset(BaseExperiment):
    """A mix-in that needs TRAIN_DATA in place of the Pile."""

    PERCORE_BATCH_SIZE = 1
    MAX_SEQ_LEN = 2048
    TRAIN_INPUT_RANDOM_SEED: Seed | None = None  # The seed for the order of the training data. None takes SEED.

    datasets = absent_data.datasets
    _dataset_common = absent_data.dataset_common

    def _text_inputs(self) -> list[Config[BaseInput]]:
        train, *evaluation = absent_data.text_in_place_of("the Pile", self)
        return [train.set(input_random_seed=self.TRAIN_INPUT_RANDOM_SEED), *evaluation]


class LambadaDataset(BaseExperiment):
    """A mix-in that needs examples in place of LAMBADA, each with its last word as the completion."""

    PERCORE_BATCH_SIZE = 1
    MAX_SEQ_LEN = 2048

    datasets = absent_data.datasets
    _dataset_common = absent_data.dataset_common

    def _text_inputs(self) -> list[Config[BaseInput]]:
        return absent_data.text_in_place_of("LAMBADA", self)


class BoolQDataset(BaseExperiment):
    """A mix-in that needs examples in place of BoolQ, each with yes or no as the completion."""

    PERCORE_BATCH_SIZE = 8
    MAX_SEQ_LEN = 4096
    BOS_ID = 1  # Nothing reads this, since the tokenizer has its own start token.
    EOS_ID = 2  # Nothing reads this, since the tokenizer has its own end token.
    TRUE_TOKEN = property(
        lambda self: absent_data.first_id(self, "yes")
    )  # The id of "yes", by default the tokenizer's.
    FALSE_TOKEN = property(lambda self: absent_data.first_id(self, "no"))  # The id of "no", by default the tokenizer's.

    datasets = absent_data.datasets
    _dataset_common = absent_data.dataset_common

    def _text_inputs(self) -> list[Config[BaseInput]]:
        return absent_data.text_in_place_of("BoolQ", self)
