"""Benchmarks give what lm-eval's own `hf` model gives. All tasks are local."""

import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import tokenizers
import yaml
from transformers_side import LLAMA_SIZES, save_random

import rebec
from rebec import loading
from rebec.inference.benchmarks import Suite, compare
from rebec.resolving import target
from support import ROOT, command, free_port, small, small_flags

pytestmark = pytest.mark.slow

CONTEXT = 32
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content | trim }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
WRITE = {"output_type": "generate_until", "doc_to_target": "answer"}
STOPPED = {"until": ["e t", "7"], "max_gen_toks": 6}
SAMPLED = STOPPED | {"do_sample": True, "temperature": 2, "top_p": 0.99}
FILTERS = [
    {"name": "first", "filter": [{"function": "take_first"}]},
    {"name": "most", "filter": [{"function": "majority_vote"}, {"function": "take_first"}]},
]
TASKS = {
    "choose": CHOICE | {"metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]},
    "begun": CHOICE | {"gen_prefix": "It is"},
    "bare": CHOICE | {"doc_to_text": "{{ '' }}", "num_fewshot": 0},
    "last": {"output_type": "loglikelihood", "doc_to_text": "{{ question }} ", "doc_to_target": "answer"},
    "whole": {"output_type": "loglikelihood_rolling", "doc_to_target": "story"},
    "write": WRITE | {"generation_kwargs": STOPPED},
    "bleu": WRITE | {"generation_kwargs": STOPPED, "metric_list": [{"metric": "bleu"}]},
    "long": WRITE,
    "vote": WRITE | {"generation_kwargs": SAMPLED, "repeats": 3, "filter_list": FILTERS, "unsafe_code": True},
    "beams": WRITE | {"generation_kwargs": STOPPED | {"num_beams": 4}},
    "unsafe": CHOICE | {"unsafe_code": True},
    "fetches": CHOICE | {"metric_list": [{"metric": "no_such_metric", "aggregation": "mean"}]},
    "typo": CHOICE | {"doc_to_text": "{{ qestion }}"},
}


def write_tasks(folder):
    folder.mkdir()
    items = []
    for n in range(24):
        choices = [str(n * (n % 7) + offset) for offset in (0, 100, 1)]
        question = "Think of this. " * (n % 4) ** 3 + f"{n} times {n % 7} is"
        items.append({"question": question, "choices": choices, "label": n % 3, "answer": choices[0]})
        items[-1]["story"] = f"{question} {choices[0]}. " * (1 + n % 3)
    (folder / "items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    files = dict.fromkeys(["train", "test"], str(folder / "items.jsonl"))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")}}
    shared |= {"test_split": "test", "training_split": "train", "doc_to_text": "question"}
    for name, config in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | shared | config))
    group = {"group": "both", "task": ["choose", "last"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    return folder


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("benchmarks") / "tasks")


@pytest.fixture(scope="module")
def open_model(tmp_path_factory, text_file):
    """A random Llama whose tokenizer, like Llama 2's, adds a start token and joins each space to the next word."""
    folder = tmp_path_factory.mktemp("model")
    config = LLAMA_SIZES | {"model_type": "llama", "vocab_size": 96, "max_position_embeddings": CONTEXT}
    save_random(folder, config | {"eos_token_id": 2})
    for file in [*folder.glob("*token*"), *folder.glob("*.jinja")]:
        file.unlink()
    tokenizer = tokenizers.SentencePieceBPETokenizer()
    texts = [text_file.read_text(), *["Think of this. It is user: system: assistant: Be brief."] * 50]
    tokenizer.train_from_iterator(texts, 96, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("trained") / "run"
    assert command(*training(text_file), f"--job_log_dir={folder}").status == 0
    return folder


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "run"))


def training(text_file):
    return small_flags(text_file, CHECKPOINT_EVERY_N_STEPS=2, EVAL_INTERVAL_STEPS=0, LEARNING_RATE=0.03)


def benchmark(tasks, names, *flags):
    return command("eval", f"--tasks={names}", f"--include_path={tasks}", "--json", *flags)


def kept(run, step, task):
    (file,) = Path(run).glob(f"benchmarks/benchmarks_{step:08}/{task}.*.json")
    return json.loads(file.read_text())


class Recorder:
    """Takes the place of a run's store, and holds the responses."""

    def __init__(self):
        self.kept = {}

    def responses(self, task, requests):
        return None

    def keep(self, task, requests, result, settings, responses):
        self.kept[task] = responses


@pytest.fixture(scope="module")
def loaded(open_model):
    return rebec.load_model(open_model, mesh=[1, 2, 2], FPROP_DTYPE="float32")


@pytest.mark.parametrize(
    ("names", "ours", "theirs"),
    [
        ("both,bare,whole,write", {}, {}),
        ("choose,write", {"num_fewshot": 2}, {"num_fewshot": 2}),
        (
            "choose,begun,write",
            {"num_fewshot": 1, "system": "Be brief.", "limit": 8},
            {"num_fewshot": 1, "system_instruction": "Be brief.", "limit": 8, "apply_chat_template": True},
        ),
    ],
    ids=["plain", "examples", "chat"],
)
def test_every_response_and_score_is_that_of_lm_evals_own_model(tasks, open_model, loaded, names, ours, theirs):
    from lm_eval import evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager
    from transformers import AutoModelForCausalLM, AutoTokenizer

    peer = HFLM(AutoModelForCausalLM.from_pretrained(open_model), tokenizer=AutoTokenizer.from_pretrained(open_model))
    their_tasks = TaskManager(include_path=tasks, include_defaults=False).load(names.split(","))
    options = dict(theirs)
    shots = options.pop("num_fewshot", 0)
    for task in their_tasks["tasks"].values():
        task.set_config("num_fewshot", shots)
        task.set_fewshot_seed(1234)
    expected = evaluate(peer, their_tasks, bootstrap_iters=0, fewshot_as_multiturn=True, **options)

    results = Suite(names, tasks, **ours).run(loaded, recorder := Recorder())
    assert results.keys() == expected["results"].keys() and loaded.context_length == CONTEXT
    for name, result in results.items():
        assert result.values == pytest.approx({key: expected["results"][name][key] for key in result.values}, rel=1e-4)
    for name, samples in expected["samples"].items():
        responses = [response for sample in samples for (response,) in sample["resps"]]
        if name == "write":
            assert recorder.kept[name] == responses and len(set(responses)) > 3
        else:
            np.testing.assert_allclose(recorder.kept[name], responses, rtol=1e-5, atol=1e-4)
        for item, sample in zip(results[name].items, samples, strict=True):
            assert item == {f"{key},none": pytest.approx(sample[key], rel=1e-4) for key in sample["metrics"]}
    assert results["choose"].num_truncated > 0


def test_an_open_model_leaves_no_file_and_the_generators_as_they_were(tasks, open_model):
    random.seed(5), np.random.seed(5)
    report = benchmark(tasks, "choose", f"--exp=hf:{open_model}", "--limit=3", "--mesh=1,1,1").json
    assert (random.random(), np.random.rand()) == (random.Random(5).random(), np.random.RandomState(5).rand())
    assert list(report["tasks"]["choose"]) == ["acc", "acc_norm"] and report["items"] == {"choose": 3}
    assert report["context_length"] == CONTEXT and not os.listdir()


def test_intervals_are_those_of_scipy(tasks, run):
    report = benchmark(tasks, "both,whole", "--job_log_dir=run", "--against=run:2").json
    assert (report["step"], report["against"]["step"], report["context_length"]) == (6, 2, 16)

    def scores(task, metric):
        return [np.array([item[metric] for item in kept(run, step, task)["items"]]) for step in (6, 2)]

    found = report["differences"]["choose"]["acc"]
    expected = scipy.stats.ttest_rel(*scores("choose", "acc")).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(expected) and found["may_be_noise"]

    first, second = scores("whole", "bits_per_byte")

    def difference(rows):
        return np.subtract(*(-side[rows, 0].sum() / side[rows, 1].sum() / np.log(2) for side in (first, second)))

    found = report["differences"]["whole"]["bits_per_byte"]
    low, high = scipy.stats.bootstrap([np.arange(24)], difference, method="percentile", rng=0).confidence_interval
    assert found["difference"] == pytest.approx(difference(np.arange(24)))
    assert (found["low"], found["high"]) == pytest.approx((low, high), abs=(high - low) / 10)
    assert found["verdict"] == "This is better, by more than noise." and not found["may_be_noise"]
    means = [report["differences"][task]["acc"]["difference"] for task in ("choose", "last")]
    assert report["differences"]["both"]["acc"]["difference"] == pytest.approx(np.mean(means))

    checkpoint = run / "checkpoints/checkpoint_00000006"
    same = command(
        "eval", "--tasks=choose,bleu", f"--include_path={tasks}", "--job_log_dir=run", f"--against={checkpoint}"
    )
    assert same.out.count("+0.0000 to +0.0000  Every item has the same score.") == 3


def test_a_few_changed_items_may_be_noise_and_a_group_pools_its_tasks(tasks):
    from lm_eval.api.metrics import mean

    from rebec.inference.benchmarks import Result

    def results(right):
        items = [{"acc,none": float(index < right)} for index in range(200)]
        task = Result({"acc,none": right / 200}, 200, {"acc,none": True}, items, {"acc,none": mean})
        return {"choose": task, "last": task, "both": Result(task.values, 400, task.higher_is_better)}

    suite = Suite("both", tasks)
    few = compare(suite, results(105), results(100))["choose"]["acc"]
    assert few.low > 0 and few.may_be_noise and "only 5" in few.verdict
    many = compare(suite, results(60), results(100))
    task, group = many["choose"]["acc"], many["both"]["acc"]
    assert group.high - group.low == pytest.approx((task.high - task.low) / np.sqrt(2), rel=0.12)
    assert task.verdict == group.verdict == "This is worse, by more than noise."


def test_responses_are_reused_only_for_the_same_weights_items_and_settings(run, text_file):
    tasks = write_tasks(Path("tasks").absolute())

    def is_reused(*flags):
        outcome = benchmark(tasks, "choose", "--job_log_dir=run", *flags)
        assert outcome.status == 0, outcome.err
        return "using the responses" in outcome.err

    assert not is_reused()
    first = kept(run, 6, "choose")
    assert is_reused() and kept(run, 6, "choose") == first and first["settings"]["context_length"] == 16
    assert first["metrics"]["acc"] == np.mean([item["acc"] for item in first["items"]])

    # A new key to the answers needs no new responses, and gives new scores.
    config = tasks / "choose.yaml"
    config.write_text(config.read_text().replace("doc_to_target: label", "doc_to_target: 1"))
    assert is_reused() and kept(run, 6, "choose")["items"] != first["items"]

    (file,) = run.glob("benchmarks/*/*.json")
    file.write_text(file.read_text().replace("[[-", "[[-1", 1))
    assert not is_reused() and kept(run, 6, "choose")["responses"] == first["responses"]
    assert not is_reused("--limit=5") and not is_reused("--fdl.FPROP_DTYPE=bfloat16")
    (tasks / "items.jsonl").write_text((tasks / "items.jsonl").read_text().replace("23 times", "32 times"))
    assert not is_reused()

    # A rollback sets the results aside. Even if they are put back, they do not serve the new weights.
    assert not is_reused("--restore_checkpoint_step=2")
    retrain = "--restore_checkpoint_step=4", "--fdl.LEARNING_RATE=0.001", "--allow_config_change"
    assert command("--job_log_dir=run", *retrain).status == 0
    assert os.listdir(run / "benchmarks") == ["benchmarks_00000002"]
    shutil.move(run / "set_aside/1_after_step_4/benchmarks_00000006", run / "benchmarks")
    assert not is_reused()


def test_a_task_with_consent_samples_each_repeat_and_names_its_filters(tasks, run):
    report = benchmark(tasks, "vote", "--job_log_dir=run", "--limit=2", "--chat", "--confirm_run_unsafe_code").json
    assert list(report["tasks"]["vote"]) == ["exact_match/first", "exact_match/most"]
    assert len(set(kept(run, 6, "vote")["responses"])) == 6


def test_a_run_that_cannot_be_written_still_gives_its_results(tasks, run):
    (run / "benchmarks").write_text("mine")  # Permissions would not stop a superuser.
    outcome = benchmark(tasks, "choose", "--job_log_dir=run")
    assert outcome.json["items"] == {"choose": 24} and "results are not kept" in outcome.err
    assert command("--job_log_dir=run").status == 0 and (run / "benchmarks").read_text() == "mine"


def test_live_weights_score_as_their_checkpoint_does(tasks, text_file, run):
    suite = Suite("whole", tasks, limit=4)
    result = rebec.train(small(text_file, NUM_TRAIN_STEPS=2, EVAL_INTERVAL_STEPS=0), "live")
    live, other, saved = (suite.run(rebec.load_model(source))["whole"].metrics for source in (result, run, "live"))
    assert live == pytest.approx(saved, rel=1e-4) and live != pytest.approx(other, rel=1e-2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tasks=chose", "There is no task 'chose'.*Did you mean choose"),
        ("--tasks=,", "names no task"),
        ("--tasks=choose --include_path=absent", "is no folder"),
        ("--tasks=choose --include_path=run", "holds no file that ends in .yaml"),
        ("--tasks=choose --include_path=broken", "a.yaml cannot be read"),
        ("--tasks=choose --include_path=twice", "both define choose"),
        ("--tasks=typo", "typo failed.*qestion"),
        ("--tasks=long", "256 tokens.*context of 16"),
        ("--tasks=beams", "num_beams=4"),
        ("--tasks=unsafe", "code that the model writes.*--confirm_run_unsafe_code"),
        ("--tasks=fetches", "no metric 'no_such_metric'.*--confirm_run_unsafe_code"),
        ("--tasks=whole --chat", "--chat has no effect"),
        ("--tasks=bare --num_fewshot=2", "--num_fewshot has no effect"),
        ("--tasks=choose --against=run:5", "step 5"),
        ("--tasks=choose --against=absent", "absent is no run"),
        ("--against=run", "is for benchmarks"),
    ],
)
def test_mistakes_are_refused_before_any_weights_are_read(tasks, run, monkeypatch, flags, message):
    from lm_eval.tasks._index import TaskIndex

    own_files = TaskIndex._iter_yaml_files  # lm-eval's own thousands take seconds to read.
    monkeypatch.setattr(TaskIndex, "_iter_yaml_files", lambda root: itertools.islice(own_files(root), 20))
    monkeypatch.setattr(target, "read_weights", lambda *_: pytest.fail("The weights were read."))
    for file, text in {
        "broken/a.yaml": "task: [",
        "twice/a.yaml": "task: choose",
        "twice/b.yaml": "task: choose",
    }.items():
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_text(text)
    folder = [f"--include_path={tasks}"] if "--tasks" in flags else []
    outcome = command("eval", "--job_log_dir=run", *folder, *flags.split())
    assert outcome.status == 2 and re.search(message, outcome.err), outcome.err


def test_a_model_that_continues_no_text_is_refused(tasks):
    with loading.opened(target.Request("TinyBert")) as model, pytest.raises(rebec.ConfigError, match="is a BertModel"):
        Suite("choose", tasks).run(model)  # It has no weights to read.


def test_a_missing_extra_gives_the_install_command(tasks, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    assert "pip install -e '.[eval]'" in benchmark(tasks, "choose", "--exp=TinyLm").err


# In process 0, PyTorch cannot be found. In process 1 it can, and must not be imported.
WITHOUT_PYTORCH = """
import sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
if "--host_idx=0" in sys.argv:
    PathFinder.find_spec = lambda name, *rest: None if name in ("torch", "transformers") else find(name, *rest)
from rebec import cli
sys.exit(cli.main() or "torch" in sys.modules)
"""


def test_two_processes_without_pytorch_give_what_one_does(tasks, run):
    flags = ["eval", "--tasks=choose,write", f"--include_path={tasks}", "--job_log_dir=run", "--json", "--limit=6"]
    line = [sys.executable, "-c", WITHOUT_PYTORCH, *flags, "--cpu_devices=1", "--mesh=1,1,2", "--num_hosts=2"]
    line.append(f"--server_addr=127.0.0.1:{free_port()}")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    pair = [subprocess.Popen([*line, f"--host_idx={index}"], text=True, **options) for index in (0, 1)]
    (first, errors), (second, more_errors) = [each.communicate(timeout=300) for each in pair]
    assert [each.returncode for each in pair] == [0, 0] and not second, errors + more_errors
    together = {task: kept(run, 6, task)["responses"] for task in ("choose", "write")}
    shutil.rmtree(run / "benchmarks")
    assert command(*flags).json == json.loads(first) and kept(run, 6, "write")["responses"] == together["write"]
    np.testing.assert_allclose(kept(run, 6, "choose")["responses"], together["choose"], atol=1e-4)
