"""Finds the text model in the config.json of a model that also reads images."""

from rebec.experiments.open_models.config_json import ConfigJson

# The multimodal types that pass text through their text model unchanged, each with that model's default type. Others
# may change the mask or the positions, as PaliGemma does.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    "llava": "llama",
    "llava_next": "llama",
    "llava_onevision": "qwen2",
}
_TIED = "tie_word_embeddings"


def text_config(config: ConfigJson) -> ConfigJson:
    """Returns the config of a multimodal model's text model. Any other config is returned as it is."""
    model_type = str(config.get("model_type"))
    if model_type not in WRAPPERS:
        return config
    config.allow_only(quantization_config=None)
    config.allow_only_code()
    if not isinstance(config.get("text_config"), dict):
        config.refuse("text_config", "It must describe the text model.")
    entries = {"model_type": WRAPPERS[model_type], **config.get("text_config")}
    # The wrapper holds the output layer, so its own entry decides. A LLaVA is tied if either entry says so.
    if config.get(_TIED) is not None and (config.flag(_TIED, False) or not model_type.startswith("llava")):
        entries[_TIED] = config.get(_TIED)
    entries["final_logit_softcapping"] = None  # No wrapper applies its text model's cap.
    return ConfigJson(config.source, entries)
