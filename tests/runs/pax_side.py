"""Pax's optimizers in plain NumPy, and writers of its two checkpoint formats."""

import json
from pathlib import Path

import jax
import numpy as np
import tensorstore
from flax import serialization

from support import nested

UNUSED = np.zeros(1, np.float32)


def corrected(beta, t):
    return beta * (1 - beta ** (t - 1)) / (1 - beta**t)


def clipped(update, threshold):
    return update / max(1, np.sqrt(np.mean(update**2)) / threshold)


def adam(settings, grad, slots, t, rate):
    """Returns the amount to subtract before weight decay, and the new slots, whose moments are bias-corrected."""
    first, second = corrected(settings.beta1, t), corrected(settings.beta2, t)
    m = first * slots.get("m", 0) + (1 - first) * grad
    v = second * slots.get("v", 0) + (1 - second) * grad**2
    update = clipped(m / (np.sqrt(v + settings.epsilon_root) + settings.epsilon), settings.clip_threshold)
    return rate * update, {"m": np.float32(m), "v": np.float32(v)}


def adafactor(settings, grad, slots, t, rate):
    """Like `adam`, with momentum in int8."""
    rho, square = corrected(settings.decay_adam, t), grad**2 + settings.epsilon1_grad_sq_reg
    vr = vc = v = UNUSED
    if grad.ndim > 1:
        vr = rho * slots.get("vr", 0) + (1 - rho) * square.mean(-1)
        vc = rho * slots.get("vc", 0) + (1 - rho) * square.mean(-2)
        update = grad / np.sqrt(vr / vr.mean(-1, keepdims=True))[..., None] / np.sqrt(vc)[..., None, :]
    else:
        v = rho * slots.get("v", 0) + (1 - rho) * square
        update = grad / np.sqrt(v)
    momentum = slots.get("m", 0) * slots.get("m_scale", 0)
    delta = settings.beta1 * momentum + (1 - settings.beta1) * rate * clipped(update, settings.clip_threshold)
    scale = np.abs(delta).max(0) / 127
    floats = {"m_scale": scale, "vr": vr, "vc": vc, "v": v}
    code = np.round(delta / np.where(scale > 0, scale, 1)).astype(np.int8)
    return delta, {"m": code} | {slot: np.asarray(x, np.float32) for slot, x in floats.items()}


def is_stacked(path):
    return "repeat/sub" in path


def updated(rule, settings, params, grads, slots, count):
    """Returns the weights and slots, both by path, after the update that follows `count` updates."""
    grads = {path: np.float64(grad) for path, grad in grads.items()}
    factor = min(1, settings.clip_gradient_norm_to_value / np.sqrt(sum((grad**2).sum() for grad in grads.values())))
    rate = float(settings.get_learning_rate(count))
    new_params, new_slots = {}, {}
    for path, weight in params.items():
        grad, own = factor * grads[path], slots.get(path, {})
        if is_stacked(path):
            layers = [{slot: x[layer] for slot, x in own.items()} for layer in range(len(grad))]
            results = [rule(settings, *layer, count + 1, rate) for layer in zip(grad, layers, strict=True)]
            delta, new_slots[path] = jax.tree.map(lambda *each: np.stack(each), *results)
        else:
            delta, new_slots[path] = rule(settings, grad, own, count + 1, rate)
        new_params[path] = np.float32(weight - delta - rate * settings.weight_decay * weight)
    return new_params, new_slots


def read_zarr(folder):
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(Path(folder).absolute())}}
    return tensorstore.open(spec).result().read().result()


def leaves(step, count, params, slots, separator="#"):
    """Returns the arrays of a checkpoint by their names in the zarr format."""
    arrays = {"step": np.uint32(step)}
    has_groups = any(map(is_stacked, params))
    for path, weight in params.items():
        name = f"params.{path.replace('/', '.')}"
        stack = weight.shape[:1] if is_stacked(path) else ()
        group = separator.join(["p", str(len(weight)), "i-1"]) if stack else "no_prefix"
        chain = f"opt_states_0.{group}" if has_groups else "opt_states_0"
        arrays[f"mdl_vars.{name}"] = weight
        arrays |= {f"{chain}_{entry}.count": np.full(stack, count, np.int32) for entry in range(4)}
        arrays |= {f"{chain}_2.{slot}.{name}": x for slot, x in slots[path].items()}
    return arrays


def write_zarr(folder, arrays, pads=None):
    """Writes a checkpoint. `pads` maps the size of an axis to the size that it is padded to."""
    shapes = {}
    for name, array in arrays.items():
        if name.startswith("mdl_vars"):
            shapes[name.replace(".", "/")] = {"unpadded_shape": array.shape}
        if array.ndim and pads:
            array = np.pad(array, [(0, pads.get(size, size) - size) for size in array.shape], constant_values=7)
        store = {"driver": "file", "path": str(Path(folder, "state", name).absolute())}
        spec = {"driver": "zarr", "kvstore": store, "context": {"file_io_sync": False}}
        tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape).result().write(array).result()
    Path(folder, "metadata").mkdir()
    Path(folder, "metadata/metadata").write_text(json.dumps({"train_state_metadata": nested(shapes)}))


def write_msgpack(folder, step, count, params, slots):
    """Writes a checkpoint of a model with one stack of layers, and so with two groups of slots."""

    def text_of(tree):
        return str(jax.tree.structure(tree)).removeprefix("PyTreeDef(")[:-1]

    def nested_map(entries):
        return f"CustomNode(NestedMap[{tuple(entries)}], [{', '.join(entries.values())}])"

    flat, groups = [np.uint32(step), *jax.tree.leaves(nested(params))], {}
    for stacked in (False, True):
        own = {path: each for path, each in slots.items() if is_stacked(path) == stacked}
        stack = params[min(own)].shape[:1] if stacked else ()
        counter = {"count": np.full(stack, count, np.int32)}
        by_slot = {slot: {"params": nested({path: own[path][slot] for path in own})} for slot in sorted(own[min(own)])}
        chain = [counter, counter, counter | by_slot, counter]
        flat += jax.tree.leaves(chain)
        entries = [nested_map({key: text_of(tree) for key, tree in entry.items()}) for entry in chain]
        groups[f"p#{stack[0]}#" if stack else "no_prefix"] = f"({', '.join(entries)})"
    tree = (
        f"PyTreeDef(CustomNode(TrainState[()], [*, {text_of({'params': nested(params)})}, [{nested_map(groups)}], ()]))"
    )
    content = {"flattened_state": list(map(np.asarray, flat)), "str_pytree_state": tree}
    Path(folder, "state").mkdir(parents=True)
    Path(folder, "state/checkpoint").write_bytes(serialization.msgpack_serialize(content))
