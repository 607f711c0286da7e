"""The tests run with the shapes in Rebec's annotations checked."""

import numpy as np
import pytest
from jaxtyping import TypeCheckError

from rebec.layers.kernels.cross_entropy import argmax
from rebec.layers.masks import may_share_a_segment


def test_an_axis_must_have_one_size_in_all_arguments():
    ids = np.ones((2, 5), np.int32)
    assert may_share_a_segment(ids, ids[:, :3]).shape == (2,)
    with pytest.raises(TypeCheckError, match="others"):
        may_share_a_segment(ids, np.ones((3, 5), np.int32))


@pytest.mark.parametrize("logits", [np.ones((), np.float32), np.ones(4, np.int32)])
def test_a_wrong_rank_or_dtype_is_caught(logits):
    with pytest.raises(TypeCheckError, match="logits"):
        argmax(logits)
