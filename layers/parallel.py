"""A dense layer for building tensor-parallel models by hand."""

from typing import Any, Literal

from jaxtyping import Array, Float

from rebec.core.errors import ConfigError
from rebec.core.hints import Natural
from rebec.layers.base import BaseLayer
from rebec.layers.initializers import WeightInit
from rebec.layers.weights import WeightHParams

_BATCH = ("replica", "data")

# For each mode: the split of the weight [input, output], then that of the first and last dimension of the input and
# of the output. The two 3D modes swap `data` and `mdl`, so one after the other restores the layout.
_MODES: dict[str, tuple[Any, Any, Any]] = {
    "data": (None, None, None),
    "col": ((None, "mdl"), (_BATCH, None), (_BATCH, "mdl")),
    "row": (("mdl", None), (_BATCH, "mdl"), (_BATCH, None)),
    "3d": (("data", ("mdl", "replica")), (("replica", "mdl"), "data"), (_BATCH, "mdl")),
    "3d_back": (("mdl", ("data", "replica")), (_BATCH, "mdl"), (("replica", "mdl"), "data")),
}


class ParallelLinear(BaseLayer):
    """x·w + b on a replica/data/mdl mesh. Follow "col" with "row", and "3d" with "3d_back"."""

    input_dims: Natural = 0
    output_dims: Natural = 0
    parallel: Literal["data", "col", "row", "3d", "3d_back"] = "data"
    has_bias: bool = True
    skip_bias_add: bool = False  # Returns (product, bias), with None for the bias of a layer that has none.
    weight_init: WeightInit | None = WeightInit.GaussianSqrtFanAvg()

    supports_cache = True

    def __post_init__(self) -> None:
        if self.parallel not in _MODES:
            raise ConfigError(f"parallel={self.parallel!r} must be one of {', '.join(_MODES)}.")
        object.__setattr__(self, "matmul_3d", self.parallel.startswith("3d"))
        super().__post_init__()

    def setup(self) -> None:
        wt = _MODES[self.parallel][0]
        shape, names = (self.input_dims, self.output_dims), ("input", "output")
        self.create_variable("w", WeightHParams(shape, self.weight_init, tensor_split_dims_mapping=wt, dim_names=names))
        if self.has_bias:
            init, split = WeightInit.Constant(0.0), wt and wt[1:]
            self.create_variable(
                "b", WeightHParams(shape[1:], init, tensor_split_dims_mapping=split, dim_names=names[1:])
            )

    def __call__(self, inputs: Float[Array, "B ... input"]) -> Array | tuple[Array, Array | None]:
        wt, *ends = _MODES[self.parallel]
        x_split, y_split = (pair and (pair[0], *[None] * (inputs.ndim - 2), pair[1]) for pair in ends)
        product = self.project(self.shard(inputs, x_split), self.theta.w, wt, y_split)
        bias = self.theta.b if self.has_bias else None
        if self.skip_bias_add:
            return product, bias
        return product if bias is None else product + bias
