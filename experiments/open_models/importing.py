"""Turns `hf:NAME` into an experiment and its first weights."""

import os
import re
from typing import Any

from rebec.core import hub
from rebec.core.advice import option
from rebec.core.errors import ConfigError
from rebec.experiments.base import BaseExperiment
from rebec.experiments.families import FAMILIES
from rebec.experiments.open_models.config_json import ConfigJson, read_json
from rebec.experiments.open_models.family import Family
from rebec.runs import settings

_ROW_LENGTH = 512  # The default MAX_SEQ_LEN for fine-tuning, unless the model's context is shorter.
_LONGEST_NAME = 200


class OpenModel:
    """A model on the Hugging Face Hub or in a folder. Creating one reads its config.json, and fetches no weights."""

    def __init__(self, source: str) -> None:
        config = ConfigJson(source, read_json(hub.folder(source, ("config.json",)) / "config.json"))
        self.source = source
        self.family = _family_of(config)
        config.allow_only(quantization_config=None, pruned_heads={}, is_causal=True, auto_map=None)
        self.knobs = self.family.read_config(config)

    def settings(self, is_untied: bool) -> dict[str, Any]:
        """Returns the task's settings, by path, under which the weights give the same logits as in Transformers.

        With `is_untied`, the embedding and the softmax have separate weights, even if the original model ties them.
        """
        knobs = self.knobs | {"SEPARATE_EMBEDDING": self.knobs["SEPARATE_EMBEDDING"] or is_untied}
        return settings.flatten(self.family.task(knobs))


def open_model(name: str | os.PathLike[str]) -> type[BaseExperiment]:
    """Returns the experiment that `--exp=hf:NAME` runs, for a name on the Hugging Face Hub or a folder.

    The name may end in `@REVISION`. The class only sets knobs, so a run keeps it as its parent and those knobs, and
    never needs the original again. For example:

        class MyGpt2(open_model("openai-community/gpt2")):
            TRAIN_DATA = "chats.jsonl"
    """
    name = os.fspath(name).removeprefix(hub.PREFIX)
    if not name:
        raise ConfigError("hf: needs the name of a model on the Hub, such as hf:openai-community/gpt2, or a folder.")
    model = OpenModel(hub.PREFIX + name)
    context = model.knobs.get("CONTEXT_LEN") or model.knobs["TRAINABLE_PE_MAX_SEQ_LEN"]
    members = {
        "__module__": __name__,
        "__doc__": f"Fine-tunes {name}.",
        "__source__": hub.pinned(model.source),
        **model.knobs,
        "INIT_FROM": model.source,
        "TOKENIZER": model.source,
        "MAX_SEQ_LEN": min(context, _ROW_LENGTH),
    }
    # The class names the run's folder, so two models must not share a name, though their paths may well end alike.
    class_name = "_".join(re.findall(r"\w[\w.-]*", name))[-_LONGEST_NAME:] or model.family.model_type
    return type(class_name, (model.family.experiment,), members)


def _family_of(config: ConfigJson) -> Family:
    source, model_type = config.source, config.get("model_type")
    if model_type is None:
        as_a_run = option("--job_log_dir", in_python="rebec.load")
        raise ConfigError(f"{source} has no model_type in its config.json. If it is a run, name it in {as_a_run}.")
    for family in FAMILIES:
        if family.model_type == model_type:
            return family
    kind = f"model_type={model_type!r:.200}"
    if architectures := config.get("architectures"):
        kind += f" and architectures={architectures!r:.200}"
    known = " or ".join(f"{family.model_type!r} ({family.architecture})" for family in FAMILIES)
    raise ConfigError(
        f"{source} has {kind}. Rebec imports only models of type {known}. Choose one of those, or take just the "
        f"tokenizer, with TOKENIZER={source}."
    )
