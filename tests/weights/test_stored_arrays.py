"""Weights are read and written in parts, and come out as if they had been whole."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from rebec.core import tensor_files
from rebec.core.errors import ConfigError
from rebec.core.stored_arrays import StoredArray
from rebec.experiments.open_models import tensors
from rebec.experiments.open_models.tensors import LAYER, Tensor
from rebec.weights import checkpoints, chunked
from rebec.weights.state import TrainState

VALUES = np.random.default_rng(0).standard_normal((3, 12, 10), np.float32)


def stored(arrays):
    return {name: StoredArray.of(array) for name, array in arrays.items()}


def test_a_chain_of_views_reads_only_its_own_values():
    boxes = []
    array = StoredArray(VALUES.shape, VALUES.dtype, lambda box: boxes.append(box) or VALUES[box])
    view = StoredArray.stacked([array[2], array[0]]).transposed().unflattened(4)[1, 2:5, 1:, 1:3]
    np.testing.assert_array_equal(view, VALUES[0].T.reshape(10, 3, 4)[2:5, 1:, 1:3])
    assert boxes == [(slice(0, 1), slice(4, 12), slice(2, 5))]


def test_the_library_reads_a_file_that_was_written_in_blocks(monkeypatch):
    monkeypatch.setattr(tensor_files, "_BLOCK_SIZE", 25)
    arrays = {"flags": np.array([True, False, True]), "é": VALUES.swapaxes(1, 2), "count": np.array(7, np.int32)}
    tensor_files.write(Path("file"), stored(arrays), {"step": "3"}, "float16")
    expected = arrays | {"é": arrays["é"].astype(np.float16)}
    for found in (safetensors.numpy.load_file("file"), tensor_files.read(Path("file"))):
        for name, array in expected.items():
            np.testing.assert_array_equal(np.asarray(found[name]), array, strict=True)
    with pytest.raises(ConfigError, match="too large for float16"):
        tensor_files.write(Path("file"), stored({"w": np.float32([1e5])}), {}, "float16")


def test_a_checkpoint_is_checked_and_read_in_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_BYTES", 200)
    weights = {"stacked/w": jnp.asarray(VALUES), "narrow": jnp.bfloat16(VALUES[0]), "count": jnp.int32(-5)}
    saver = checkpoints.Saver(Path("run").absolute())
    saver.save(TrainState(jnp.int32(1), weights, {"count": jnp.int32(1)}), checkpoints.Progress(step=1))
    saver.close()
    (checkpoint,) = checkpoints.saved(Path("run"))
    assert len(list(chunked.Reader(checkpoint.folder / "weights").chunks("stacked/w"))) >= VALUES.nbytes / 200
    opened = checkpoint.open_weights()
    for name, array in jax.device_get(weights).items():
        np.testing.assert_array_equal(np.asarray(opened[name]), array, strict=True)
    np.testing.assert_array_equal(opened["stacked/w"][1, 3:9], VALUES[1, 3:9])

    monkeypatch.setattr("rebec.core.storage.RETRY_PAUSES_S", [0])
    checkpoint._manifest["arrays"]["weights"]["stacked/w"]["checksum"] ^= 1
    with pytest.raises(checkpoints.DamagedError, match="stacked/w does not match"):
        checkpoint.open_weights()


def test_fused_tensors_and_experts_go_both_ways():
    up, gate = f"{LAYER}/up", f"{LAYER}/gate"
    table = {
        "embed": Tensor((tensors.EMBEDDING,)),
        **tensors.attention("layers.{}.qkv", "query", "key", "value", is_transposed=True),
        "layers.{}.experts.{}.gate": Tensor((gate,), is_transposed=True),
        "layers.{}.experts.{}.up": Tensor((up,), is_transposed=True),
        "layers.{}.experts.gate_up": Tensor((gate, up), is_transposed=True),
    }
    shared = {"embed": VALUES[1], "layers.0.qkv.weight": VALUES[0]}
    apart = {f"layers.0.experts.{n}.gate": VALUES[n, :6] for n in range(3)}
    apart |= {f"layers.0.experts.{n}.up": VALUES[n, 6:] for n in range(3)}
    for experts in (apart, {"layers.0.experts.gate_up": VALUES}):
        weights = tensors.as_weights("model", stored(shared | experts), table, "", tensors.Heads(4, 1, 2))
        np.testing.assert_array_equal(weights[up.format(0)], VALUES[:, 6:].swapaxes(1, 2))
        key = weights[f"{LAYER.format(0)}/self_attention/key/w"]
        np.testing.assert_array_equal(key, VALUES[0, 8:10].T[:, None])
        written = tensors.as_tensors(weights, table)
        assert written.keys() == (shared | apart).keys()
        for name, array in (shared | apart).items():
            np.testing.assert_array_equal(written[name], array)
