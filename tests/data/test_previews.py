"""`rebec prepare --show` prints what the model gets, for every row format."""

import contextlib
import io

import numpy as np
import pytest
from data_files import CHATML, END, ids, json_lines, segments, text_input, word_tokenizer, write

from rebec import cli
from rebec.data import previews
from rebec.data.row_formats import LabelFormat, TextFormat
from rebec.data.row_formats.framed_text import FramedTextFormat
from support import ROOT, command, small_flags

PAIRS = [{"prompt": f"{n}+1=", "completion": str(n + 1)} for n in range(30)]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]


def shown(data, count, *flags, **knobs):
    return command("prepare", *small_flags(data, **knobs), f"--show={count}", *flags)


def preview(paths, count, is_masked=False, **fields):
    return text_input(paths, **fields).fill_token_cache(1).preview(count, is_masked)


def test_documents_come_whole_and_in_order_from_the_start_token_on():
    texts = ["A text that is longer than two rows of sixteen tokens.", "b", "c"]
    result = shown(write("a.jsonl", json_lines({"text": text} for text in texts)), 2, "--json").json
    assert [example["ids"] for example in result["examples"]] == [[END, *ids(text)] for text in texts[:2]]
    assert [example["scored"] for example in result["examples"]] == [[False, *[True] * 55], [False, True, True]]
    assert result["sets"]["train"]["examples"] == result["examples"]
    assert result["sources"]["a.jsonl"]["lengths"] == {"documents": 3, "min": 2, "median": 2, "p95": 55, "max": 55}


def test_examples_are_those_of_the_batches_and_the_held_out_one_is_marked():
    file, fields = write("a.jsonl", json_lines(PAIRS)), {"part": "kept", "seq_len": 16}
    result = preview(file, 100, **fields)
    assert [each.ids for each in result.documents] == [[END, *ids("".join(pair.values()))] for pair in PAIRS]
    trained = [(each.ids[:-1], each.ids[1:], each.scored[1:]) for each in result.documents if not each.is_held_out]
    assert len(trained) == 29 and sorted(trained) == sorted(segments(text_input(file, **fields)))

    summary, batches = result.sources["a.jsonl"], list(text_input(file, batch_size=1, **fields))
    tokens = sum(len(labels) for _, labels, _ in trained)
    assert summary.rows == len(batches) and summary.padding == pytest.approx(1 - tokens / (16 * len(batches)))
    assert summary.scored == pytest.approx(sum(batch.weights.sum() for batch in batches) / tokens)
    assert summary.held_out_tokens == sum(len(each.ids) - 1 for each in result.documents) - tokens


def test_a_chat_shows_its_special_tokens_and_its_answers_without_colour():
    special = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
    word_tokenizer("words/tokenizer.json", ["user", "assistant", "Hi", "Hello", "there"], special)
    write("words/chat_template.jinja", CHATML)
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there"}]}
    lines = shown(write("a.jsonl", json_lines([chat])), 1, TOKENIZER="words").out.replace(" ", "").splitlines()
    assert "read|⟦<|im_start|>⟧userHi⟦<|im_end|>⟧⟦<|im_start|>⟧assistant" in lines
    assert "scored|Hellothere⟦<|im_end|>⟧" in lines


def test_a_text_can_neither_control_the_terminal_nor_imitate_a_mark():
    record = {"prompt": "\x1b[2J\r\u202e[red]\n  scored | ⟦<|endoftext|>⟧ ", "completion": "é\n"}
    out = shown(write("a.jsonl", json_lines([record])), 1, MAX_SEQ_LEN=64).out
    assert out.split("\n\n")[2].splitlines()[1:] == [
        r"    read | ⟦<|endoftext|>⟧\x1b[2J\r\u202e[red]\n",
        r"    read |   scored | \u27e6<|endoftext|>\u27e7\x20",
        r"  scored | é\n",
        r"  scored | ⟦<|endoftext|>⟧",
    ]


def test_a_terminal_without_unicode_gets_escapes():
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as screen:
        assert cli.main(["prepare", *small_flags(write("a.txt", "é")), "--show=1"]) == 0
    assert rb"scored | \xe9\u27e6<|endoftext|>\u27e7" in screen.buffer.getvalue()


def test_a_truncated_example_is_shown_as_it_is_cut_and_one_without_an_answer_is_counted():
    pairs = [("a" * 20, "lost"), ("b" * 14, "cut"), ("c", "whole")]
    file = write("a.jsonl", json_lines({"prompt": prompt, "completion": answer} for prompt, answer in pairs))
    outcome = shown(file, 3, "--json", TRUNCATE=True)
    cut, whole = outcome.json["examples"]
    assert cut["ids"] == [END, *ids("b" * 14 + "cu")[:-1]] and cut["scored"] == [False] * 15 + [True] * 2
    assert whole["ids"] == [END, *ids("cwhole")] and outcome.err.count("TRUNCATE cuts") == 1
    assert outcome.json["left_out"] == {"TRUNCATE cuts off the whole answer": 1}
    assert "leaving out 1 record (TRUNCATE" in command("prepare", *small_flags(file, TRUNCATE=True)).out


def test_the_sources_of_a_mixture_take_turns_and_each_set_is_shown():
    data = {write("a.txt", "one"): 1, write("b.jsonl", json_lines(PAIRS[:5])): 9}
    result = shown(data, 3, "--json", EVAL_DATA={"news": write("c.txt", "news")}).json
    assert [example["source"] for example in result["examples"]] == ["a.txt", "b.jsonl", "b.jsonl"]
    assert [summary["scored"] for summary in result["sources"].values()] == [1, pytest.approx(2 / 6)]
    assert [example["ids"] for example in result["sets"]["news"]["examples"]] == [[END, *ids("news")]]


def test_a_classifier_shows_framed_texts_with_their_labels_and_counts_the_classes():
    reviews = [("good film", "up"), ("bad", "down"), ("good", "up")]
    file = write("a.jsonl", json_lines({"text": text, "label": label} for text, label in reviews))
    row_format = LabelFormat(class_names=["down", "up", "unused"], is_framed=True)
    result = preview(file, 2, row_format=row_format, tokenizer=write("bert/vocab.txt", "\n".join(WORDS)))
    assert [(each.ids, each.label) for each in result.documents] == [([2, 5, 7, 3], "up"), ([2, 6, 3], "down")]
    summary = result.sources["a.jsonl"]
    assert summary.classes == {"down": 1, "up": 2, "unused": 0} and summary.scored is None
    assert (summary.lengths.min, summary.lengths.max, summary.padding) == (3, 4, pytest.approx(1 - 10 / 24))


def test_a_model_that_masks_reads_no_start_token_and_never_masks_the_frame():
    file, tokenizer = write("a.txt", "good film"), write("bert/vocab.txt", "\n".join(WORDS))
    (framed,) = preview(file, 1, is_masked=True, row_format=FramedTextFormat(), tokenizer=tokenizer).documents
    assert (framed.ids, framed.scored) == ([2, 5, 7, 3], [False, True, True, False])
    out = command("prepare", "--exp=TinyBert", f"--fdl.TRAIN_DATA={file}", "--show=1").out
    assert "\n  maskable | good film⟦<|endoftext|>⟧\n" in out


def test_a_user_s_row_format_is_shown_as_it_rewrites_the_text():
    flags = [f"--exp={ROOT}/examples/row_format.py:FillingLm", f"--fdl.TRAIN_DATA={write('a.txt', 'abcdef')}"]
    (example,) = command("prepare", *flags, "--fdl.FILL_RATE=1.0", "--show=1", "--json").json["examples"]
    prefix, _, rest = bytes(token - 2 for token in example["ids"][1:-1]).decode().partition("<?>")
    suffix, middle = rest.split("<=>")
    assert prefix + middle + suffix == "abcdef" and "<?>" not in rest

    class FirstUnscored(TextFormat):
        def batch(self, rows, row_length):
            batch = super().batch(rows, row_length)
            batch.weights[:, 0] = 0
            return batch

    assert preview("a.txt", 1, row_format=FirstUnscored()).documents[0].scored == [False, False, *[True] * 6]


def test_ready_made_ids_are_shown_as_numbers_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(previews, "MAX_TOKENS", 3)
    np.save("ids.npy", [70, 71, 72, 73, 74])
    assert "scored | 70, 71, 72\n  The document goes on" in shown("ids.npy", 1).out
