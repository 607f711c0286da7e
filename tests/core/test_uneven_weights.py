"""A mesh axis that does not divide its dimension still shards a large weight."""

import pytest
from jax.sharding import PartitionSpec as P

from rebec.core import mesh as meshes
from rebec.core import sharding


@pytest.mark.parametrize(
    ("spec", "shape", "fitted"),
    [
        (P("data", None, "mdl"), (32, 2048, 8192), P(None, "data", "mdl")),
        (P("data", None, "mdl"), (32, 100, 8192), P(None, None, ("mdl", "data"))),
        (P("data", "mdl"), (4096, 50257), P(("data", "mdl"), None)),
        (P("data", "mdl"), (4097, 50257), P(None, None)),  # No dimension divides.
        (P("data", "mdl"), (4096, 7), P("data", None)),  # The weight is small.
        (P("data", "mdl"), (2**20, 1), P("data", None)),
    ],
)
def test_an_axis_moves_to_the_longest_dimension_that_it_divides(spec, shape, fitted):
    assert sharding.fit_weight_spec(spec, shape, meshes.abstract([512, 8], ["data", "mdl"])) == fitted
