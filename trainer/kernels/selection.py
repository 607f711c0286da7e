"""Chooses each attention kernel of a run: the fastest that has passed its trial in every process."""

import logging
from collections.abc import Collection, Mapping

from rebec.core import hardware, processes
from rebec.core.errors import ConfigError
from rebec.core.hardware import Hardware
from rebec.layers.kernels import choice
from rebec.layers.kernels.operands import Case
from rebec.trainer.kernels import verdicts
from rebec.trainer.kernels.verdicts import Machine, Verdict
from rebec.weights.bound_model import BoundModel

Cases = Collection[tuple[Case, str]]  # Each case is paired with the kernel that was asked for, or "auto".
Verdicts = Mapping[tuple[Case, str], Verdict]  # The key is a case and a kernel's name.

_log = logging.getLogger(__name__)


def candidates(case: Case, asked: str, device: Hardware) -> list[str]:
    """Returns the attention kernels to test for a layer's options, where `asked` is a kernel's name or "auto".

    The list is empty if no fused kernel was asked for or could run, as on a CPU.
    """
    if asked != "auto":
        needs_trial = asked in choice.FUSED and not choice.obstacle(asked, case, device)
        return [asked] if needs_trial else []
    fused = [name for name in choice.FUSED if not choice.obstacle(name, case, device)]
    return [*fused, "blockwise"] if fused else []


def try_all(cases: Cases, machine: Machine, gpu: int | None = None) -> Verdicts:
    """Returns the result of testing each candidate kernel on each case in this process, cached if possible."""
    results = {}
    for case, asked in cases:
        for name in candidates(case, asked, machine.device):
            results[case, name] = verdicts.get(name, case, machine, gpu)
    return results


def choose(
    model: BoundModel, deterministic: bool, earlier: Mapping[str, str] | None = None, refit: bool = False
) -> dict[str, str]:
    """Chooses, sets and logs a model's attention kernels. Returns those chosen for "auto", by `str(case)`.

    `earlier` is what this function returned before a restart. A kernel that was asked for and cannot run here raises
    ConfigError, unless `refit` is set, which treats that case as "auto".
    """
    cases = model.inventory.attention_cases
    device = hardware.current()
    earlier = earlier or {}
    tried = _job_verdicts(cases, device, deterministic)
    unfit = [(case, asked) for case, asked in cases if refit and refusal(case, asked, tried[case, asked], device)]
    if unfit:
        cases = [(case, "auto" if (case, asked) in unfit else asked) for case, asked in cases]
        tried = _job_verdicts(cases, device, deterministic)

    chosen = {}
    for case, asked in cases:
        if cause := refusal(case, asked, tried[case, asked], device):
            raise ConfigError(f"{cause} `rebec doctor` reports on each.")
        name, why = asked, "as asked"
        if asked == "auto":
            name, why = best(case, tried[case, asked], device, deterministic, earlier.get(str(case)))
            chosen[case] = name
        subject = "Attention" if len(cases) == 1 else f"Attention ({case})"
        _log.info("%s uses the %s kernel, %s.", subject, name, why)
        _log_failures(tried[case, asked], name)
    model.kernels = chosen
    return {str(case): name for case, name in chosen.items()}


def best(
    case: Case, tried: Mapping[str, Verdict], device: Hardware, deterministic: bool, earlier: str | None = None
) -> tuple[str, str]:
    """Returns the attention kernel that "auto" picks, given the test results `tried`, and the reason for the log.

    `earlier`, the kernel from before a restart, is kept if it still works. With `deterministic`, the first kernel that
    passed is taken instead of the fastest, since timings vary.
    """
    passed = [name for name, verdict in tried.items() if verdict.ok]
    is_usable_portable = earlier in choice.PORTABLE and not _has_failed(tried.get(earlier))
    if earlier and (earlier in passed or is_usable_portable):
        why = "as it did before the restart"
        new_choice, _ = best(case, tried, device, deterministic)
        if new_choice != earlier:
            why += f". A new run would take {new_choice}, which ATTENTION_KERNEL={new_choice!r} gives this one too"
        return earlier, why
    if not tried and device.platform == "cpu":
        return choice.portable(case, device), "the faster on a CPU at this length"
    if not tried:
        return "blockwise", "since no fused one serves this model here; `rebec doctor` with the same flags says why"
    if not passed:
        fallback = "plain" if _has_failed(tried["blockwise"]) else "blockwise"
        return fallback, "since no other has passed its trial"
    if deterministic:  # Timings vary, and two deterministic runs must not differ.
        return passed[0], "the first that passed its trial on this device"
    fastest = min(passed, key=lambda name: tried[name].seconds or 0)
    return fastest, "the fastest that passed its trial on this device"


def _has_failed(verdict: Verdict | None) -> bool:
    return verdict is not None and not verdict.ok and verdict.lasts


def refusal(case: Case, asked: str, tried: Mapping[str, Verdict], device: Hardware) -> str | None:
    """Returns why the attention kernel named `asked` cannot be used, or None if it can or `asked` is "auto".

    A failed test in `tried` is such a reason, unless the test could not open the device.
    """
    if asked == "auto":
        return None
    verdict = tried.get(asked)
    reason = verdict.reason if verdict and verdict.had_device else choice.obstacle_here(asked, case, device)
    if not reason:
        return None
    return (
        f"ATTENTION_KERNEL={asked!r} cannot serve this model ({case}) here: {reason}. Set "
        "ATTENTION_KERNEL='auto' for the best kernel that can."
    )


def _job_verdicts(cases: Cases, device: Hardware, deterministic: bool) -> dict[tuple[Case, str], dict[str, Verdict]]:
    """Tests the candidate kernels of each case, and returns each kernel's worst result in any process of the job."""
    names_by_case = {(case, asked): candidates(case, asked, device) for case, asked in cases}
    local: Verdicts = {}
    if any(names_by_case.values()):
        local = try_all(cases, Machine.at_hand(deterministic))
    by_process: list[Verdicts] = []
    if local or device.platform != "cpu":
        by_process = list(processes.gather(local).values())
    combined = {}
    for (case, asked), names in names_by_case.items():
        combined[case, asked] = {name: _worst_verdict(by_process, case, name) for name in names}
    return combined


def _worst_verdict(by_process: list[Verdicts], case: Case, name: str) -> Verdict:
    """Returns the named kernel's test result on `case`: its first failure in any process, or its slowest pass."""
    untried = Verdict(reason="another process has a device that it cannot serve")
    results = [process_verdicts.get((case, name), untried) for process_verdicts in by_process]
    for verdict in results:
        if not verdict.ok:
            return verdict
    return max(results, key=lambda verdict: verdict.seconds or 0)


def _log_failures(tried: Mapping[str, Verdict], chosen: str) -> None:
    """Logs each kernel that failed its test, as a warning unless `chosen` is a fused kernel that passed."""
    is_served = chosen in choice.FUSED and tried[chosen].ok
    for name, verdict in tried.items():
        if not verdict.ok:
            level = logging.INFO if is_served else logging.WARNING
            _log.log(level, "The %s kernel is not proved here: %s.", name, verdict.reason)
