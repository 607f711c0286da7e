"""`rebec decode`, on runs that it has to rebuild from their folders."""

import contextlib
import io
import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

import rebec
from rebec.cli.decode import Stream
from rebec.data import tokenizers
from rebec.data.chat import stop_ids
from rebec.inference.answers import Answer, Draft, Prompt
from rebec.inference.model import Model
from rebec.inference.prompts import Prompter
from rebec.inference.sampling import Sampler
from support import ROOT, SMALL, command, free_port, small_flags, start_process

BYTES = tokenizers.load("bytes")
LINE = "où est le café?"
# It learns its one document by heart. Most of its ids are none of the tokenizer's.
KNOBS = {"VOCAB_SIZE": 1000, "TRAINABLE_POSITION_EMB": True, "TRAINABLE_PE_MAX_SEQ_LEN": 48, "MAX_SEQ_LEN": 36}
KNOBS |= {"NUM_TRAIN_STEPS": 150, "LEARNING_RATE": 0.03, "SUMMARY_INTERVAL_STEPS": 150, "EVAL_INTERVAL_STEPS": 0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decode")
    (data := folder / "data").mkdir()
    for index in range(100):
        (data / f"{index}.txt").write_text(LINE, encoding="utf-8")
    assert command(*small_flags(data / "*.txt", **KNOBS), f"--job_log_dir={folder / 'run'}").status == 0
    shutil.rmtree(data)  # Decoding needs no data.
    return folder / "run"


def decode(run, *flags):
    return command("decode", f"--job_log_dir={run}", "--json", *flags)


def test_greedy_text_follows_the_prompt_and_stops_at_the_end_token(run):
    rest = LINE.removeprefix("où e")
    assert decode(run, "--prompt=où e").json == {"text": rest, "ids": BYTES.encode(rest).tolist(), "stop": "end"}
    assert command("decode", f"--job_log_dir={run}", "--prompt=où e", "--max_tokens=5").out == "st le\n"


def test_a_file_of_prompts_is_answered_in_order(run):
    Path("prompts.txt").write_text("où est le\r\n\r\no\r\noù est le café?\r\n", encoding="utf-8-sig")
    answers = decode(run, "--prompts=prompts.txt", "--stop=t l", "--stop=fé", "--logprobs").json
    assert [(answer["text"], answer["stop"]) for answer in answers] == [(" ca", "stop"), ("ù es", "stop"), ("", "end")]
    assert all(BYTES.decode(answer["ids"]) == answer["text"] for answer in answers)
    scores = rebec.load_model(run).score([("où est le", " ca"), ("o", "ù es"), ("o", "")])
    assert [sum(answer["logprobs"]) for answer in answers] == pytest.approx(scores, abs=1e-5)


def test_prompts_and_options_may_come_from_pandas_and_numpy(run):
    pandas = pytest.importorskip("pandas")
    model, frame = rebec.load_model(run), pandas.DataFrame({"prompt": ["où e", "o"], "id": [7, 8]})
    answers = model.generate(frame, max_tokens=np.uint8(255), stop=np.array(["caf", "?"]))
    assert [answer.text for answer in answers] == ["st le ", "ù est le "]
    assert model.score(np.array([["où e", "st"]])) == model.score([("où e", "st")])
    with pytest.raises(rebec.ConfigError, match="16,842,752 answers are over the limit"):
        model.generate(["o"] * 257, temperature=1, samples=2**16)


def test_a_record_in_a_chat_keeps_its_system_prompt_and_an_empty_cell_is_no_prompt(run):
    model = rebec.load_model(run)
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    expected = BYTES.prompt("system:\na\nuser:\nb\nassistant:\n").tolist()
    for prompt in ({"prompt": "b", "system": "a"}, {"messages": np.array(messages)}, np.array(messages)):
        assert model.encode(prompt, chat=True).ids == expected
    Path("prompts.csv").write_text("id,prompt\n1,o\n2,\n")
    assert "line 3 has an empty 'prompt'" in decode(run, "--prompts=prompts.csv").err


def test_ctrl_c_drops_one_turn_of_a_conversation(run, monkeypatch):
    typed, asked = io.StringIO("a\nb\n"), []
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)

    def generate(model, prompts, **options):
        asked.append(BYTES.decode(prompts[0].ids))
        if len(asked) == 1:
            raise KeyboardInterrupt
        return [Answer("c", [101], "end", [-0.5])]

    monkeypatch.setattr(Model, "generate", generate)
    outcome = command("decode", f"--job_log_dir={run}", "--system=s", "--logprobs")
    assert outcome.status == 0 and "Log-probability -0.5000" in outcome.out
    assert asked == [f"system:\ns\nuser:\n{line}\nassistant:\n" for line in "ab"]


@pytest.fixture
def pieces(tmp_path):
    """A tokenizer like Llama 2's, which puts a space before a text, and spells rare characters as bytes."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocabulary = {name: index for index, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(names[:3])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tokenizers.load(tmp_path / "tokenizer.json")


@pytest.mark.parametrize(("stop", "expected"), [("\n", "中" * 9), ("文", "中" * 9 + "\n")])
@pytest.mark.parametrize("prompt", ["a", "a中中中", "😀😀\n"])
def test_characters_that_are_spelt_as_bytes_are_read_whole(pieces, prompt, stop, expected):
    draft = Draft(0, Prompt(pieces.prompt(prompt).tolist()), pieces, {}, {stop: "stop"})
    for byte in ("中" * 9 + "\n文中").encode():
        if not draft.stop:
            draft.add(3 + byte, logprob=-1.0)
    assert (draft.text, draft.stop, draft.ids) == (expected, "stop", [3 + byte for byte in expected.encode()])


@pytest.mark.parametrize("continuation", ["b", " b"])
def test_a_continuation_gets_no_space_of_its_own_after_any_kind_of_prompt(run, pieces, continuation):
    prompter = Prompter(rebec.load_model(run).bound.model, pieces, positions=99)
    expected = pieces.prompt("a" + continuation).tolist()
    for prompt in ("a", {"prompt": "a"}, expected[:-1]):
        assert prompter.pair((prompt, continuation), "") == (expected[:-1], expected[-1:])
    assert prompter.pair(([{"role": "user", "content": "a"}], continuation), "")[1] == expected[-1:]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "x" * 40}, "line 2 has 41 tokens"),
        ({"promt": "x"}, "line 2 has no field 'prompt'"),
        ({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}, "line 2 ends with"),
    ],
)
def test_a_bad_prompt_is_named_before_any_work(run, record, message, compilations):
    Path("prompts.jsonl").write_text(f'{{"prompt": "o"}}\n{json.dumps(record)}\n')
    outcome = decode(run, "--prompts=prompts.jsonl")
    assert outcome.status == 2 and message in outcome.err and not compilations


def test_draws_follow_the_seed_fill_the_trained_positions_and_are_the_tokenizers_ids(run):
    hot = "--prompt=o", "--temperature=1000"
    first, again, other = (decode(run, *hot, f"--seed={seed}") for seed in (1, 1, 2))
    assert first.json == again.json != other.json
    # One text in six draws the end token, and which does depends on the last bits of the weights.
    full = next(x for x in (decode(run, *hot, f"--seed={seed}") for seed in range(12)) if x.json["stop"] != "end")
    assert (len(full.json["ids"]), full.json["stop"]) == (35, "positions") and "36 trained positions" in full.err
    assert set(first.json["ids"] + other.json["ids"]) <= set(range(2, 258))


def test_positions_that_were_never_trained_are_not_used(run, text_file):
    assert "the model has 36 trained positions" in decode(run, "--prompt=" + "x" * 40).err
    outcome = command("eval", f"--job_log_dir={run}", f"--fdl.EVAL_DATA={text_file}", "--fdl.MAX_SEQ_LEN=40")
    assert outcome.status == 2 and "MAX_SEQ_LEN: 36 -> 40" in outcome.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--exp=TinyMlp"], "ClassificationMLPModel is no LanguageModel"),
        (["--exp=TinyLm"], "no checkpoint"),
        (["--exp=TinyLm", "--temperature=nan"], "finite"),
        (["--exp=TinyLm", "--prompt=caf\udce9"], "not valid UTF-8"),
        (["--exp=Gpt2", "--fdl.TOKENIZER=bytes", "--prompt=" + "x" * 2000], "2,001 tokens, and the model has 1,024"),
        (["--exp=TinyLm", "--samples=2"], "--samples has no effect"),
        (["--exp=TinyLm", "--prompt=a", "--prompts=b"], "not both"),
        (["--exp=TinyBert", "--prompt=no mask"], "[MASK]"),
        (["--exp=TinyBert", "--prompt=[MASK][MASK]", "--max_tokens=1"], "2 masks"),
    ],
)
def test_mistakes(flags, message):
    outcome = command("decode", *flags)
    assert outcome.status == 2 and message in outcome.err


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 0, 1, 0]),
        ({"temperature": 1}, [0.1, 0.2, 0.4, 0.3]),
        ({"temperature": 0.5}, np.array([1, 4, 16, 9]) / 30),
        ({"temperature": 1, "top_k": 2}, np.array([0, 0, 4, 3]) / 7),
        ({"temperature": 1, "top_p": 0.75}, np.array([0, 2, 4, 3]) / 9),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, np.array([0, 0, 4, 3]) / 7),
        ({"temperature": 1, "top_p": 0}, [0, 0, 1, 0]),
    ],
)
def test_each_id_is_drawn_as_often_as_it_should_be(settings, expected):
    sampler = Sampler(np.array([0, 1, 1, 1, 1, 0], bool), **settings)
    logits = np.tile(np.log(np.float32([99, 1, 2, 4, 3, 99])), (4000, 1))
    tokens, logprobs = jax.jit(Sampler.draw)(sampler, logits, np.zeros((4000, 2), np.int32), np.arange(4000))
    np.testing.assert_allclose(logprobs, logits[0, tokens] - np.log(208), atol=1e-6)
    shares = np.bincount(tokens, minlength=6) / 4000
    np.testing.assert_allclose(shares, [0, *expected, 0], atol=0.02)
    np.testing.assert_array_equal(shares[1:5] == 0, np.equal(expected, 0))


def test_every_end_token_of_a_model_stops_a_text_and_in_a_chat_so_does_what_closes_a_turn(tmp_path):
    for name, content in BYTES.files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 12]}))
    (tmp_path / "chat_template.jinja").write_text("{% for turn in messages %}{{ turn.content }}[MASK]{% endfor %}")
    tokenizer = tokenizers.load(tmp_path)
    assert (stop_ids(tokenizer, in_chat=False), stop_ids(tokenizer, in_chat=True)) == ([1, 12], [1, 12, 0])


def test_a_stream_shows_whole_characters_once_and_spells_out_controls():
    screen, seen = io.StringIO(), []
    stream, draft = Stream(screen), Draft(0, Prompt([1]), BYTES, {1: "end"}, {"€!": "stop"})
    for token in [*BYTES.encode("é\x1b€."), *BYTES.encode("€")[:1], 1]:
        draft.add(token, logprob=-1.0)
        stream(draft)
        seen.append(screen.getvalue())
    assert seen == ["", "é", *[r"é\x1b"] * 4, *[r"é\x1b€."] * 2, "é\\x1b€.\N{REPLACEMENT CHARACTER}\n"]


@pytest.mark.slow
def test_a_terminal_gets_the_text_once(run):
    ours, theirs = pty.openpty()
    line = [sys.executable, ROOT / "main.py", "decode", f"--job_log_dir={run}", "--prompt=o"]
    subprocess.run(line, stdout=theirs, check=True)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # Which is how a terminal ends.
        while more := terminal.read(100):
            shown += more
    assert shown.decode() == f"{LINE[1:]}\r\n"


@pytest.mark.slow
def test_chat_is_the_prompt_within_the_template(run):
    drawn = "--temperature=3", "--max_tokens=8"
    chat, plain = decode(run, "--chat", "--prompt=où", *drawn), decode(run, "--prompt=où", *drawn)
    assert chat.json == decode(run, "--prompt=user:\noù\nassistant:\n", *drawn).json != plain.json


@pytest.mark.slow
def test_a_conversation_keeps_its_earlier_turns(text_file, monkeypatch):
    assert command(*small_flags(text_file, EVAL_INTERVAL_STEPS=0), "--job_log_dir=run").status == 0
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n\nAgain\n"))
    first, second = decode("run", "--chat", "--system=Be brief.", "--max_tokens=6", "--logprobs").json
    turns = {"system": "Be brief.", "user": "Hello", "assistant": first["text"]}
    messages = [{"role": role, "content": text} for role, text in [*turns.items(), ("user", "Again")]]
    answers = rebec.load_model("run").generate([messages[:2], messages], max_tokens=6, batch_size=1)
    assert [first["ids"], second["ids"]] == [answer.ids for answer in answers]
    np.testing.assert_allclose(first["logprobs"] + second["logprobs"], answers[0].logprobs + answers[1].logprobs, 1e-5)


@pytest.mark.slow
def test_two_processes_write_what_one_does_and_refuse_different_prompts(run):
    Path("a.txt").write_text("où\no\noù est\n", encoding="utf-8")
    Path("b.txt").write_text("o\n")
    drawn = "--temperature=2", "--samples=3", "--max_tokens=12"

    def together(*files):
        flags = "decode", f"--job_log_dir={run}", "--json", *drawn, "--cpu_devices=2", "--mesh=1,2,2", "--num_hosts=2"
        flags += (f"--server_addr=127.0.0.1:{free_port()}",)
        pair = [start_process(*flags, f"--host_idx={index}", f"--prompts={file}") for index, file in enumerate(files)]
        return [each.communicate(timeout=300) for each in pair]

    (first, errors), (second, _) = together("a.txt", "a.txt")
    assert first and not second, errors
    assert json.loads(first) == decode(run, "--prompts=a.txt", *drawn).json
    assert "different prompts" in "".join(errors for _, errors in together("a.txt", "b.txt"))


@pytest.mark.slow
def test_initial_weights_decode_on_another_mesh_in_another_stacked_form(run):
    flags = small_flags("absent.txt", **KNOBS, INIT_FROM=run, USE_REPEATED_LAYER=True)
    assert command("decode", *flags, "--mesh=2,2,2", "--json").json["text"] == LINE


@pytest.mark.slow
def test_a_pipelined_run_writes_the_text_of_its_own_model(text_file):
    knobs = {"NUM_LAYERS": 2, "ICI_MESH_SHAPE": [2, 1, 1, 1], "EVAL_INTERVAL_STEPS": 0}
    assert command(*small_flags(text_file, **knobs), "--exp=TinyPipelineLm", "--job_log_dir=run").status == 0
    ids = decode("run", "--prompt=12 t", "--max_tokens=8").json["ids"]
    row = [*BYTES.prompt("12 t"), *ids]
    assert len(ids) == 8 and ids == (1 + logits_of("run", row)[4:-1, 1:258].argmax(-1)).tolist()


@pytest.mark.slow
def test_bert_fills_each_mask_with_its_likeliest_byte(text_file):
    knobs = {name: value for name, value in SMALL.items() if "MESH" not in name and name != "DIMS_PER_HEAD"}
    flags = [f"--fdl.{name}={value}" for name, value in (knobs | {"TRAIN_DATA": text_file}).items()]
    assert command("--exp=TinyBert", *flags, "--mesh=1,1,1", "--job_log_dir=run").status == 0
    result = decode("run", "--prompt=2 t[MASK]me[MASK]").json
    row = [*BYTES.encode("2 t"), 0, *BYTES.encode("me"), 0]
    row[3], row[6] = expected = (2 + logits_of("run", row)[np.array([3, 6]), 2:258].argmax(-1)).tolist()
    assert result == {"text": BYTES.decode(expected), "ids": expected, "filled": BYTES.decode(row)}


def logits_of(run, row):
    task, params = rebec.load(run)
    ids, ones = np.tile(row, (2, 1)), np.ones((2, len(row)), np.int32)
    batch = rebec.NestedMap(ids=ids, labels=ids, weights=ones, paddings=1 - ones, masked_ids=ids, masked_pos=ones)
    batch.update(segment_ids=ones, segment_pos=ones.cumsum(axis=1) - 1)
    with rebec.layers.evaluating():
        return jax.jit(lambda p: task.model.apply({"params": p}, batch, method="compute_predictions").logits[0])(params)
