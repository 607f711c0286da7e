"""A prepared corpus is a dataset in its own right."""

import builtins
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from data_files import CHATML, cut_short, flip_a_bit, ids, json_lines, text_input, tokens_of, word_tokenizer, write

from rebec import ConfigError
from rebec.data import splits, tokenizers
from rebec.data.stores import chunks, file_groups, index
from support import command, rows, small_flags

TEXTS = [f"This is record number {n}." for n in range(120)]
CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}


@pytest.fixture(autouse=True)
def _four_files_of_several_chunks(monkeypatch, _in_a_scratch_folder):
    monkeypatch.setattr(chunks, "LEAST_BYTES", 2000)
    monkeypatch.setattr(file_groups, "_SMALL_FILE_BYTES", 0)
    for number in range(4):
        write(f"raw/{number}.jsonl", json_lines({"text": text} for text in TEXTS[30 * number :][:30]))


def prepare(*flags, data="raw", to="corpus"):
    flags = ["--exp=TinyLm", f"--fdl.TRAIN_DATA={data}", f"--to={to}", "--cache_dir=cache", "--json", *flags]
    return command("prepare", *flags)


def stored(kind, folder="corpus"):
    return sorted(Path(folder).glob(f"{kind}/*/*"))


def contents(kind, folder):
    return {file.name: file.read_bytes() for file in stored(kind, folder)}


def main_index():
    return next(file for file in stored("indexes") if file.name in Path("corpus/corpus.rebec").read_text())


def test_a_moved_corpus_serves_the_batches_of_its_text_without_that_text():
    def served(paths):
        training = text_input(paths, is_training=True, part="kept", batch_size=8)
        held_out = [batch.labels.tolist() for batch in text_input(paths, part="held_out")]
        return [training.get_next().ids.tolist() for _ in range(5)], held_out, training.fingerprint_of_data()

    expected = {"to": os.path.abspath("corpus"), "finished": True, "documents": 120, "tokens": len(ids(*TEXTS))}
    assert prepare().json == expected
    from_text = served("raw")
    shutil.rmtree("raw")
    shutil.rmtree("cache")
    os.rename("corpus", "moved")
    assert tokens_of("moved") == ids(*TEXTS) and served("moved") == from_text


@pytest.mark.slow
def test_a_run_that_began_on_text_resumes_on_its_corpus_and_survives_a_lost_chunk():
    def train(data, run, steps):
        return command(*small_flags(data, NUM_TRAIN_STEPS=steps, DECAY_END=100), f"--job_log_dir={run}")

    assert prepare().status == train("raw", "straight", 6).status == train("raw", "run", 3).status == 0
    shutil.rmtree("raw")
    shutil.copytree("corpus", "copy")
    for chunk in stored("chunks"):
        cut_short(chunk)
    refusal = train("corpus", "run", 6)
    assert refusal.status == 2 and "is damaged. Restore it from a copy" in refusal.err, refusal.err
    assert "Resuming from step 3" in train("copy", "run", 6).err
    assert [row["loss"] for row in rows("run")] == [row["loss"] for row in rows("straight")]


@pytest.mark.slow
def test_tasks_share_the_work_in_any_order_and_give_the_corpus_of_one_machine(tokenised, monkeypatch):
    assert not prepare("--num_hosts=3", "--host_idx=2").json["finished"]
    assert not prepare("--num_hosts=3", "--host_idx=0").json["finished"] and len(tokenised) == 60
    with pytest.raises(ConfigError, match="is unfinished"):
        tokens_of("corpus")
    monkeypatch.setenv("JOB_COMPLETION_INDEX", "1")
    assert prepare("--num_hosts=3").json["documents"] == len(tokenised) == 120
    assert prepare(to="alone").status == 0
    assert all(contents(kind, "corpus") == contents(kind, "alone") != {} for kind in ("chunks", "indexes"))
    assert Path("corpus/corpus.rebec").read_bytes() == Path("alone/corpus.rebec").read_bytes()


@pytest.mark.slow
def test_preparing_again_tokenises_nothing_and_never_changes_a_finished_corpus(tokenised):
    tokens_of("raw")
    tokenised.clear()
    first = prepare().json
    os.chmod("raw/0.jsonl", 0o600)
    Path("raw/1.jsonl").touch()
    assert prepare().json == first and not tokenised
    for word in ("entry", "RECORD"):  # The second keeps the file's size.
        write("raw/0.jsonl", json_lines({"text": text.replace("record", word)} for text in TEXTS[:30]))
        assert "holds a corpus of other data" in prepare().err
    assert tokens_of("corpus") == ids(*TEXTS)


def test_a_start_opens_the_index_and_only_the_chunks_of_its_rows(monkeypatch):
    monkeypatch.setattr(chunks, "LEAST_BYTES", 8000)
    ids_of_rows = np.random.default_rng(0).integers(2, 258, (200, 300), np.uint16)
    np.save("ids.npy", ids_of_rows)
    assert prepare(data="ids.npy").status == 0 and len(stored("chunks")) > 10
    touched, real_open, real_stat = set(), builtins.open, os.stat
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "open", lambda path, *a, **k: touched.add(str(path)) or real_open(path, *a, **k))
        patch.setattr(os, "stat", lambda path, **k: touched.add(str(path)) or real_stat(path, **k))
        source = text_input("corpus", is_training=True, part="kept", batch_size=1)
        source.dataset.split = splits.choose(source.dataset.corpora, [splits.TEXT], block_length=8192)
        source.set_state(1000)
        source.get_next()
    assert 1 <= sum("/corpus/chunks/" in path for path in touched) <= 2
    assert [path for path in touched if "/corpus/indexes/" in path] == [str(main_index().absolute())]
    assert len(source.dataset.split.keys) == 2


@pytest.mark.slow
def test_a_large_index_finds_what_reading_every_token_finds(monkeypatch):
    monkeypatch.setattr(chunks, "LEAST_BYTES", 2**16)
    monkeypatch.setattr(index, "_BLOCKS_SORTED_AT_ONCE", 700)
    texts = [f"{n % 2900}" for n in range(3000)]
    for part in range(3):
        write(f"many/{part}.jsonl", json_lines({"text": text} for text in texts[1000 * part :][:1000]))
    assert prepare(data="many").status == 0
    (corpus,) = text_input("corpus").dataset.corpora
    scanned = splits.records(
        corpus, splits.EXAMPLES
    )  # An index of text lists no whole documents, so this reads it all.
    assert splits.records(corpus, splits.TEXT).tolist() == scanned.tolist() and len(scanned) == 3000
    keys = [int(scanned["key"][place]) for place in (0, 1234, -1)]
    assert (
        splits.records(corpus, splits.TEXT, keys).tolist() == scanned[np.isin(scanned["key"], np.uint64(keys))].tolist()
    )
    offsets = corpus.offsets().tolist()
    assert offsets == np.cumsum([0, *(len(text) + 1 for text in texts)]).tolist()
    assert [corpus.document_at(offsets[2500] + step) for step in (-1, 0, 1)] == [2499, 2500, 2500]
    assert corpus.where(2500).endswith("2.jsonl, line 501")


def test_records_of_the_evaluation_set_are_left_out_of_a_corpus():
    assert prepare().status == 0
    shutil.rmtree("raw")
    training = text_input("corpus", is_training=True)
    training.dataset.evaluated = [text_input(write("eval.jsonl", json_lines([{"text": TEXTS[77]}]))).dataset]
    (kept,) = training.sources
    assert [token for row in range(len(kept)) for token in kept.row(row).labels] == ids(*TEXTS[:77], *TEXTS[78:])


@pytest.mark.parametrize("damage", [os.remove, cut_short, flip_a_bit])
@pytest.mark.parametrize("file", [lambda: stored("chunks")[0], main_index], ids=["chunk", "index"])
def test_damage_is_mended(damage, file):
    assert prepare().status == 0
    intact = (damaged := file()).read_bytes()
    damage(damaged)
    assert tokens_of("corpus") == ids(*TEXTS) and damaged.read_bytes() == intact


def test_damage_is_refused_where_the_text_is_gone():
    assert prepare().status == 0
    shutil.rmtree("raw")
    flip_a_bit(chunk := stored("chunks")[0])
    with pytest.raises(ConfigError, match=f"{chunk.name} is damaged. Restore it from a copy"):
        tokens_of("corpus")
    write("corpus/corpus.rebec", Path("corpus/corpus.rebec").read_text().replace('"tokens": ', '"tokens": 1'))
    with pytest.raises(ConfigError, match=r"corpus\.rebec is damaged"):
        tokens_of("corpus")


def test_another_tokenizer_or_text_field_is_refused():
    assert prepare().status == 0
    for tokenizer in (word_tokenizer("words.json", ["This"]), tokenizers.amended("bytes", ["record"])):
        with pytest.raises(ConfigError, match="was prepared with another tokenizer, which was then 'bytes'"):
            tokens_of("corpus", tokenizer=tokenizer)
    with pytest.raises(ConfigError, match="was prepared with TEXT_FIELD='text', so TEXT_FIELD='body' cannot apply"):
        tokens_of("corpus", text_field="body")


def test_another_chat_template_is_refused_only_for_a_corpus_of_chats():
    chats = write("chats.jsonl", json_lines([CHAT]))
    assert prepare().status == prepare(data=chats, to="chats").status == 0
    (batch,), (expected,) = (list(text_input(paths, seq_len=64)) for paths in ("chats", chats))
    assert batch.weights.tolist() == expected.weights.tolist() and batch.ids.tolist() == expected.ids.tolist()
    other = tokenizers.amended("bytes", chat_template=write("chatml.jinja", CHATML))
    assert tokens_of("corpus", tokenizer=other) == ids(*TEXTS)
    with pytest.raises(ConfigError, match="another tokenizer"):
        tokens_of("chats", tokenizer=other)


@pytest.mark.slow
def test_corpora_and_files_can_be_listed_together_or_lie_in_one_folder():
    assert prepare(data="raw/[01].jsonl", to="all/a").status == prepare(data="raw/2.jsonl", to="all/b").status == 0
    assert tokens_of(["all", "raw/3.jsonl"]) == tokens_of(["all/*", "raw/3.jsonl"]) == ids(*TEXTS)


def test_only_those_who_can_read_the_text_can_read_its_tokens():
    os.chmod("raw/0.jsonl", 0o600)
    assert prepare(data="raw/0.jsonl").status == 0
    assert {file.stat().st_mode & 0o777 for file in Path("corpus").rglob("*") if file.is_file()} == {0o600}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--to=raw/corpus"], "would become part of TRAIN_DATA's raw"),
        (["--to=notes"], "holds other files, such as mine.txt"),
        (["--to=notes/mine.txt"], "is a file"),
        (["--to=gs://bucket/corpus"], "is not on a disk"),
        (["--fdl.TRAIN_DATA={'raw/0.jsonl': 1, 'raw/1.jsonl': 2}"], "TRAIN_DATA is a mixture"),
        (["--fdl.TRAIN_DATA=notes/mine.txt"], "mine.txt is empty"),
        (["--fdl.TRAIN_DATA=['raw', 'chats.jsonl']"], "one is plain text and one an example"),
        (["--exp=BertClassifier", "--fdl.TRAIN_DATA=labels.jsonl"], "a classifier also needs labels"),
        (["--num_hosts=2", "--host_idx=2"], "with I from 0 to N - 1"),
        (["--nodes=2"], "--nodes needs --cluster"),
        (["--cluster=local"], "takes --cluster=slurm or kubernetes"),
        (["--cluster=slurm", "--nodes=5", "--dry_run"], "makes work for 4 of the 5 tasks"),
        (["--show=1"], "--show does not go with --to"),
    ],
)
def test_a_mistake_is_refused(flags, message):
    write("notes/mine.txt", "")
    write("chats.jsonl", json_lines([CHAT]))
    write("labels.jsonl", json_lines({"text": text, "label": len(text)} for text in TEXTS))
    outcome = prepare(*flags)
    assert outcome.status == 2 and message in outcome.err, outcome.err


def test_a_cluster_needs_a_folder_to_fill():
    assert "Name its folder with --to" in command("prepare", "--exp=TinyLm", "--cluster=slurm").err
