"""Chat templates: from a conversation to text, as Transformers renders it."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from rebec.core.errors import ConfigError
from rebec.data.chat import limits, sandbox
from rebec.data.chat.sandbox import Span

if TYPE_CHECKING:
    from rebec.data.tokenizers import Tokenizer

Message = Mapping[str, Any]
Messages = Sequence[Message]

# The template for a tokenizer that has none. A turn is its role on one line, then its text. An answer ends with EOS.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role + ':\\n' + message.content + (eos_token if message.role == 'assistant' else '') + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
# Markup such as <think>, <|im_end|> or [INST], whether or not the tokenizer has a token for it.
TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")

_NOT_OPTIONS = ("messages", "add_generation_prompt", "continue_final_message", "chat_template")
_SAMPLE = "Is this text shown?"
_UNIT = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)


class RejectedError(ConfigError):
    """The template raises an error for a conversation, or cannot show all of it."""

    lost_parts = math.inf  # How many of the conversation's texts the template does not show.


class Rendering(NamedTuple):
    text: str
    stretches: Mapping[int, list[Span]]  # Where the template wrote each message, by its index, with header and closer.


class Template:
    """A tokenizer's chat template, with the tools and the `chat_template_kwargs` of one conversation."""

    def __init__(
        self,
        tokenizer: "Tokenizer",
        num_messages: int,
        tools: Sequence[object] | None,
        options: Mapping[str, Any] | None,
    ) -> None:
        options = options or {}
        for name in (*_NOT_OPTIONS, "tools") if tools else _NOT_OPTIONS:
            if name in options:
                raise ConfigError(f"chat_template_kwargs cannot set {name!r}. Remove it from there.")
        self.tools = tools or options.get("tools")
        named = tokenizer.chat_templates
        self.source = named["tool_use" if self.tools and "tool_use" in named else "default"]
        self._variables = {"documents": None, **tokenizer.named_tokens, **options}
        self._budget = limits.Budget(num_messages)

    def mentions(self, name: str) -> bool:
        """Returns whether the template may read a field with this name."""
        return name in _words(self.source)

    @property
    def needs_parts(self) -> bool:
        """Whether a content must be a list of parts, as in the templates of some models that also read images."""
        return _needs_parts(self.source)

    def render(
        self, messages: Messages, add_generation_prompt: bool = False, tools: Sequence[object] | None = None
    ) -> Rendering:
        """Returns the text of the messages. `tools` stands in for the conversation's own."""
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt, "tools": tools or self.tools}
        self._budget.chars = limits.MAX_WORK_CHARS
        try:
            return Rendering(*sandbox.run(self.source, self._variables | given, self._budget))
        except limits.LimitError as error:
            raise ConfigError(
                f"The chat template {error} for one conversation. Shorten the conversation, or set CHAT_TEMPLATE to "
                "another template."
            ) from None
        except Exception as error:  # A template is a program, and may fail in any way.
            cause = str(error).partition("\n")[0][:300].rstrip(". ")
            raise RejectedError(
                f"The chat template does not accept the conversation: {cause}. Mend the conversation, or set "
                "CHAT_TEMPLATE to another template."
            ) from None

    def render_by_prefixes(
        self, messages: Messages, add_generation_prompt: bool = False, tools: Sequence[object] | None = None
    ) -> Rendering:
        """Does what `render` does, for a template that writes the messages outside of any loop over them.

        An answer's stretch is then what it adds to the text of the messages before it, which takes quadratic time.
        """
        text = self.render(messages, add_generation_prompt, tools).text

        def end_of(count: int) -> int:
            return shared_length(self.render(messages[:count], tools=tools).text, text) if count else 0

        answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        spans = {turn: (end_of(turn), end_of(turn + 1)) for turn in answers}
        return Rendering(text, {turn: [(start, end)] for turn, (start, end) in spans.items() if start < end})


def check_syntax(file: Path) -> None:
    """Refuses a file that does not hold a complete template, as after an interrupted download."""
    try:
        sandbox.compiled(file.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, SyntaxError, RecursionError, jinja2.TemplateSyntaxError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise ConfigError(f"{file} is not a whole chat template: {cause}. Fetch or write it again.") from None


def answers(messages: Messages) -> list[int]:
    """Returns the indices of the turns to train on, which are the assistant's unless they have weight 0."""
    return [
        turn for turn, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight") != 0
    ]


def shared_length(start: str, text: str, offset: int = 0) -> int:
    """Returns how much of `start` the text has at `offset`, in whole words and tags."""
    if text.startswith(start, offset):
        return len(start)
    return next(unit.start() for unit in _UNIT.finditer(start) if not text.startswith(unit[0], offset + unit.start()))


@functools.lru_cache(maxsize=8)
def _needs_parts(template: str) -> bool:
    def shows(content: object) -> bool:
        variables = {"messages": [{"role": "user", "content": content}], "bos_token": "", "eos_token": ""}
        try:
            return _SAMPLE in sandbox.run(template, variables, limits.Budget(1))[0]
        except Exception:  # The user's own conversations will show what is wrong.
            return False

    return "text" in _words(template) and not shows(_SAMPLE) and shows([{"type": "text", "text": _SAMPLE}])


@functools.lru_cache(maxsize=8)
def _words(template: str) -> frozenset[str]:
    """Returns the names that a template uses as `message.name` or as `message["name"]`."""
    return frozenset(re.findall(r"(?<=[.'\"])\w+", template))
