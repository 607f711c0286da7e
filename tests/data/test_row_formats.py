"""Row formats that users write, and what is refused of them."""

import re
import runpy

import pytest
from data_files import END, json_lines, segments, text_input, write

from rebec import ConfigError
from rebec.data.row_formats import ExampleFormat, RowFormat, TextFormat, Windows
from rebec.data.row_formats.framed_text import FramedTextFormat, FramedWindows
from support import ROOT, command, rows, small_flags

EXAMPLE = ROOT / "examples" / "row_format.py"


def test_the_example_s_rows_hold_the_text_and_depend_only_on_the_seed_and_the_index():
    row_format = runpy.run_path(str(EXAMPLE))["FillInTheMiddle"](rate=1)
    file = write("a.txt", text := "".join(f"{n:03} " for n in range(20)))

    def filled(seed):
        fields = {"seq_len": 16, "batch_size": 3, "is_training": True, "num_epochs": 2, "input_random_seed": seed}
        return text_input(file, row_format=row_format, **fields)

    straight, resumed = segments(filled(0)), filled(0)
    resumed.set_state(9)
    assert (later := segments(resumed)) == straight[-len(later) :] and later != straight[: len(later)]
    assert straight != segments(filled(1))

    pieces, middles = [], []
    for ids, labels, weights in segments(text_input(file, row_format=row_format, seq_len=16)):
        assert ids[1:] == labels[:-1] and labels[-1] == END and all(weights)
        prefix, suffix, middle = re.split(r"<\?>|<=>", bytes(token - 2 for token in labels[:-1]).decode())
        pieces += [prefix, middle, suffix]
        middles += middle
    assert "".join(pieces) == text and middles


def test_the_example_resumes_to_the_same_bits_and_its_fields_are_settings(text_file):
    flags = [f"--exp={EXAMPLE}:FillingLm", "--job_log_dir=run", *small_flags(text_file, CHECKPOINT_EVERY_N_STEPS=3)[1:]]
    assert command(*flags).status == 0
    straight = [row["loss"] for row in rows("run")]
    assert "train_input.row_format.rate: 0.5 -> 0.9" in command(*flags, "--fdl.FILL_RATE=0.9").err
    assert "Resuming from step 3" in command(*flags, "--restore_checkpoint_step=3").err
    assert [row["loss"] for row in rows("run")] == straight


class TooLong(RowFormat):
    def rows(self, source):
        return Windows(source._replace(row_length=source.row_length + 1))


class WholeDocuments(RowFormat):
    def rows(self, source):
        return source.documents()


@pytest.mark.parametrize(
    ("row_format", "fields", "message"),
    [
        (TextFormat(), ("prompt", "completion"), "line 1 is an example with an answer"),
        (ExampleFormat(), ("text",), "line 1 is plain text"),
        (TooLong(), ("text",), "no longer than MAX_SEQ_LEN=8"),
        (WholeDocuments(), ("text",), "holds out parts of them"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(row_format, fields, message):
    file = write("a.jsonl", json_lines([dict.fromkeys(fields, "some words")]))
    with pytest.raises(ConfigError, match=message):
        text_input(file, row_format=row_format).get_next()


def test_an_id_that_a_format_adds_must_be_in_the_vocabulary(text_file):
    class Marking(TextFormat):
        def batch(self, rows, row_length):
            batch = super().batch(rows, row_length)
            batch.ids[0, 0] = 300
            return batch

    source = text_input(text_file, row_format=Marking(), batch_size=2, seq_len=8, is_training=True)
    source.join_job([], vocab_limit=288)
    with pytest.raises(ConfigError, match="to 300, and the model's vocabulary has 288"):
        source.get_next()


def test_an_encoder_s_rows_hold_each_kept_token_once_without_reading_every_length(monkeypatch):
    texts = [f"{number} " * (number % 9 + 1) for number in range(300)]
    paths = [write(f"{part}.jsonl", json_lines({"text": text} for text in texts[part::2])) for part in range(2)]
    for path in paths:
        command("prepare", "--exp=TinyLm", f"--fdl.TRAIN_DATA={path}", f"--to={path}.corpus", "--cache_dir=cache")
    source = text_input([f"{path}.corpus" for path in paths], row_format=FramedTextFormat(), part="kept")
    (served,) = source.dataset.sources(16, truncate=False)
    monkeypatch.delattr(type(served.corpus), "ends")
    rows = FramedWindows(served)
    positions = [position for index in range(len(rows)) for span in rows.spans(index) for position in span]
    assert len(served.spans()) > 2 and positions == [position for span in served.spans() for position in span]
    assert max(len(rows.row(index).ids) for index in range(len(rows))) <= 16
