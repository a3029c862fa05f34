"""One whole fit: the search for the bandwidth, the fitting, and the scores."""

import math
from dataclasses import replace

from torch import Tensor

from rayloom.base.errors import RayloomError
from rayloom.base.progress import log, progress_bar
from rayloom.research.signals import bandwidth
from rayloom.research.signals.fitting import Schedule, fitting_steps, infer
from rayloom.research.signals.network import MOST_SCALE, CoordinateNetwork, Design
from rayloom.research.signals.stored import Fit, FitRecord
from rayloom.research.signals.tasks import Occupancy, Task
from rayloom.training.budget import Budget, Counters

SPARE_EVERY = 8
_MOST_SCORED = 2**15
_SCORED_ON = {"held_out": "held-out measurements", "signal": "the true signal", "training": "the fitted measurements"}


def with_best_scale(design: Design, task: Task, schedule: Schedule) -> tuple[Design, dict[float, float], float]:
    """The design with the scale that best predicts measurements it has not seen, the scores, and the time taken.

    A trial has as many steps as the fit itself: shorter ones favour low scales, whose noise is unlearnt sooner.
    """
    if (held := task.spare(SPARE_EVERY)).all() or not held.any():
        log.warning("There are too few measurements to choose a scale by, so it is %g.", design.scale)
        return design, {}, 0
    (seen, unseen), spent = task.split(held), []
    if seconds := schedule.budget.seconds:
        schedule = replace(schedule, budget=Budget(seconds / (bandwidth.MOST_TRIALS + 1)))

    def score(scale: float) -> float:
        network = CoordinateNetwork(design.model_copy(update={"scale": scale}), schedule.seed)
        spent.append(fit_visibly(network, seen, schedule, f"Trying scale {scale:g}").seconds)
        return expected_score(network, seen, unseen)

    scale, scores = bandwidth.search(score, design.scale, MOST_SCALE)
    if not min(scores) < scale < max(scores):
        log.warning("The best scale, %g, is at an end of those tried. Try one beyond it, with `scale=`.", scale)
    return design.model_copy(update={"scale": scale}), scores, sum(spent)


def expected_score(network: CoordinateNetwork, seen: Task, unseen: Task) -> float:
    """What a network that was fitted to `seen` should score where nothing was measured.

    A pixel that is held out leaves a hole, and lies farther from the measurements than a point between pixels does.
    So for pictures the errors of both sets are mixed, with the weights of the .632 bootstrap, which has the same cause.
    """

    def score(task: Task) -> float:
        task = task.pick(slice(None, None, math.ceil(len(task.points) / _MOST_SCORED))) if task.pointwise else task
        return task.score(infer(network, task.points))

    if seen.kind != "image":
        return score(unseen)
    return -10 * math.log10(0.632 * 10 ** (-score(unseen) / 10) + 0.368 * 10 ** (-score(seen) / 10))


def fit_visibly(network: CoordinateNetwork, task: Task, schedule: Schedule, title: str = "Fitting") -> Counters:
    counters = Counters()
    with progress_bar(title) as report:
        for step in fitting_steps(network, task, schedule, counters):
            report(step.progress, f"loss {step.error:.2e}")
    return counters


def finished(network: CoordinateNetwork, seen: Task, unseen: Task | None, **facts: object) -> tuple[Fit, Tensor]:
    """The scored fit, and its signal on the task's grid. `facts` go into its record.

    Its headline score is on the `unseen` measurements, or else against a scan's truth, or else on those `seen`.
    """
    names = ["kind", "shape", "unit", "radius"] + ["origin", "length"] * isinstance(seen, Occupancy)
    record = FitRecord.model_validate({"design": network.design, **{n: getattr(seen, n) for n in names}, **facts})
    signal = (fit := Fit(record, network)).on_grid(seen.shape)
    if not signal.isfinite().all():
        raise RayloomError("Fitting diverged at its last step. Try a lower `learning_rate=`.")

    def score(task: Task) -> float:
        if isinstance(task, Occupancy):
            return task.score(infer(network, task.points))
        return task.score(signal[(task.points * max(task.shape)).long().unbind(1)])

    scores = {"training": score(seen)}
    if scores["training"] < 40 and (signal == signal.flatten(0, -2)[0]).all():
        log.warning("The network has gone blank. Try a lower `learning_rate=`.")
    if seen.truth is not None:
        scores["signal"] = seen.likeness(signal, seen.truth)
    if unseen is not None:
        scores["held_out"] = score(unseen)
    headline = "held_out" if unseen else "signal" if "signal" in scores and not seen.pointwise else "training"
    record.scores = {seen.metric: scores[headline]} | {f"{name}_{seen.metric}": value for name, value in scores.items()}
    record.scored_on = _SCORED_ON[headline]
    return fit, signal
