"""Chat templates: from a conversation to text, as Transformers renders it."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from rebec.layers.errors import ConfigError

Messages = Sequence[Mapping[str, Any]]

# For a tokenizer without a template of its own: each turn is its role on a line, then its text. Answers are ended.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role + ':\\n' + message.content + (eos_token if message.role == 'assistant' else '') + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
_PLACEHOLDER = "\ue000answer\ue000"  # Private-use characters, which no template writes.


def render(template: str, tokens: Mapping[str, str], messages: Messages, add_generation_prompt: bool = False) -> str:
    """`tokens` gives the template its `bos_token`, `eos_token` and so on."""
    given = {"messages": messages, "add_generation_prompt": add_generation_prompt, "tools": None, "documents": None}
    try:
        return _compiled(template).render(**tokens, **given)
    except Exception as error:  # A template is a program, and may fail in any way.
        raise ConfigError(f"The tokenizer's chat template does not accept the conversation: {error}") from None


def around(template: str, tokens: Mapping[str, str], messages: Messages, turn: int) -> tuple[str, str]:
    """What the template writes before and after the text of one turn."""
    marked = [*messages[:turn], {**messages[turn], "content": _PLACEHOLDER}, *messages[turn + 1 :]]
    before, found, after = render(template, tokens, marked).partition(_PLACEHOLDER)
    if not found:
        raise ConfigError(f"The tokenizer's chat template leaves out message {turn + 1}, so it cannot be learned.")
    return before, after


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    from jinja2 import ext, sandbox

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    class Generation(ext.Extension):
        """Some templates mark answers with this tag. It changes no text."""

        tags = {"generation"}

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML.
    environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form))
    return environment.from_string(template)
