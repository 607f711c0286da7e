"""The interface of a family of open models."""

import dataclasses
from collections.abc import Callable, Mapping

from rebec.core.config import Config
from rebec.experiments.base import BaseExperiment
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.tensors import Tensor
from rebec.trainer import SingleTask


@dataclasses.dataclass(frozen=True)
class Family:
    """Everything that Rebec knows about the models that share a `model_type` in Transformers.

    Attributes:
        model_type: The family's name in config.json.
        architecture: The class with which Transformers loads an export.
        experiment: The class that `--exp=hf:NAME` derives from. It builds the layers.
        read_config: Returns the knobs that build the model of a config.json, and refuses what they cannot express.
        write_config: Returns the entries of config.json that `read_config` would turn into the given knobs.
        tensors: Rebec's weights for each tensor name, in which `{}` stands for the layer's index. A model may lack
            some of them, such as the biases.
        base_prefix: The prefix that tensor names lack in a file that was saved without the model's head.
        classifier_architecture: For an encoder, the class with which Transformers loads an exported classifier.
            `tensors` then covers both heads, and `architecture` fills masks. It is None for a decoder.
        idle_weights: Weights that Rebec's model never uses and Transformers' lacks. An export leaves them out, and an
            import copies each from the weight that it maps to.
        adopted_code: The modules that published models name in `auto_map`, and that Transformers has since taken in.
            A model that names any other code is refused.
    """

    model_type: str
    architecture: str
    experiment: type[BaseExperiment]
    read_config: Callable[[ConfigJson], Knobs]
    write_config: Callable[[Knobs], Mapping[str, object]]
    tensors: Mapping[str, Tensor]
    base_prefix: str
    classifier_architecture: str | None = None
    idle_weights: Mapping[str, str] = dataclasses.field(default_factory=dict)
    adopted_code: tuple[str, ...] = ()

    @property
    def is_encoder(self) -> bool:
        return self.classifier_architecture is not None

    @property
    def pretraining(self) -> type[BaseExperiment]:
        """The class that users subclass to pretrain a model of this family. It is the last base of `experiment`."""
        return self.experiment.__bases__[-1]

    def task(self, knobs: Knobs) -> Config[SingleTask]:
        """Returns the task that the family's experiment builds from these knobs."""
        return type("Reference", (self.experiment,), knobs)().task()
