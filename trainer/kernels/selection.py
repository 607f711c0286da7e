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

Cases = Collection[tuple[Case, str]]  # Each with the kernel that was asked for, or "auto".
Verdicts = Mapping[tuple[Case, str], Verdict]

_log = logging.getLogger(__name__)


def candidates(case: Case, asked: str, device: Hardware) -> list[str]:
    """The kernels to try. Where no fused one could serve, as on any CPU, there is nothing to prove."""
    if asked != "auto":
        return [asked] if asked in choice.FUSED and not choice.obstacle(asked, case, device) else []
    fused = [name for name in choice.FUSED if not choice.obstacle(name, case, device)]
    return [*fused, "blockwise"] if fused else []


def try_all(cases: Cases, machine: Machine, gpu: int | None = None) -> Verdicts:
    trials = ((case, name) for case, asked in cases for name in candidates(case, asked, machine.device))
    return {(case, name): verdicts.get(name, case, machine, gpu) for case, name in trials}


def choose(
    model: BoundModel, deterministic: bool, earlier: Mapping[str, str] | None = None, refit: bool = False
) -> dict[str, str]:
    """Gives a model its kernels, logs them, and returns those that it chose itself, by case.

    `earlier` is what it returned before a restart. With `refit`, a named kernel that cannot serve here gives way.
    """
    cases, device = model.inventory.attention_cases, hardware.current()
    tried = _tried_by_all(cases, device, deterministic)
    if refit and (unfit := [each for each in cases if refusal(*each, tried[each], device)]):
        cases = [(case, "auto" if (case, asked) in unfit else asked) for case, asked in cases]
        tried = _tried_by_all(cases, device, deterministic)

    chosen = {}
    for case, asked in cases:
        if cause := refusal(case, asked, tried[case, asked], device):
            raise ConfigError(f"{cause} `rebec doctor` reports on each.")
        name, why = asked, "as asked"
        if asked == "auto":
            name, why = best(case, tried[case, asked], device, deterministic, (earlier or {}).get(str(case)))
            chosen[case] = name
        subject = "Attention" if len(cases) == 1 else f"Attention ({case})"
        _log.info("%s uses the %s kernel, %s.", subject, name, why)
        _log_failures(tried[case, asked], name)
    model.kernels = chosen
    return {str(case): name for case, name in chosen.items()}


def best(
    case: Case, tried: Mapping[str, Verdict], device: Hardware, deterministic: bool, earlier: str | None = None
) -> tuple[str, str]:
    """The kernel for a case that asks for "auto", and the end of a sentence that says why."""
    passed = [name for name, verdict in tried.items() if verdict.ok]
    if earlier and (earlier in passed or (earlier in choice.PORTABLE and not _has_failed(tried.get(earlier)))):
        afresh = best(case, tried, device, deterministic)[0]
        advice = f". A new run would take {afresh}, which ATTENTION_KERNEL={afresh!r} gives this one too"
        return earlier, "as it did before the restart" + (advice if afresh != earlier else "")
    if not tried and device.platform == "cpu":
        return choice.portable(case, device), "the faster on a CPU at this length"
    if not tried:
        return "blockwise", "since no fused one serves this model here; `rebec doctor` with the same flags says why"
    if not passed:
        return "plain" if _has_failed(tried["blockwise"]) else "blockwise", "since no other has passed its trial"
    if deterministic:  # Timings vary, and two such runs must not differ.
        return passed[0], "the first that passed its trial on this device"
    return min(passed, key=lambda name: tried[name].seconds or 0), "the fastest that passed its trial on this device"


def _has_failed(verdict: Verdict | None) -> bool:
    return verdict is not None and not verdict.ok and verdict.lasts


def refusal(case: Case, asked: str, tried: Mapping[str, Verdict], device: Hardware) -> str | None:
    """Why a named kernel may not be used. The user's word is enough only where no trial could be held."""
    if asked == "auto":
        return None
    verdict = tried.get(asked)
    reason = verdict.reason if verdict and verdict.had_device else choice.obstacle_here(asked, case, device)
    return reason and (
        f"ATTENTION_KERNEL={asked!r} cannot serve this model ({case}) here: {reason}. Set "
        "ATTENTION_KERNEL='auto' for the best kernel that can."
    )


def _tried_by_all(cases: Cases, device: Hardware, deterministic: bool) -> dict[tuple[Case, str], dict[str, Verdict]]:
    """For each case, the job's verdict on each candidate."""
    names = {(case, asked): candidates(case, asked, device) for case, asked in cases}
    found = try_all(cases, Machine.at_hand(deterministic)) if any(names.values()) else {}
    everyone = list(processes.gather(found).values()) if found or device.platform != "cpu" else []
    return {key: {name: _agreed(everyone, key[0], name) for name in each} for key, each in names.items()}


def _agreed(everyone: list[Verdicts], case: Case, name: str) -> Verdict:
    """A kernel must pass in all processes, and is as slow as in the slowest."""
    untried = Verdict(reason="another process has a device that it cannot serve")
    each = [found.get((case, name), untried) for found in everyone]
    return next((verdict for verdict in each if not verdict.ok), None) or max(each, key=lambda x: x.seconds or 0)


def _log_failures(tried: Mapping[str, Verdict], chosen: str) -> None:
    """They are warnings where they leave an accelerator with no fused kernel that has been proved."""
    is_served = chosen in choice.FUSED and tried[chosen].ok
    for name, verdict in tried.items():
        if not verdict.ok:
            level = logging.INFO if is_served else logging.WARNING
            _log.log(level, "The %s kernel is not proved here: %s.", name, verdict.reason)
