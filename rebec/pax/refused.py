"""Refuses a method of Pax's that a subclass defines and Rebec would never call."""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import fiddle as fdl
from fiddle import daglish

from rebec import layers, trainer
from rebec.core.errors import ConfigError
from rebec.experiments.base import BaseExperiment
from rebec.layers import context, usage
from rebec.pax import stand_ins
from rebec.pax.synthetic import LingvoInputAdaptor, SyntheticLmData
from rebec.trainer.job import Job
from rebec.trainer.optimizers import BaseOptimizer

Table = Mapping[type, Mapping[str, str]]  # For each class, space-separated names of methods with a way out.

_NEVER_CALLED: Table = {
    layers.BaseLayer: {
        "quantize_weight quantized_partition_specs": "Remove it, since Rebec has no quantization",
        "_cast_to_fprop_dtype _to_fprop_dtype": "Cast in __call__",
        "abstract_init_with_metadata abstract_init_with_mdl_config post_init_hparams": "Remove it",
    },
    layers.DotProductAttention: {
        "_log_softmax_with_extra_logit _atten_context": "Override _dot_atten",
        "_create_rotary_position_emb": "Set rotary_position_emb_tpl",
        "_shard_bld _shard_bd _shard_bnh _shard_blh": "Set activation_split_dims_mapping",
    },
    layers.RelativeBias: {"_relative_position_bucket": "Override __call__"},
    layers.FullSoftmax: {"_compute_xent logits_to_logp": "Override get_logits or __call__"},
    layers.GShardSharedEmbeddingSoftmax: {"compute_z_loss logits_to_logp": "Override get_logits or __call__"},
    layers.Transformer: {"_setup_attention": "Set tr_atten_tpl, or override setup"},
    layers.StackedTransformer: {"_clone_layer_params": "Give transformer_layer_params_tpl a list of templates"},
    layers.TransformerLm: {
        "_prepare_input _emb_lookup _add_pos_emb": "Override the embedding's emb_lookup, or set position_emb_tpl",
        "_softmax_xent": "Override compute_loss",
    },
    layers.LanguageModel: {"_prepare_predict_data": "Override compute_predictions"},
    layers.Dropout: {"_dropout": "Override __call__"},
    layers.TransformerFeedForwardMoe: {
        "_get_weights _dispatch_and_combine_expert_outputs _combine_top2_expert_outputs": "Override branch",
    },
    trainer.BaseInput: {
        "get_next_padded peek_padded": "Override get_next",
        "get_batch_size get_global_batch_size": "Set batch_size",
        "reshard_for_pmap reshard_for_spmd": "Set train.inputs_split_mapping",
        "save restore _get_state_internal _set_state_internal": "Define get_state and set_state",
    },
    LingvoInputAdaptor: {"_initialize _get_batch _update_file_random_seed": "Subclass BaseInput"},
    SyntheticLmData: {
        "_InputBatch _PreprocessInputBatch GetPreprocessedInputBatch": "Subclass BaseInput",
        "InfeedBatchSize GlobalBatchSize": "Set batch_size",
    },
    BaseOptimizer: {"get_grad_transformation": "Override _get_raw_grad_transformation"},
    trainer.Learner: {
        "get_grad_tx scale_gradients update_states apply_gradient": "Override update, or subclass the optimizer",
        "plot_learning_rate get_individual_grad_norms": "Remove it, or override update",
    },
    trainer.SingleTask: {
        "apply_init_checkpoint_rules _apply_init_checkpoint_rule": "Use INIT_FROM and INIT_SKIP",
        "create_train_state create_opt_states maybe_adjust_train_state": "Remove it",
        "create_train_state_partition_specs create_train_state_padded_shapes": "Remove it",
        "create_train_state_unpadded_shapes": "Remove it",
    },
    BaseExperiment: {
        "partitioner executor train_programs eval_programs decode_programs": "Remove it, or write a callback",
        "search sub_experiments": "List the values to try in SWEEP",
        "get_input_specs_provider_params": "Remove it, since shapes come from the training input",
    },
}

_RUNS_CALL = "Remove it, since decoding runs the same methods as training"
# Pax calls these only when it decodes, so they do not stand in the way of training.
_NOT_CALLED_IN_DECODING: Table = {
    layers.BaseLayer: {
        "extend_step init_states transform_decode_state lazy_broadcast_prefix": _RUNS_CALL,
        "right_align_decode_state_with_prefix extend_decode_state": _RUNS_CALL,
    },
    layers.DotProductAttention: {"_dot_atten_one_step _dot_atten_one_step_from_qkv": _RUNS_CALL},
    layers.BaseModel: {"decode decode_with_params process_decode_out _prepare_decode_data": _RUNS_CALL},
}


def check_job(experiment: BaseExperiment, job: Job) -> None:
    """Refuses a job that holds a stand-in, or a class with a method of Pax's that would have no effect."""
    configs = [job.task_config, job.train_input, *job.eval_inputs]
    for node in [experiment, *(node for node, _ in daglish.iterate(configs))]:
        stand_ins.refuse(node)
        cls: Any = fdl.get_callable(node) if isinstance(node, fdl.Buildable) else type(node)
        if isinstance(cls, type) and (problem := _problem(cls, is_decoding=False)):
            raise ConfigError(problem)


def check_layer(cls: type) -> None:
    """Refuses a layer class with a method of Pax's that Rebec never calls.

    It runs as each layer is built, since `check_job` misses a layer that has no config in the task.
    """
    if problem := _problem(cls, is_decoding=False):
        usage.object_to(problem)
    if context.current().is_decoding and (problem := _problem(cls, is_decoding=True)):
        raise ConfigError(problem)


@functools.cache
def _problem(cls: type, is_decoding: bool) -> str | None:
    """Returns an error message for the class's first method of Pax's that Rebec never calls, or None.

    With `is_decoding`, it checks the methods that Pax calls only to decode.
    """
    never, in_decoding = _advice(cls, _NEVER_CALLED), _advice(cls, _NOT_CALLED_IN_DECODING)
    for name, advice in (in_decoding if is_decoding else never).items():
        owner = next((parent for parent in cls.__mro__ if _code_of(vars(parent).get(name))), None)
        if owner and not _calls_itself(cls, name, uncalled={*never, *in_decoding}):
            when = " when it decodes" if is_decoding else ""
            return f"{owner.__name__} defines {name}(), a method of Pax's that Rebec never calls{when}. {advice}."
    return None


def _advice(cls: type, table: Table) -> dict[str, str]:
    """Maps each method that `table` lists for this class to advice on what to do instead."""
    rows = [row for base, rows in table.items() if issubclass(cls, base) for row in rows.items()]
    return {name: advice for names, advice in rows for name in names.split()}


def _calls_itself(cls: type, name: str, uncalled: set[str]) -> bool:
    """Returns whether the class uses its own method `name`, from any method that is not in `uncalled`."""
    members = [member for parent in cls.__mro__ for key, member in vars(parent).items() if key not in uncalled]
    return any(name in _read_from_self(code) for code in filter(None, map(_code_of, members)))


def _code_of(member: object) -> types.CodeType | None:
    """Returns the code of a method or a property, or None for any other member of a class."""
    function = member.fget if isinstance(member, property) else member
    if not isinstance(function, types.FunctionType | classmethod | staticmethod):
        return None
    return getattr(inspect.unwrap(function), "__code__", None)  # type: ignore[arg-type]


def _read_from_self(code: types.CodeType) -> Iterator[str]:
    """Yields the attributes that the code reads from `self` or `cls`."""
    for load, read in itertools.pairwise(dis.get_instructions(code)):
        variable = load.argval[-1] if isinstance(load.argval, tuple) and load.argval else load.argval
        if read.opname in ("LOAD_ATTR", "LOAD_METHOD") and variable in ("self", "cls"):
            yield read.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _read_from_self(constant)
