"""Chat templates: from a conversation to text, as Transformers renders it."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from rebec.core.errors import ConfigError

if TYPE_CHECKING:
    import jinja2

Messages = Sequence[Mapping[str, Any]]

# The template for a tokenizer that has none. A turn is its role on one line, then its text. An answer ends with EOS.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role + ':\\n' + message.content + (eos_token if message.role == 'assistant' else '') + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
_BODY_FIELDS = ("content", "tool_calls", "reasoning_content")
_PLACEHOLDER = "\ue000answer\ue000"  # No template writes these private-use characters.


def render(
    template: str, variables: Mapping[str, object], messages: Messages, add_generation_prompt: bool = False
) -> str:
    """Returns the text of a conversation. `variables` gives the template its `eos_token`, `tools` and so on."""
    used = {"tools": variables.get("tools"), "tool_calls": any(message.get("tool_calls") for message in messages)}
    if lost := [name for name in used if used[name] and name not in template]:
        raise ConfigError(f"The tokenizer's chat template would leave out {lost[0]!r}. Write them into a content.")
    context = {"messages": messages, "add_generation_prompt": add_generation_prompt, "tools": None, "documents": None}
    try:
        return _compiled(template).render({**context, **variables})
    except Exception as error:  # A template is a program, and may fail in any way.
        raise ConfigError(f"The tokenizer's chat template does not accept the conversation: {error}") from None


def check_syntax(file: Path) -> None:
    """Refuses a file that does not hold a complete template, as after an interrupted download."""
    import jinja2

    try:
        _compiled(file.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, jinja2.TemplateSyntaxError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise ConfigError(f"{file} is not a whole chat template: {cause}. Fetch or write it again.") from None


def around(template: str, variables: Mapping[str, object], messages: Messages, turn: int) -> tuple[str, str]:
    """Returns the text that the template writes before the body of one turn, and the text after it."""
    header = {name: value for name, value in messages[turn].items() if name not in _BODY_FIELDS}
    marked = [*messages[:turn], {**header, "content": _PLACEHOLDER}, *messages[turn + 1 :]]
    before, placeholder, after = render(template, variables, marked).partition(_PLACEHOLDER)
    if not placeholder:
        raise ConfigError(f"The tokenizer's chat template leaves out message {turn + 1}, so it cannot be learned.")
    return before, after


def answers(messages: Messages) -> list[int]:
    """Returns the indices of the turns to train on, which are the assistant's unless they have weight 0."""
    return [
        turn for turn, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight") != 0
    ]


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> "jinja2.Template":
    from jinja2 import ext, nodes, sandbox
    from jinja2.parser import Parser

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    class Generation(ext.Extension):
        """Some templates mark answers with this tag. It changes no text."""

        tags = {"generation"}

        def parse(self, parser: Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML.
    environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form))
    return environment.from_string(template)
