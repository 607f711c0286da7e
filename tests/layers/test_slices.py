"""Each slice of a stacked weight has the name of its layer in the unrolled model."""

import sys

import pytest

from rebec.core.mesh import Devices
from rebec.layers.weights import ModelReport, StoredPaths
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import resolve
from support import SMALL, experiment


def test_a_stack_reports_the_names_that_its_stored_paths_give():
    model = experiment(**SMALL | {"NUM_LAYERS": 3, "USE_REPEATED_LAYER": True})
    blocks_of_two = Overrides({"model.lm_tpl.stacked_transformer_tpl.block.num_layers": "2"})
    weights = resolve(model, blocks_of_two, devices=Devices(1)).job.check(Devices(1)).weights
    path = "lm/transformer/repeat/sub/x_layers_1/layer_norm/scale"
    assert weights[path].unrolled_paths == tuple(f"lm/transformer/x_layers_{n}/layer_norm/scale" for n in (1, 3, 5))
    stored = StoredPaths(weights)
    for path, weight in weights.items():
        assert stored.unrolled(path, 3 if weight.stack else 1) == weight.unrolled_paths


def name_reported(layers):
    report = ModelReport()
    report.add_block(("stack",), layers)
    return [report.unrolled_paths(("stack", f"x_layers_{index}", "w")) for index in range(layers)]


def name_stored(layers):
    paths = [f"stack/x_layers_{index}/w" for index in range(layers)]
    stored = StoredPaths(paths)
    return [stored.unrolled(path, 1) for path in paths]


@pytest.mark.parametrize("name", [name_reported, name_stored])
def test_the_work_of_naming_is_linear_in_the_depth(name):
    def count_calls(layers):
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            names = name(layers)
        finally:
            sys.setprofile(None)
        assert names[-1] == (f"stack/x_layers_{layers - 1}/w",)
        return len(events)

    assert count_calls(300) <= 3.1 * count_calls(100)
