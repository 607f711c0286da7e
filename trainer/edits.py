"""Refuses an edit of a field that does not reach the built model or its optimizer.

Fiddle's history tells which fields the user has set. Such an edit has reached the model if a parent reads it from its
template, or if the layer is built with that value and then reads it.
"""

import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import fiddle as fdl
import jax
from fiddle import history

import rebec
from rebec.core import tags
from rebec.core.classes import is_shipped
from rebec.core.config import (
    Config,
    HasConfig,
    are_same,
    config_fields,
    configs_in,
    configs_with_paths,
    declarations,
)
from rebec.core.errors import ConfigError
from rebec.layers import usage
from rebec.layers.usage import CLASS, Usage
from rebec.runs import settings
from rebec.trainer.program import Program

# The last three lie beside the first in a copy of the source that has no links.
_PACKAGE = (
    os.path.join(rebec.__path__[0], ""),
    *(os.path.join(rebec.__path__[-1], name, "") for name in ("experiments", "layers", "trainer")),
)
# Pax's own files make these edits, and Pax ignores them. The last three come from its `maybe_setup_moe_params`.
_IGNORED_BY_PAX = {
    "softmax_tpl.feed_forward_tpl.activation_tpl": ("SiLU", "Swish"),
    "moe_layer_tpl.relu_dropout_prob": (0,),
    "moe_layer_tpl.residual_dropout_prob": (0,),
    "moe_layer_tpl.norm_policy": ("pre",),
}


class Edit(NamedTuple):
    path: str
    name: str  # Of the field, or CLASS.
    value: Any
    number: int  # Of its entry in Fiddle's history.
    place: str  # Where the user made it.
    must_be_built: bool
    must_be_read: bool
    above: Mapping[str, Any]  # The fields of the configs that enclose this one, by path, from the outermost.
    knob: str | None = None  # The knob that made it, if one did. It is enough that one of a knob's edits arrives.


def made_by_user(task: Config[Any], flags: Collection[str]) -> list[Edit]:
    """The edits of the model and the learner that flags or the user's code have made."""
    configs = dict(configs_with_paths(task))
    edits: list[Edit] = []
    for path, config in configs.items():
        is_traced = f"{path}.".startswith(("model.", "train.learner."))
        if is_traced and isinstance(config, Config) and inspect.isclass(config.cls):
            edits += _edits_of(path, configs, flags) if issubclass(config.cls, HasConfig) else []
    return [edit for edit in edits if not _is_ignored_by_pax(edit)]


def made_by_knob(task: Config[Any], knob: str, paths: Collection[str]) -> list[Edit]:
    """The edits at the paths that a knob sets. There are none if it also sets something that cannot be checked."""
    edits = [edit for edit in made_by_user(task, paths) if edit.path in paths and edit.must_be_built]
    is_whole = {edit.path for edit in edits} == set(paths)
    return [edit._replace(place=f"from {knob}", knob=knob) for edit in edits] if is_whole else []


def _edits_of(at: str, configs: dict[str, Any], flags: Collection[str]) -> Iterator[Edit]:
    config = configs[at]
    for name, value in {CLASS: config.cls, **config.__arguments__}.items():
        path = at if name == CLASS else f"{at}.{name}"
        entries = [x for x in config.__argument_history__.get(name, ()) if x.kind is history.ChangeKind.NEW_VALUE]
        is_flag = path in flags
        if name == "name" or not entries or (entries[-1].location.filename.startswith(_PACKAGE) and not is_flag):
            continue
        holders = {x: fdl.get_callable(configs[x]) for x in configs if x != path and path.startswith(x and f"{x}.")}
        marks = settings.tags_at(path, lambda owner: [fdl.get_callable(configs[owner])] if owner in configs else [])
        default = getattr(config.cls, name, ...)
        # A size of 0 and a None stand for "not set". To switch off what is not there asks for nothing either.
        is_unset = default is value is None or (type(default) is int and are_same(value, 0) and default == 0)
        if is_unset or tags.Layout in marks or (name == CLASS and _is_default_class(path, value, configs)):
            continue
        asks = name == CLASS or not (value is None or are_same(value, default) or configs_in(value))
        asks &= tags.Inert not in marks
        # The user's own classes may use a field in ways that no trace shows, as in a method for decoding.
        is_ours = is_shipped(declarations(config.cls).get(name, (config.cls,))[0])
        must_be_built = asks and (is_flag or all(is_shipped(cls) for x, cls in holders.items() if x != at))
        must_be_read = asks and name != CLASS and (is_flag or is_ours)
        enclosing = [(x, config_fields(configs[x])) for x in holders if x not in (at, "")]
        above = {f"{x}.{field}": setting for x, fields in enclosing for field, setting in fields.items()}
        location = entries[-1].location
        place = "a flag" if is_flag else f"{os.path.basename(location.filename)}, line {location.line_number}"
        number = entries[-1].sequence_id
        yield Edit(path, name, value, number, place, must_be_built, must_be_read, above)


def _is_default_class(path: str, cls: type, configs: dict[str, Any]) -> bool:
    owner, _, field = path.rpartition(".")
    fresh = config_fields(Config(fdl.get_callable(configs[owner]))).get(field) if owner in configs else None
    return getattr(fresh, "cls", None) is cls


def _is_ignored_by_pax(edit: Edit) -> bool:
    values = [x for ending, values in _IGNORED_BY_PAX.items() if edit.path.endswith(ending) for x in values]
    return bool(values) and _shown(edit.value) in values


def checked(edits: Sequence[Edit], build: Callable[[], Program]) -> Program:
    """Returns the program that `build` makes from the config, unless one of the edits has no effect on it."""
    with usage.watch({edit.name for edit in edits}) as seen:
        program = build()
        # Building it has traced the model's first pass. The other traces are seldom needed, and the cheapest is first.
        for trace in (_trace_optimizer, _trace_training, _trace_evaluation):
            if not seen.objections and any(not _is_overwritten(edit, seen) for edit in _lost(edits, seen)):
                trace(program)
    if problems := [*seen.objections, *(_problem(edit, seen) for edit in _lost(edits, seen))]:
        raise ConfigError(problems[0])
    return program


def _lost(edits: Sequence[Edit], seen: Usage) -> list[Edit]:
    arrived = {edit.knob for edit in edits if edit.knob and not _problem(edit, seen)}
    return [edit for edit in edits if edit.knob not in arrived and _problem(edit, seen)]


def _problem(edit: Edit, seen: Usage) -> str | None:
    if edit.number in seen.consulted:
        return None
    subject = f"{edit.path}={_shown(edit.value)} ({edit.place}) has no effect"
    if not (built := seen.built.get(edit.number)):
        return (
            f"{subject}: with these settings, that part is never built. Leave it out." if edit.must_be_built else None
        )
    if _is_overwritten(edit, seen):
        source = _source(edit, built[0])
        way_out = f"Set {source} instead." if source else "Leave it out, since it follows from other settings."
        return f"{subject}: a layer above makes it {_shown(built[0])}. {way_out}"
    if edit.must_be_read and not any(are_same(edit.value, value) for value in seen.read[edit.name]):
        return f"{subject}: with these settings, nothing reads it. Leave it out, or switch on what it is for."
    return None


def _source(edit: Edit, built: Any) -> str | None:
    """Returns the outermost field that hands this value down. An edit of one in between would be overwritten too."""
    names = {path: path.rpartition(".")[2] for path in edit.above}
    holding = [path for path, value in edit.above.items() if _is_kept(value, built)]
    for path, name in names.items():
        if name == edit.name and (path in holding or edit.above[path] is None):
            return path
    # A size may change its name on the way, as model_dims becomes input_dims.
    sizes = [path for path in holding if names[path].endswith("_dims")]
    is_clear = edit.name.endswith(("_dim", "_dims")) and len({names[path] for path in sizes}) == 1
    return sizes[0] if is_clear else None


def _is_overwritten(edit: Edit, seen: Usage) -> bool:
    built = seen.built.get(edit.number, [])
    return bool(built) and not any(_is_kept(edit.value, value) for value in built)


def _is_kept(value: Any, built: Any) -> bool:
    """A parent fills in the sizes of a template, so of a config only the class counts."""
    if isinstance(value, fdl.Buildable) and isinstance(built, fdl.Buildable):
        return fdl.get_callable(value) == fdl.get_callable(built)
    return bool(configs_in(value) and configs_in(built)) or are_same(value, built)


def _shown(value: Any) -> Any:
    return settings.flatten(value, "value")["value"]


def _trace_optimizer(program: Program) -> None:
    """On one weight, which is enough to read its fields."""
    path, weight = max(program.model.trained_of(program.weights).items(), key=lambda item: item[1].size)

    def update(params: Any) -> Any:
        state = program.learner.transformation({path: weight}).init(params)
        return program.learner.update({path: weight}, params, params, state)

    try:
        jax.eval_shape(update, {path: program.abstract_state.weights[path]})
    except Exception:  # An optimizer may need all of the weights, as one with a mask does. The whole step has them.
        return


def _trace_training(program: Program) -> None:
    """Not through the program's jitted steps, which would keep a trace from before its kernels are chosen."""
    jax.eval_shape(lambda *args: program._train_step(*args), program.abstract_state, program.abstract_batch)


def _trace_evaluation(program: Program) -> None:
    weights, batch = program.abstract_state.weights, program.abstract_batch
    jax.eval_shape(lambda *args: program.scorer._eval_step(*args), weights, batch)
