"""A record as figures and words."""

import math
import statistics
from collections import defaultdict
from typing import Any

from .record import Evaluation, Record

Report = dict[str, Any]

UNKNOWN_LATENT: Report = {
    "headline": "No statistics for this latent: connect the first output of a sampler whose model has "
    "a Flux Steep node, with nothing in between."
}


def build_report(record: Record) -> Report:
    timeline = _timeline(record)
    computed_steps = sum(step["computed_calls"] > 0 for step in timeline)
    skipped_steps = sum(step["computed_calls"] == 0 < step["skipped_calls"] for step in timeline)
    skipped_calls = sum(step["skipped_calls"] for step in timeline)
    seconds = sum(step["seconds"] for step in timeline)
    saved = _seconds_saved(timeline)
    report = {
        "cache": record.cache,
        "computed_steps": computed_steps,
        "skipped_steps": skipped_steps,
        "computed_calls": sum(step["computed_calls"] for step in timeline) + record.stray_calls,
        "skipped_calls": skipped_calls,
        "seconds": seconds,
        "estimated_seconds_saved": saved,
        "estimated_speedup": (seconds + saved) / seconds if seconds else 1.0,
        "cache_bytes": record.cache_bytes,
        "threshold": record.threshold,
        "why_no_skips": None if skipped_calls else _why_no_skips(record),
        "notes": record.notes,
        "tip": record.tip,
        "warnings": record.warnings,
        "timeline": timeline,
        **record.sections,
    }
    return {"headline": _headline(report), **report}


def log_line(report: Report) -> str:
    why = [f"Nothing was skipped: {report['why_no_skips']}"] if report["cache"] and report["why_no_skips"] else []
    name = report["cache"] or "Flux Steep"
    return " ".join([f"{name}: {report['headline']}.", *why, *report["notes"], *report["warnings"]])


def _timeline(record: Record) -> list[dict[str, Any]]:
    by_step: defaultdict[int, list[tuple[Evaluation, float]]] = defaultdict(list)
    for index, evaluation in enumerate(record.evaluations):
        # Up to the next evaluation, so that the sampler's own work is in the total.
        end = record.evaluations[index + 1].start if index + 1 < len(record.evaluations) else evaluation.end
        step = record.schedule.step_at(float(evaluation.sigma), evaluation.steps_finished)
        by_step[step].append((evaluation, end.seconds_since(evaluation.start) if end else 0.0))
    return [_step(step, record.schedule.sigmas[step], by_step[step]) for step in sorted(by_step)]


def _step(step: int, sigma: float, timed: list[tuple[Evaluation, float]]) -> dict[str, Any]:
    evaluations = [evaluation for evaluation, _ in timed]
    measures = [float(evaluation.measure) for evaluation in evaluations if evaluation.measure is not None]
    return {
        "step": step,
        "sigma": sigma if math.isfinite(sigma) else None,
        "seconds": sum(seconds for _, seconds in timed),
        "computed_calls": sum(evaluation.computed for evaluation in evaluations),
        "skipped_calls": sum(evaluation.skipped for evaluation in evaluations),
        "reason": next((each for each in evaluations if each.computed), evaluations[0]).reason,
        "measure": max(filter(math.isfinite, measures), default=None),
    }


def _seconds_saved(timeline: list[dict[str, Any]]) -> float:
    """What the skipped calls would have cost at this run's median pace, less what they did cost."""
    paces = [step["seconds"] / step["computed_calls"] for step in timeline if step["computed_calls"]]
    pace = statistics.median_low(paces) if paces else 0.0
    shortened = [step for step in timeline if step["skipped_calls"]]
    return max(sum(pace * (s["computed_calls"] + s["skipped_calls"]) - s["seconds"] for s in shortened), 0.0)


def _why_no_skips(record: Record) -> str:
    if record.cache is None:
        return "This model has no Flux Steep cache; add Forecast Cache or TeaCache Apply before the sampler."
    if record.stray_calls and not record.evaluations:
        return "This sampler or guider calls the model in its own way; use one of ComfyUI's."
    return record.why_no_skips or "No step could be skipped; raise the sampler's steps."


def _headline(report: Report) -> str:
    counts = f"{report['computed_steps']} steps computed, {report['skipped_steps']} skipped"
    speedup = f", an estimated {report['estimated_speedup']:.1f}x faster" if report["skipped_calls"] else ""
    return f"{counts} in {report['seconds']:.2f} s{speedup}"
