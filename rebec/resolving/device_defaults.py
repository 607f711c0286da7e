"""Chooses the dtype and the rematerialization policy for the device, where an experiment's knob is None.

This comes after `task()` and the flags, and fills only what they left unset.
"""

import dataclasses

import jax
import jax.numpy as jnp
from fiddle import selectors

from rebec.core import hardware, memory, processes
from rebec.core.classes import is_shipped
from rebec.core.hardware import Hardware
from rebec.core.mesh import Devices
from rebec.experiments.base import BaseExperiment
from rebec.experiments.knobs import knob_declarations, raw_knob, reads
from rebec.layers import AutodiffCheckpointType as Policy
from rebec.layers import StackedTransformerRepeated, any_model
from rebec.planning import search, tracing
from rebec.resolving.overrides import Overrides
from rebec.trainer.job import Job

# For each knob, its values for 32 and for 16 bits, and what each puts in the model's `fprop_dtype`.
_DTYPES: dict[str, dict[object, object]] = {
    "FPROP_DTYPE": {"float32": jnp.float32, "bfloat16": jnp.bfloat16},
    "ENABLE_BFLOAT16": {False: None, True: jnp.bfloat16},
}
# The policies, from the fastest to the one that needs least memory. The first recomputes no matmul with a weight.
_POLICIES = (Policy.SAVE_DOT_EXCEPT_LOGITS, Policy.SAVE_DOT_EXCEPT_LOGITS_FFN1, Policy.SAVE_NOTHING)
# The planner may count on this share of the memory. A wrong guess would stop the run, and a CPU has other programs.
_ACCELERATOR_SHARE = 0.85
_CPU_SHARE = 0.6


def has_chosen_dtype(job: Job) -> bool:
    """Returns whether the job's dtype was left to the device, so that it may differ on another device."""
    return any(knob in job.chosen for knob in _DTYPES)


def with_dtype(job: Job, experiment: BaseExperiment, overrides: Overrides, has_bfloat16: bool) -> Job:
    """Returns the job with its model's `fprop_dtype` filled in, if the experiment leaves that to the device.

    A run keeps the dtype that it started with on any device, since another would change its numbers.
    """
    knob = next((knob for knob in _DTYPES if _is_open(experiment, knob)), None)
    if knob is None or "model.fprop_dtype" in overrides.settings:
        return job
    if not any_model.leaves_dtype_open(job.task_config.model):
        return job
    wide, narrow = _DTYPES[knob]
    value = overrides.chosen.get(knob, narrow if has_bfloat16 else wide)
    job.task_config.model.fprop_dtype = _DTYPES[knob][value]
    return dataclasses.replace(job, chosen={**job.chosen, knob: value})


def with_recomputation(
    job: Job, experiment: BaseExperiment, overrides: Overrides, devices: Devices, kind: Hardware | None
) -> Job:
    """Returns the job with the fastest checkpoint policy that fits in memory, for repeated layers that set none.

    The memory is that of `kind`, or of the devices at hand if `kind` is None. A run keeps its policy while that fits.
    """
    stacks = selectors.select(job.task_config, StackedTransformerRepeated, match_subclasses=False, check_nonempty=False)
    unset = [stack for stack in stacks if "checkpoint_policy" not in stack.__arguments__]
    if not unset or not _is_open(experiment, "CHECKPOINT_POLICY"):
        return job
    work = tracing.measure(job, job.sample_batch())
    budget = _with_margin(kind)

    def fits(policy: Policy) -> bool:
        with_policy = work._replace(stack=work.stack._replace(policy=policy))
        return any(estimate.fits for estimate in search.rank(with_policy, budget, devices, only=job.mesh_shape))

    earlier = overrides.chosen.get("CHECKPOINT_POLICY")
    candidates = (Policy[earlier], *_POLICIES) if earlier else _POLICIES
    policy = next(filter(fits, candidates), _POLICIES[-1])
    for stack in unset:
        stack.checkpoint_policy = policy
    return dataclasses.replace(job, chosen={**job.chosen, "CHECKPOINT_POLICY": policy.name})


def _with_margin(kind: Hardware | None) -> Hardware:
    if kind:
        return kind._replace(memory=_ACCELERATOR_SHARE * kind.memory)
    share = _CPU_SHARE if jax.default_backend() == "cpu" else _ACCELERATOR_SHARE
    capacities = processes.gather(memory.capacity(jax.device_count()))  # The user may have lowered JAX's share.
    return hardware.for_planning()._replace(memory=share * min(capacities.values()))


def _is_open(experiment: BaseExperiment, knob: str) -> bool:
    """Returns whether a built-in knob is read and is None, which lets Rebec choose its value for the device.

    A knob that the user has declared does not count, since None may mean something else there.
    """
    owner, _ = knob_declarations(experiment).get(knob, (object, None))
    return is_shipped(owner) and knob in reads(experiment).by_class and raw_knob(experiment, knob) is None
