"""Chat templates: from a conversation to text, as Transformers renders it."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from rebec.core.errors import ConfigError

Messages = Sequence[Mapping[str, Any]]

# For a tokenizer without a template of its own: each turn is its role on a line, then its text. Answers are ended.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role + ':\\n' + message.content + (eos_token if message.role == 'assistant' else '') + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
_SAID = ("content", "tool_calls", "reasoning_content")
_PLACEHOLDER = "\ue000answer\ue000"  # Private-use characters, which no template writes.


def render(template: str, variables: Mapping[str, Any], messages: Messages, add_generation_prompt: bool = False) -> str:
    """`variables` gives the template its `bos_token`, `eos_token`, `tools` and so on."""
    used = {"tools": variables.get("tools"), "tool_calls": any(message.get("tool_calls") for message in messages)}
    if lost := [name for name in used if used[name] and name not in template]:
        raise ConfigError(f"The tokenizer's chat template would leave out {lost[0]!r}. Write them into a content.")
    given = {"messages": messages, "add_generation_prompt": add_generation_prompt, "tools": None, "documents": None}
    try:
        return _compiled(template).render({**given, **variables})
    except Exception as error:  # A template is a program, and may fail in any way.
        raise ConfigError(f"The tokenizer's chat template does not accept the conversation: {error}") from None


def check_syntax(file: Path) -> None:
    """Refuses a file that holds no whole template, as after a download that broke off."""
    import jinja2

    try:
        _compiled(file.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, jinja2.TemplateSyntaxError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise ConfigError(f"{file} is not a whole chat template: {cause}. Fetch or write it again.") from None


def around(template: str, variables: Mapping[str, Any], messages: Messages, turn: int) -> tuple[str, str]:
    """What the template writes before and after all that is said in one turn."""
    header = {name: value for name, value in messages[turn].items() if name not in _SAID}
    marked = [*messages[:turn], {**header, "content": _PLACEHOLDER}, *messages[turn + 1 :]]
    before, found, after = render(template, variables, marked).partition(_PLACEHOLDER)
    if not found:
        raise ConfigError(f"The tokenizer's chat template leaves out message {turn + 1}, so it cannot be learned.")
    return before, after


def answers(messages: Messages) -> list[int]:
    """The turns to learn."""
    return [turn for turn, x in enumerate(messages) if x["role"] == "assistant" and x.get("weight") != 0]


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
