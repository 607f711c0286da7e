"""Compares the wait for the first batch from prepared corpora of 10^9 and 10^12 tokens.

    python benchmarks/corpus.py [--rounds=5]

The corpora are simulated. Their indexes have their real size and format, but are sparse files: only the table of
chunks and the first pages of blocks are written. Each chunk has its own name and checksums, and is written only if a
rehearsal reads it. A read of anything else would fail its checksum, and so the benchmark.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import measuring
import numpy as np

from rebec.data import files, prepared, tokenizers
from rebec.data.documents import DocumentReader
from rebec.data.stores import blocks, chunks, index, tables
from rebec.data.stores.file_groups import Group
from rebec.data.stores.store import Store
from rebec.data.text import TextInput

SIZES = (10**9, 10**12)
CHUNK_TOKENS = 10**6
DOCUMENT_TOKENS = 1000
WRITTEN_BLOCKS = 170 * 100  # A hundred whole pages.


def first_batch(folder):
    """Opens the corpus as a run does, with a share held out, and returns its first batch."""
    fields = {"batch_size": 32, "seq_len": 2048, "is_training": True, "part": "kept"}
    with tempfile.TemporaryDirectory() as cache:
        source = TextInput(paths=folder, cache_dir=cache, **fields)
        source.hold_out_for_training({}, None)
        source.fingerprint_of_data()
        return source.get_next()


def simulate(folder, tokens):
    """Writes a corpus of so many tokens. Its manifest starts as that of a real corpus."""
    text = folder.with_suffix(".txt")
    text.write_text("Some text.")
    store = Store(DocumentReader(tokenizers.load("bytes")), str(folder.with_suffix(".cache")), folder)
    prepared.write(store, [Group([text])], "bytes", prepared.Share(), workers=1)

    random = np.random.default_rng(0)
    ends = np.arange(DOCUMENT_TOKENS, CHUNK_TOKENS + 1, DOCUMENT_TOKENS)
    stretch = chunks.stretch_of(random.integers(2, 258, CHUNK_TOKENS), ends, np.zeros(0, bool))
    summary = chunks.summarise(stretch, pieces=len(ends), digest=1)
    listed = [chunks.Chunk.of(random.bytes(16).hex(), summary) for _ in range(tokens // CHUNK_TOKENS)]
    documents = tokens // DOCUMENT_TOKENS
    layout = index.Layout(summary._replace(tokens=tokens, documents=documents), len(listed), documents)
    name = index.name_of([tokens])
    write_index(store.index_file(name), layout, listed, random)
    manifest = prepared.read_manifest(folder) | {"index": name, "layout": layout.as_json()}
    (folder / files.CORPUS_MANIFEST).write_bytes(tables.record(manifest))

    def write_and_read(self, start, stop, read=index.Index.read):
        chunk = listed[start // CHUNK_TOKENS]
        file = tables.path_of(folder / "chunks", chunk.name)
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(chunks.encode(chunk.name, summary, stretch))
        return read(self, start, stop)

    index.Index.read = write_and_read  # This process only rehearses.
    first_batch(folder)
    return store.index_file(name).stat().st_size


def write_index(file, layout, listed, random):
    opened = index.Index(file, layout, Path())
    starts = range(0, layout.summary.tokens, CHUNK_TOKENS)
    rows = [
        (bytes.fromhex(chunk.name), start, start + chunk.tokens, chunk.id_bytes, chunk.seed)
        for chunk, start in zip(listed, starts, strict=True)
    ]
    lowest = np.zeros(WRITTEN_BLOCKS, blocks.BLOCK)
    lowest["key"] = np.arange(WRITTEN_BLOCKS, dtype="<u8") * np.uint64(blocks.KEY_LIMIT // layout.blocks)
    lowest["start"] = random.choice(layout.blocks, WRITTEN_BLOCKS, replace=False) * DOCUMENT_TOKENS
    lowest["stop"] = lowest["start"] + DOCUMENT_TOKENS
    file.parent.mkdir(exist_ok=True)
    with file.open("wb") as stream:
        stream.writelines(opened.chunks.encode([np.array(rows, index.CHUNK)]))
        stream.writelines(opened.blocks.encode([lowest]))
        stream.seek(opened.ends.end)
        stream.write(tables.footer(layout.as_json(), file.name))


def time_first_batch(folder):
    import grain  # noqa: F401  Importing takes the same time at any size, and would hide a difference.

    start, cpu_start = time.perf_counter(), time.process_time()
    batch = first_batch(folder)
    assert batch.weights.all()
    print(json.dumps([time.perf_counter() - start, time.process_time() - cpu_start]))


def measure(folder):
    """Returns the seconds, the CPU seconds and the peak GiB of a fresh process."""
    output, peak_gib = measuring.run([sys.executable, __file__, f"--read={folder}"])
    return *json.loads(output), peak_gib


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--read", help=argparse.SUPPRESS)
    parser.add_argument("--simulate", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.read:
        return time_first_batch(flags.read)
    if flags.simulate:
        return print(simulate(Path(flags.simulate[0]), int(flags.simulate[1])))
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(size)) for size in SIZES]
        for folder, size in zip(folders, SIZES, strict=True):
            # A child's peak memory starts at its parent's, so the parent must stay small.
            index_bytes, _ = measuring.run([sys.executable, __file__, "--simulate", str(folder), str(size)])
            print(f"{size:.0e} tokens: {size // CHUNK_TOKENS:,} chunks, an index of {int(index_bytes) / 1e6:,.0f} MB")
        rounds = [[measure(folder) for folder in folders] for _ in range(flags.rounds)]
    for column, unit in enumerate(["seconds", "CPU seconds", "GiB at the peak"]):
        pairs = [(small[column], large[column]) for small, large in rounds]
        medians = " and ".join(f"{statistics.median(values):.3f}" for values in zip(*pairs, strict=True))
        print(f"{medians} {unit}: {measuring.ratio(large / small for small, large in pairs)}")


if __name__ == "__main__":
    main()
