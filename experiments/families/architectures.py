"""What Transformers calls each setting and each weight. Reading and writing both go by these tables."""

from collections.abc import Mapping
from typing import Any, NamedTuple

EMBEDDING = "lm/embedding_lookup/emb_var"
OUTPUT = "lm/softmax/logits_ffn/linear/w"
POSITIONS = "lm/position_emb/emb_var"
_LAYER = "lm/transformer/x_layers_{}"

# The first name of a class is the one that is written.
ACTIVATIONS = {
    "gelu_new": "GELU",
    "gelu_pytorch_tanh": "GELU",
    "gelu_fast": "GELU",
    "gelu": "ExactGELU",
    "silu": "SiLU",
    "swish": "Swish",
    "relu": "ReLU",
    "relu2": "SquaredReLU",
    "relu6": "ReLU6",
    "leaky_relu": "LeakyReLU",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "linear": "Identity",
}


class Setting(NamedTuple):
    knob: str
    kind: type
    default: Any = None  # What Transformers takes if config.json leaves it out.


class Tensor(NamedTuple):
    """One of theirs is these weights of ours, side by side along the last axis, with the heads flattened."""

    paths: tuple[str, ...]
    is_transposed: bool = False


class Architecture(NamedTuple):
    model_type: str
    class_name: str
    prefix: str  # Of every tensor but the output's. Files that were saved without a head lack it.
    settings: Mapping[str, Setting]  # By their key in config.json.
    fixed: Mapping[str, Any]  # Settings for which Rebec has only this value.
    tensors: Mapping[str, Tensor]  # `{}` stands for the layer. A model may lack some, such as the biases.


def _norm(theirs: str, ours: str) -> dict[str, Tensor]:
    return {f"{theirs}.weight": Tensor((f"{ours}/scale",)), f"{theirs}.bias": Tensor((f"{ours}/bias",))}


def _dense(theirs: str, ours: str, is_transposed: bool = False) -> dict[str, Tensor]:
    path = f"{_LAYER}/ff_layer/{ours}"
    return {
        f"{theirs}.weight": Tensor((f"{path}/linear/w",), is_transposed),
        f"{theirs}.bias": Tensor((f"{path}/bias/b",)),
    }


def _projection(theirs: str, *ours: str, is_transposed: bool = False) -> dict[str, Tensor]:
    paths = [f"{_LAYER}/self_attention/{name}" for name in ours]
    return {
        f"{theirs}.weight": Tensor(tuple(f"{path}/w" for path in paths), is_transposed),
        f"{theirs}.bias": Tensor(tuple(f"{path}/b" for path in paths)),
    }


GPT2 = Architecture(
    model_type="gpt2",
    class_name="GPT2LMHeadModel",
    prefix="transformer.",
    settings={
        "vocab_size": Setting("VOCAB_SIZE", int, 50257),
        "n_positions": Setting("TRAINABLE_PE_MAX_SEQ_LEN", int, 1024),
        "n_embd": Setting("MODEL_DIMS", int, 768),
        "n_inner": Setting("HIDDEN_DIMS", int),
        "n_layer": Setting("NUM_LAYERS", int, 12),
        "n_head": Setting("NUM_HEADS", int, 12),
        "activation_function": Setting("ACTIVATION_CLS", str, "gelu_new"),
        "layer_norm_epsilon": Setting("NORM_EPSILON", float, 1e-5),
        "tie_word_embeddings": Setting("SEPARATE_EMBEDDING", bool, True),
    },
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    tensors={
        "transformer.wte.weight": Tensor((EMBEDDING,)),
        "transformer.wpe.weight": Tensor((POSITIONS,)),
        **_norm("transformer.h.{}.ln_1", f"{_LAYER}/layer_norm"),
        **_projection("transformer.h.{}.attn.c_attn", "query", "key", "value"),
        **_projection("transformer.h.{}.attn.c_proj", "post", is_transposed=True),
        **_norm("transformer.h.{}.ln_2", f"{_LAYER}/ff_layer/layer_norm"),
        **_dense("transformer.h.{}.mlp.c_fc", "ffn_layer1"),
        **_dense("transformer.h.{}.mlp.c_proj", "ffn_layer2"),
        **_norm("transformer.ln_f", "lm/final_ln"),
        "lm_head.weight": Tensor((OUTPUT,), is_transposed=True),
    },
)

LLAMA = Architecture(
    model_type="llama",
    class_name="LlamaForCausalLM",
    prefix="model.",
    settings={
        "vocab_size": Setting("VOCAB_SIZE", int, 32000),
        "max_position_embeddings": Setting("CONTEXT_LEN", int, 2048),
        "hidden_size": Setting("MODEL_DIMS", int, 4096),
        "intermediate_size": Setting("HIDDEN_DIMS", int, 11008),
        "num_hidden_layers": Setting("NUM_LAYERS", int, 32),
        "num_attention_heads": Setting("NUM_HEADS", int, 32),
        "num_key_value_heads": Setting("NUM_KV_HEADS", int),
        "head_dim": Setting("DIMS_PER_HEAD", int),
        "hidden_act": Setting("ACTIVATION_CLS", str, "silu"),
        "rms_norm_eps": Setting("NORM_EPSILON", float, 1e-6),
        "rope_theta": Setting("ROTARY_BASE", float, 10_000.0),
        "rope_scaling": Setting("ROTARY_SCALING", dict),
        "attention_bias": Setting("USE_BIAS", bool, False),
        "mlp_bias": Setting("USE_FFN_BIAS", bool, False),
        "tie_word_embeddings": Setting("SEPARATE_EMBEDDING", bool, False),
    },
    fixed={"partial_rotary_factor": 1, "rope_interleaved": False},
    tensors={
        "model.embed_tokens.weight": Tensor((EMBEDDING,)),
        **_norm("model.layers.{}.input_layernorm", f"{_LAYER}/layer_norm"),
        **_projection("model.layers.{}.self_attn.q_proj", "query", is_transposed=True),
        **_projection("model.layers.{}.self_attn.k_proj", "key", is_transposed=True),
        **_projection("model.layers.{}.self_attn.v_proj", "value", is_transposed=True),
        **_projection("model.layers.{}.self_attn.o_proj", "post"),
        **_norm("model.layers.{}.post_attention_layernorm", f"{_LAYER}/ff_layer/layer_norm"),
        **_dense("model.layers.{}.mlp.gate_proj", "ffn_layer1_gate", is_transposed=True),
        **_dense("model.layers.{}.mlp.up_proj", "ffn_layer1", is_transposed=True),
        **_dense("model.layers.{}.mlp.down_proj", "ffn_layer2", is_transposed=True),
        **_norm("model.norm", "lm/final_ln"),
        "lm_head.weight": Tensor((OUTPUT,), is_transposed=True),
    },
)

ARCHITECTURES = (GPT2, LLAMA)
