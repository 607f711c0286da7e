"""`rebec export`: writes a checkpoint's weights as one safetensors file, or as a folder for Transformers."""

from rebec import exporting
from rebec.cli.invocation import Invocation, Output
from rebec.core.errors import ConfigError


def run(invocation: Invocation) -> Output:
    flags = invocation.flags
    if not flags.to:
        raise ConfigError("export needs --to=FOLDER.")
    written = exporting.export(invocation.request, flags.to, flags.format, flags.dtype)
    text = f"Wrote step {written.step:,} to {written.path}, as {written.contents}"
    return Output({"to": flags.to, "step": written.step}, text)
