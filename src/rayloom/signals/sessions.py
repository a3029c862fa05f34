"""One whole fit: the search for the bandwidth, the fitting, and the scores."""

import math
from dataclasses import replace

from torch import Tensor

from rayloom.base.progress import log, progress_bar
from rayloom.signals import bandwidth
from rayloom.signals.fitting import Schedule, fitting_steps, infer
from rayloom.signals.network import MOST_SCALE, CoordinateNetwork, Design
from rayloom.signals.stored import Fit, FitRecord
from rayloom.signals.tasks import Occupancy, Task
from rayloom.training.loop import Budget, Tally

_SPARE_EVERY = 8
_TRIAL_STEPS, _TRIAL_SECONDS = 1 / 3, 1 / 10  # Shares of the budget.
_MOST_SCORED = 2**16


def with_best_scale(design: Design, task: Task, schedule: Schedule) -> tuple[Design, dict[float, float], float]:
    """The design with the scale that best predicts measurements it has not seen, the scores, and the time taken."""
    if (held := task.spare(_SPARE_EVERY)).all() or not held.any():
        log.warning("There are too few measurements to choose a scale by, so it is %g.", design.scale)
        return design, {}, 0
    (seen, unseen), (steps, seconds), spent = task.split(held), (schedule.budget.steps, schedule.budget.seconds), []
    if unseen.pointwise:
        unseen = unseen.pick(slice(None, None, math.ceil(len(unseen.points) / _MOST_SCORED)))
    budget = Budget(seconds and seconds * _TRIAL_SECONDS, steps and math.ceil(steps * _TRIAL_STEPS))

    def score(scale: float) -> float:
        network = CoordinateNetwork(design.model_copy(update={"scale": scale}), schedule.seed)
        spent.append(fit_visibly(network, seen, replace(schedule, budget=budget), f"Trying scale {scale:g}").seconds)
        return unseen.score(infer(network, unseen.points, schedule.precision))

    scale, scores = bandwidth.search(score, design.scale, MOST_SCALE)
    if not min(scores) < scale < max(scores):
        log.warning("The best scale, %g, is at an end of those tried. Set --scale, or allow more --steps.", scale)
    return design.model_copy(update={"scale": scale}), scores, sum(spent)


def fit_visibly(network: CoordinateNetwork, task: Task, schedule: Schedule, title: str = "Fitting") -> Tally:
    tally = Tally()
    with progress_bar(title) as report:
        for step in fitting_steps(network, task, schedule, tally):
            report(step.progress, f"loss {step.error:.2e}")
    return tally


def finished(network: CoordinateNetwork, seen: Task, unseen: Task | None, **facts: object) -> tuple[Fit, Tensor]:
    """The scored fit, and its signal on the task's grid. `facts` go into its record.

    Its headline score is on the `unseen` measurements, or else against a scan's truth, or else on those `seen`.
    """
    names = ["kind", "shape", "unit", "radius"] + ["origin", "length"] * isinstance(seen, Occupancy)
    record = FitRecord.model_validate({"design": network.design, **{n: getattr(seen, n) for n in names}, **facts})
    signal = (fit := Fit(record, network)).on_grid(seen.shape)

    def score(task: Task) -> float:
        if isinstance(task, Occupancy):
            return task.score(infer(network, task.points, record.precision))
        return task.score(signal[(task.points * max(task.shape)).long().unbind(1)])

    scores = {"training": score(seen)}
    if seen.truth is not None:
        scores["signal"] = seen.likeness(signal, seen.truth)
    if unseen is not None:
        scores["held_out"] = score(unseen)
    headline = "held_out" if unseen else "signal" if "signal" in scores and not seen.pointwise else "training"
    record.scores = {seen.metric: scores[headline]} | {f"{name}_{seen.metric}": value for name, value in scores.items()}
    record.scored_on = {"held_out": "held-out measurements", "signal": "the true signal"}.get(
        headline, "the fitted measurements"
    )
    return fit, signal
