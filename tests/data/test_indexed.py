"""Arrays and Grain datasets as inputs: the same batches on any processes, no replay, and honest evaluation."""

import itertools

import grain
import numpy as np
import pytest
from flax import linen as nn

import rebec
from rebec import ArrayInput, Config, ConfigError, GrainInput
from rebec.data.base import History
from rebec.experiments import FlaxExperiment
from rebec.resolving.resolve import resolve
from rebec.trainer import held_out


def arrays(numbers):
    return Config(ArrayInput, arrays={"inputs": np.array(numbers)})


def dataset(numbers):
    return grain.MapDataset.source(list(numbers)).map(lambda number: {"inputs": number})


def indexed(numbers):
    return Config(GrainInput, dataset=dataset(numbers))


def stream(numbers):
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return Config(GrainInput, dataset=dataset(numbers).shuffle(1).repeat().to_iter_dataset(options))


def job_of(data, **knobs):
    knobs = {"BATCH_SIZE": 8, "ICI_MESH_SHAPE": [1, 1, 1]} | knobs
    return resolve(FlaxExperiment(MODEL=Config(nn.Dense, 2), TRAIN_DATA=data, **knobs)).job


def served(source, batches=None):
    return [number for batch in itertools.islice(source, batches) for number in batch["inputs"].tolist()]


@pytest.mark.parametrize("make", [arrays, indexed, stream])
def test_processes_share_the_same_batches_and_resume_from_a_position(make):
    job = job_of(make(range(12)))
    whole = served(job.open_input(job.train_input), 6)
    assert sorted(whole[:12]) == sorted(whole[12:24]) == list(range(12)) and whole[:12] != whole[12:24]
    first, second = job.open_input(job.train_input), job.open_input(job.train_input)
    first.skip(2)
    second.serve_own_rows(lambda shape: [2, 3, 6, 7])
    second.resume_from_positions(10**12, [first.position_to_save()] * 3)
    assert served(second, 4) == [number for row, number in enumerate(whole[16:]) if row % 4 >= 2]


@pytest.mark.parametrize("make", [arrays, indexed])
def test_each_example_is_either_trained_on_or_scored_once(make):
    numbers = [*range(200), *range(100)]
    job = job_of(make(numbers), NUM_EPOCHS=1, BATCH_SIZE=7)
    training, evaluation, _ = held_out.for_training(job)
    steps = training.last_step_of_epochs()
    trained = served(training)
    scored = served(job.reader(evaluation["held_out"]).one_pass())
    assert 10 < len(scored) < 60 and set(scored).isdisjoint(trained)
    assert sorted(trained[: 300 - len(scored)] + scored) == sorted(numbers)
    assert len(trained) == 7 * steps < 300 - len(scored) + 7
    assert served(held_out.for_training(job_of(make(numbers), SEED=2)).evaluation["held_out"]) == scored


def test_evaluation_data_is_left_out_of_training_and_trained_examples_are_never_scored():
    training, _, kept = held_out.for_training(job_of(arrays(range(80)), EVAL_DATA=arrays(range(70, 90))))
    assert set(served(training, 20)) == set(range(70))

    def trained_sets(**knobs):
        job = job_of(arrays(range(80)), **knobs)
        sets = {config.name: job.open_input(config) for config in job.eval_inputs}
        return job.open_input(job.train_input).hold_out_for_scoring(sets, History(kept[held_out.FILE], "all", None))

    assert trained_sets(EVAL_DATA={"new": arrays(range(75, 99)), "all": arrays(range(80))}) == ["all"]
    with pytest.raises(ConfigError, match="has trained on 5 examples of the set eval"):
        trained_sets(EVAL_DATA=arrays(range(65, 90)))
    with pytest.raises(ConfigError, match="of the set held_out"):
        trained_sets()


def augmented(example, rng):
    return {"inputs": example["inputs"] + rng.integers(1, 1024) / 1024}


@pytest.mark.parametrize("is_sliced", [False, True])
def test_a_shuffled_dataset_keeps_its_split_in_every_epoch_and_is_augmented_anew(is_sliced):
    shuffled = dataset(range(100)).random_map(augmented, seed=1).shuffle(0)
    knobs = {"EVAL_DATA": Config(GrainInput, dataset=shuffled[80:])} if is_sliced else {}
    job = job_of(Config(GrainInput, dataset=shuffled[:80] if is_sliced else shuffled), NUM_EPOCHS=3, **knobs)
    training, evaluation, _ = held_out.for_training(job)
    trained = served(training)
    scored = [int(number) for source in evaluation.values() for number in served(source)]
    assert scored and sorted([*set(map(int, trained)), *scored]) == list(range(100))
    assert len(set(trained)) > 0.95 * len(trained)


def coin_flips(count, features):
    rng = np.random.default_rng(0)
    inputs = rng.integers(0, 2, (count, features))
    return {"inputs": inputs, "labels": rng.random(count) < 0.1 + 0.8 * inputs[:, 0]}


def part_of(columns, rows, **fields):
    return Config(ArrayInput, arrays={name: array[rows] for name, array in columns.items()}, **fields)


def sizes(data, **knobs):
    """Returns the number of examples in an epoch of training and in each evaluation set, which `eval` accepts too."""
    job = job_of(data, NUM_EPOCHS=1, BATCH_SIZE=1, **knobs)
    training, evaluation, kept = held_out.for_training(job)
    assert training.hold_out_for_scoring(evaluation, History(kept[held_out.FILE], None, None)) == []
    return [training.last_step_of_epochs(), *(len(source._served) for source in evaluation.values())]


@pytest.mark.parametrize("features", [2, 6, 12])
def test_examples_that_are_equal_by_chance_are_trained_on(features):
    data = coin_flips(2000, features)
    assert sizes(part_of(data, slice(1600)), EVAL_DATA=part_of(data, slice(1600, None))) == [1600, 400]
    trained, scored = sizes(part_of(data, slice(None)))
    assert trained + scored == 2000 and 170 < scored < 230


def test_equal_examples_that_chance_does_not_explain_are_copies_or_need_the_switch():
    data = coin_flips(1600, 12)
    with pytest.raises(ConfigError, match=r"100% of the examples of the set eval .* equal_by_chance"):
        sizes(part_of(data, slice(None)), EVAL_DATA=part_of(data, slice(400)))
    data = coin_flips(100, 60)
    first = part_of(data, slice(10))
    assert sizes(part_of(data, np.tile(np.arange(100), 5)), EVAL_DATA=first) == [450, 10]
    oversampled = np.r_[:100, np.tile(np.arange(20), 4)]
    with pytest.raises(ConfigError, match=r"56% of TRAIN_DATA's examples equal another.* equal_by_chance"):
        sizes(part_of(data, oversampled), EVAL_DATA=first)
    assert sizes(part_of(data, oversampled, equal_by_chance=False), EVAL_DATA=first) == [130, 10]
    assert sizes(part_of(data, oversampled, equal_by_chance=True), EVAL_DATA=first) == [180, 10]


@pytest.mark.parametrize("dtype", [np.uint8, int, float])
def test_a_copy_is_found_whatever_its_weight_and_the_dtype_of_its_label(dtype):
    data = coin_flips(100, 60)
    weighted = data | {"labels": data["labels"].astype(dtype), "weights": np.ones(100)}
    assert sizes(part_of(weighted, slice(None)), EVAL_DATA=part_of(data, slice(10))) == [90, 10]
    jobs = [job_of(part_of(weighted | {"weights": np.full(100, weight)}, slice(None))) for weight in (1, 2)]
    assert len({job.open_input(job.train_input).fingerprint_of_data() for job in jobs}) == 2


def test_copies_of_a_job_share_its_arrays():
    inputs = np.zeros((50, 2))
    job = job_of(Config(ArrayInput, arrays={"inputs": inputs}))
    for config in (job.train_input, *job.eval_inputs):
        assert job.open_input(config.clone()).arrays.value["inputs"] is inputs


def test_the_later_of_batch_size_and_the_inputs_own_wins():
    class Own(FlaxExperiment):
        MODEL = Config(nn.Dense, 2)
        TRAIN_DATA = arrays(range(9)).set(batch_size=4)
        ICI_MESH_SHAPE = [1, 1, 1]

    assert [rebec.resolve(each).train_input.batch_size for each in (Own(), Own(BATCH_SIZE=2))] == [4, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Config(ArrayInput, arrays={"inputs": np.zeros(3), "labels": np.zeros(4)}), "inputs has 3, labels has 4"),
        (Config(ArrayInput, arrays={"inputs": [1, 2]}), "inputs must be a NumPy array of numbers"),
        (Config(ArrayInput, arrays=np.zeros(3)), "must be a dict of arrays"),
        (Config(GrainInput, dataset=dataset(range(9)).batch(3).repeat()), r"Leave .batch\(\) out"),
        (Config(GrainInput, dataset=dataset(range(9)).filter(lambda x: x["inputs"] > 3)), "add .to_iter_dataset"),
        (Config(GrainInput, dataset=grain.MapDataset.range(9)), "must be a dict"),
        (Config(GrainInput, dataset=[1]), "must be one of Grain's"),
        (Config(GrainInput, dataset=dataset(range(9)).map(lambda _: {"inputs": np.random.rand()})), "random_map"),
        (Config(GrainInput, dataset=dataset(range(9)).shuffle(0)[:5].repeat()), "reseed_each_epoch=False"),
        (Config(GrainInput, dataset=dataset(range(9)).map(lambda x: x | {"weights": -1})), "must be 0 or more"),
        (Config(ArrayInput, arrays={"inputs": np.zeros(3), "weights": np.arange(-1, 2)}), "must be 0 or more"),
    ],
)
def test_data_that_cannot_be_served_is_refused(data, message):
    with pytest.raises(ConfigError, match=message):
        held_out.for_training(job_of(data))
