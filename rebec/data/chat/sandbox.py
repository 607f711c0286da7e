"""Runs a Jinja template as Transformers does, and notes which message each stretch of the text belongs to.

A stretch belongs to a message if the template writes it while a loop is at that message. The notes are taken beside the
text, so they cannot change it.
"""

import contextvars
import dataclasses
import datetime
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, sandbox, visitor
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.utils import Cycler, Joiner, Namespace

from rebec.data.chat import limits

Span = tuple[int, int]  # The offsets of a first character, and of the one after the last.

# Templates that ask for today's date get this one, which is also what Llama 3.2's writes when it has no clock.
_DATE = datetime.datetime(2024, 7, 26)
_DICT_ATTRIBUTES = frozenset(dir(dict))
# Templates read these all the time, and the sandbox takes long to find them harmless.
_SAFE_ATTRIBUTES: dict[type, set[str]] = {
    LoopContext: {"first", "last", "index", "index0"},
    str: {"strip", "lstrip", "rstrip", "startswith", "endswith", "split"},
    dict: {"get", "items"},
}


def run(template: str, variables: Mapping[str, Any], budget: limits.Budget) -> tuple[str, dict[int, list[Span]]]:
    """Returns the text of a template, and the stretches of it for the index of each of the `messages`."""
    program = compiled(template)
    messages = list(map(dict, variables["messages"]))  # A turn is known by its object, so none may occur twice.
    trace = _Trace(messages, budget)
    trace_token, budget_token = _trace.set(trace), limits.budget.set(budget)
    parts = []
    try:
        for part in program.root_render_func(
            program.new_context({**_GLOBALS, **variables, "messages": messages}, shared=True)
        ):
            parts.append(part)
            trace.written += len(part)
            if trace.written > limits.MAX_TEXT_CHARS:
                raise limits.LimitError(f"writes more than {limits.MAX_TEXT_CHARS:,} characters")
    finally:
        _trace.reset(trace_token)
        limits.budget.reset(budget_token)
    return "".join(parts), trace.stretches


@functools.lru_cache(maxsize=8)
def compiled(template: str) -> jinja2.Template:
    environment = _Environment()
    tree = _Instrumenter().visit(environment.parse(template))
    return environment.from_string(tree.set_lineno(1).set_environment(environment))


@dataclasses.dataclass
class _Loop:
    outer_turn: int | None  # The message that was being written when the loop began.
    item: object = None
    latest_turn: int = -1


class _Trace:
    """Follows the loops of one rendering."""

    def __init__(self, messages: Sequence[Mapping[str, Any]], budget: limits.Budget) -> None:
        self.budget = budget
        self.written = 0
        self.stretches: dict[int, list[Span]] = {}
        self.turns = {id(message): turn for turn, message in enumerate(messages)}
        self.loops = [_Loop(None)]  # The open loops, from the outermost, after one that stands for the whole template.
        self.turn: int | None = None
        self._messages = messages
        self._since = 0

    def turn_of_copy(self, role: object, after: int) -> int | None:
        """Returns the turn for which a template has built a message of its own, as Mistral's does."""
        later = range(after + 1, len(self._messages))
        return next((turn for turn in later if self._messages[turn]["role"] == role), None)

    def move_to(self, turn: int | None) -> None:
        if self.turn is not None and self._since < self.written:
            spans = self.stretches.setdefault(self.turn, [])
            start = spans.pop()[0] if spans and spans[-1][1] == self._since else self._since
            spans.append((start, self.written))
        self.turn, self._since = turn, self.written


_trace = contextvars.ContextVar[_Trace]("trace")


def _enter_loop(_: None) -> None:
    trace = _trace.get()
    trace.loops.append(_Loop(trace.turn))


def _next_item(item: object, literal_chars: int) -> None:
    trace = _trace.get()
    trace.budget.check_time()
    trace.budget.charge(literal_chars)
    loop = trace.loops[-1]
    loop.item = item
    turn = trace.turns.get(id(item))
    if turn is None and loop.outer_turn is None and isinstance(item, dict) and "role" in item:
        turn = trace.turn_of_copy(item["role"], after=loop.latest_turn)
    if turn is not None:
        loop.latest_turn = turn
    trace.move_to(loop.outer_turn if turn is None else turn)


def _leave_loop(_: None) -> None:
    trace = _trace.get()
    trace.move_to(trace.loops.pop().outer_turn)


_HOOKS = (
    _enter_loop,
    _next_item,
    _leave_loop,
    limits.add,
    limits.multiply,
    limits.power,
    limits.modulo,
    limits.written,
)


def _hook(function: Any, first: nodes.Expr, *others: nodes.Expr) -> nodes.Filter:
    """Returns a call of one of the `_HOOKS`. It is a filter, which is fast, under a name that no template can spell."""
    return nodes.Filter(first, f"rebec {function.__name__}", list(others), [], None, None)


class _Instrumenter(visitor.NodeTransformer):
    """Rewrites a template so that it reports its loops and keeps to its budget."""

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        self.generic_visit(node)
        name = node.target if isinstance(node.target, nodes.Name) else list(node.target.find_all(nodes.Name))[-1]
        literal_chars = sum(len(data.data) for data in node.find_all(nodes.TemplateData))
        node.body.insert(
            0, nodes.ExprStmt(_hook(_next_item, nodes.Name(name.name, "load"), nodes.Const(literal_chars)))
        )
        enter, leave = (nodes.ExprStmt(_hook(hook, nodes.Const(None))) for hook in (_enter_loop, _leave_loop))
        return [enter, node, leave]

    def visit_Add(self, node: nodes.Expr) -> nodes.Expr:
        terms = []
        while isinstance(node, nodes.Add):
            terms.append(node.right)
            node = node.left
        return _hook(limits.add, *map(self.visit, [node, *reversed(terms)]))

    def visit_Mul(self, node: nodes.Mul) -> nodes.Expr:
        return _hook(limits.multiply, self.visit(node.left), self.visit(node.right))

    def visit_Pow(self, node: nodes.Pow) -> nodes.Expr:
        return _hook(limits.power, self.visit(node.left), self.visit(node.right))

    def visit_Mod(self, node: nodes.Mod) -> nodes.Expr:
        return _hook(limits.modulo, self.visit(node.left), self.visit(node.right))

    def visit_Output(self, node: nodes.Output | nodes.Concat) -> nodes.Node:
        is_counted = nodes.TemplateData | nodes.Add
        node.nodes = [
            self.visit(part) if isinstance(part, is_counted) else _hook(limits.written, self.visit(part))
            for part in node.nodes
        ]
        return node

    visit_Concat = visit_Output


class _Generation(ext.Extension):
    """Some templates mark answers with this tag. It changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Environment(sandbox.ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        extensions = [_Generation, ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        filters = self.filters | {"tojson": _to_json}
        del filters["random"]  # The same record always gives the same tokens.
        self.filters = {name: limits.limited_filter(name, function) for name, function in filters.items()}
        self.filters |= {f"rebec {hook.__name__}": hook for hook in _HOOKS}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:  # Jinja would get here through an exception.
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is Namespace and not attribute.startswith("_") and hasattr(obj, attribute):
            return getattr(obj, attribute)
        if attribute in _SAFE_ATTRIBUTES.get(type(obj), ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is dict and type(argument) is str and argument in obj:
            return obj[argument]
        value = super().getitem(obj, argument)
        if type(argument) is int:
            trace = _trace.get()
            if argument == trace.loops[-1].item and id(value) in trace.turns:  # The loop is over the messages' indices.
                trace.move_to(trace.turns[id(value)])
        return value

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        limits.budget.get().check_time()
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
        subject = getattr(method, "__self__", None)
        if isinstance(subject, str | bytes | int):
            args = tuple(list(value) if isinstance(value, Iterator) else value for value in args)
            named = [value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")]
            given = [*args, subject] if method.__name__ == "join" else [subject, *args, *named]
            limits.charge_call(method.__name__, given)
        return super().call(context, function, *args, **kwargs)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Stands in for Jinja's own filter, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


_GLOBALS = {
    "range": sandbox.safe_range,
    "dict": dict,
    "namespace": Namespace,
    "cycler": Cycler,
    "joiner": Joiner,
    "raise_exception": _refuse,
    "strftime_now": lambda form: _DATE.strftime(form),
}
