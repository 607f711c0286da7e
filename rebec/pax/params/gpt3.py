"""What GPT-3's recipe changes in a task. Pax has it in both `c4` and the GPU `configs`."""

from typing import Any

from rebec.layers import Config, WeightInit
from rebec.layers.stacks import innermost_stack
from rebec.trainer import SingleTask


def configure_decoder(experiment: Any, task: Config[SingleTask]) -> None:
    task.model.decoder_tpl.set(eos_id=1, seqlen=experiment.MAX_SEQ_LEN)


def three_norms(lm: Config[Any]) -> list[Config[Any]]:
    """Returns the templates of the norms before attention, before the feed-forward block, and before the softmax."""
    layer = innermost_stack(lm.stacked_transformer_tpl).transformer_layer_params_tpl
    return [layer.ln_tpl, layer.tr_fflayer_tpl.ln_tpl, lm.final_ln_tpl]


def configure_gpt3_task(cls: Any, task_p: Config[SingleTask]) -> Config[SingleTask]:
    """Gives the task GPT-3's initializers, biases and norms, as the knobs of the experiment `cls` say. Returns it."""
    configure_decoder(cls, task_p)
    task_p.model.params_init = WeightInit.Gaussian(0.006)
    lm = task_p.model.lm_tpl
    lm.softmax_tpl.set(params_init=WeightInit.Gaussian(0.006), soft_cap_logits=None)
    lm.softmax_tpl.feed_forward_tpl.has_bias = False
    embedding = lm.separate_embedding_tpl or lm.softmax_tpl
    embedding.set(scale_sqrt_depth=False, lookup_style=cls.EMBEDDING_LOOKUP_STYLE)
    if cls.TRAINABLE_POSITION_EMB:
        lm.position_emb_tpl.lookup_style = cls.EMBEDDING_LOOKUP_STYLE
    for norm in three_norms(lm):
        norm.epsilon = cls.LAYERNORM_EPSILON

    layer = innermost_stack(lm.stacked_transformer_tpl).transformer_layer_params_tpl
    layer.tr_atten_tpl.set(use_bias=True, internal_enable_per_dim_scale=False)
    for attention in filter(None, (layer.tr_atten_tpl, layer.cross_atten_tpl)):
        attention.weight_split_dims_mapping.proj = ["data", "mdl", None]
    activation = layer.tr_fflayer_tpl.activation_tpl
    if hasattr(activation, "approximate"):  # Only GELU has an exact and an approximate form.
        activation.approximate = True
    return task_p
