from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rayloom.baking.compact.baker import TUNING_SECONDS, compacted
from rayloom.baking.pages import PageSize
from rayloom.baking.snerg.baker import Recipe, bake_snerg
from rayloom.baking.snerg.folder import RECORD_FILE, Baked, open_baked, write_bake
from rayloom.baking.splats import DISTILLING_SECONDS, distilled, holds_gaussians, is_gaussians, merged
from rayloom.baking.students import folder as students
from rayloom.baking.students.base import DistillationContext
from rayloom.baking.students.folder import Taught
from rayloom.base.errors import RayloomError
from rayloom.base.files import Place
from rayloom.base.records import RUN_FILE
from rayloom.base.settings import Listing, list_settings
from rayloom.base.shell import quoted
from rayloom.base.store import Output, output_folder
from rayloom.commands.info import info
from rayloom.commands.options import (
    Background,
    Caption,
    Codec,
    Device,
    FirstView,
    Force,
    Light,
    MaxMegabytes,
    OwnMethod,
    Threads,
    Time,
    Title,
)
from rayloom.commands.printing import Show, how_to_share
from rayloom.devices.choice import stay_on_the_cpu
from rayloom.devices.computing import computing
from rayloom.devices.seeding import check_seed
from rayloom.editing.stored import assembly_of
from rayloom.fields.base import SceneModule
from rayloom.methods.registry import checked_settings, find_method, find_preset
from rayloom.models.inputs import inputs_of
from rayloom.models.opening import as_model
from rayloom.models.sources import photos_for, source_of
from rayloom.rendering.model import Model
from rayloom.scenes.scene import Scene
from rayloom.training.budget import Budget, Counters, effort
from rayloom.training.runs import Run
from rayloom.training.scoring import remove_scores
from rayloom.training.sessions import commit_finished
from rayloom.training.starting import Plan
from rayloom.viewer.page import PAGE_FILE, Presentation, bytes_besides_parts, snerg_page, splats_page

_Writer = Callable[[Model, Scene | Place | None, Output], Baked | Taught | Run]
_TUNING_SHARE = 0.15  # Of the budget for new Gaussians.


def bake(
    model: Model | Place,
    out: Place,
    *,
    to: str | None = None,
    codec: Codec = "png",
    max_mb: MaxMegabytes = None,
    seconds: float | None = None,
    steps: int | None = None,
    preset: str | None = None,
    seed: int | None = None,
    scene: Scene | Place | None = None,
    visibility: bool = True,
    title: Title = None,
    caption: Caption = None,
    background: Background = None,
    first_view: FirstView = None,
    light: Light = None,
    time: Time = None,
    method: OwnMethod = None,
    force: Force = False,
    device: Device = "auto",
    threads: Threads = None,
    **settings: Any,
) -> Baked | Taught | Run:
    """Bake a model into a form that renders quickly: sparse voxels or Gaussians, with a web page that shows them.

    Args:
        model: A run, or a baked or edited model.
        out: The folder to make. It is a model too.
        to: The baked form, such as splats or plenoctree. By default snerg, or splats for Gaussians. Only those two have
            a page, and take its options and `visibility=False`. Only snerg takes `codec=`.
        seconds: The time to spend on training and tuning. For snerg, and for a model that is Gaussians already, at
            most 20 by default, and 0 skips it. Unasked, Gaussians are tuned only after a crop or for `max_mb=`.
        steps: A budget in steps instead. Not for snerg.
        preset: paper has the published settings. Not for snerg.
        seed: Seeds all that is random. By default 0. Not for snerg.
        scene: The training photos, if they have moved. Without them, tuning uses the model's own renders.
        visibility: Drop what no training camera saw.

    Further keywords are the form's settings.
    """
    folder = Path(out).expanduser()
    with computing(device, threads):
        teacher = as_model(model, method=method, light=light, time=time)
        to = to or ("splats" if any(map(holds_gaussians, assembly_of([teacher]).parts)) else "snerg")
        shown = {"title": title, "caption": caption, "background": background, "first_view": first_view}
        if to in ("snerg", "splats"):
            presentation = Presentation.of(teacher, title, caption, background, first_view)
            size = PageSize(max_mb, bytes_besides_parts(to, presentation))
        if to == "snerg":
            _refuse(to, {"steps": steps, "preset": preset, "seed": seed, **settings})
            recipe = Recipe(codec, max_mb, Recipe.seconds if seconds is None else seconds, visibility, size.other_bytes)
            write: _Writer = partial(_write_snerg, recipe, presentation)
        elif to == "splats":
            untuned = seconds == 0 and steps is None and is_gaussians(teacher) and not settings
            plan = _plan(to, None if untuned else seconds, steps, preset, seed or 0, settings)
            write = partial(_write_splats, plan, not untuned, size, visibility, presentation)
        else:
            write = partial(_write_student, to, _plan(to, seconds, steps, preset, seed or 0, settings))
            _refuse(to, shown | {"max_mb": max_mb, "visibility": None if visibility else False})
        _refuse(to, {"codec": None if codec == "png" or to == "snerg" else codec})
        with output_folder(folder, "bake", force=force, inputs=inputs_of(teacher, scene)) as output:
            stay_on_the_cpu("The model is asked on the GPU, but fitting the bake")
            baked = write(teacher, scene, output)
    remove_scores(folder)
    return baked


def report(baked: Baked | Taught | Run, show: Show, /, out: Path, **_: Any) -> None:
    facts, page = info(out), out / PAGE_FILE
    if isinstance(baked, Taught):
        text = f"Baked {facts['megabytes']:.1f} MB of {facts['form']} into {out}.\nNext: rayloom view {quoted(out)}"
        show({"out": out} | facts, text)
        return
    if isinstance(baked, Run):
        text = f"Baked {facts['gaussians']:,} Gaussians into {out}."
    else:
        text = f"Baked {facts['blocks']:,} blocks of {'x'.join(map(str, facts['voxels_a_side']))} voxels into {out}."
    megabytes = page.expanduser().stat().st_size / 1e6
    show({"out": out, "page": page, "page_megabytes": megabytes} | facts, f"{text}\n{how_to_share(page, megabytes)}")


def settings_help(to: str = "snerg") -> Listing:
    if to == "snerg":
        return Listing(
            to, [], f"snerg has no further settings. The other forms do: splats, {', '.join(students.FORMS)}."
        )
    remark = "Some defaults follow the scene and the budget. `rayloom info BAKED` shows those that a bake took."
    return Listing(to, list_settings(_trained(to).Settings), remark)


def _trained(form: str) -> type[SceneModule]:
    if form not in ("splats", *students.FORMS):
        raise RayloomError(f"`to=` takes {', '.join(['snerg', 'splats', *students.FORMS])}, not {form!r}.")
    return find_method(form) if form == "splats" else students.form_of(form)


def _refuse(form: str, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if value is not None:
            raise RayloomError(f"`to={form!r}` takes no `{name}={'False' * (value is False)}`. Leave it out.")


def _write_snerg(
    recipe: Recipe, presentation: Presentation, model: Model, scene: Scene | Place | None, output: Output
) -> Baked:
    output.reserve([RECORD_FILE, PAGE_FILE])
    made = bake_snerg(source_of(model, scene, wants_photos=recipe.seconds > 0), recipe)
    write_bake(output.staging, made)
    baked = open_baked(output.staging)
    (output.staging / PAGE_FILE).write_bytes(snerg_page(baked, made.pictures, presentation))
    output.commit(RECORD_FILE)
    return replace(baked, folder=output.folder)


def _plan(
    form: str, seconds: float | None, steps: int | None, preset: str | None, seed: int, settings: Mapping[str, Any]
) -> Plan:
    """Checked, since a typing error should not have to wait for the photos."""
    kind = _trained(form)
    if preset is not None and preset not in kind.presets:
        raise RayloomError(f"`to={form!r}` has no preset {preset!r}. It has: {', '.join(kind.presets)}.")
    check_seed(seed)
    checked_settings(kind, settings, f"`to={form!r}`")
    budget = None if seconds is None and steps is None else Budget(seconds, steps)
    return Plan(kind, settings, budget, int(seed), preset=preset)


def _write_splats(
    plan: Plan,
    tunes: bool,
    size: PageSize,
    visibility: bool,
    presentation: Presentation,
    model: Model,
    scene: Scene | Place | None,
    output: Output,
) -> Run:
    """Gaussians are taken as they stand, unless settings ask for new ones."""
    _refuse("splats", {name: plan.settings.get(name) for name in ("wild", "refine_poses")})
    output.reserve([RUN_FILE, PAGE_FILE])
    if is_gaussians(model) and not plan.settings:
        # At the usual size, pruning and rounding lose too little to be worth tuning unasked.
        photos = photos_for(model, scene, tunes and bool(plan.budget or size.megabytes))
        run, tuning = merged(model, output.folder), plan.budget or Budget(TUNING_SECONDS)
    else:
        photos, whole = photos_for(model, scene), plan.budget or Budget(DISTILLING_SECONDS)
        run = distilled(model, photos, replace(plan, budget=whole.share(1 - _TUNING_SHARE)), output.folder)
        tuning = whole.share(_TUNING_SHARE)
    compact = compacted(run, model, photos, size, tuning if tunes else None, visibility)
    (output.staging / PAGE_FILE).write_bytes(splats_page(compact, presentation))
    commit_finished(output, compact.run)
    return compact.run


def _write_student(form: str, plan: Plan, model: Model, scene: Scene | Place | None, output: Output) -> Taught:
    output.reserve([students.RECORD_FILE])
    kind, space = plan.method, model.space
    budget = plan.budget or Budget(kind.default_seconds)
    chosen = kind.defaults(space, effort(budget)) | find_preset(kind, plan.preset)(space) | dict(plan.settings)
    context = DistillationContext(source_of(model, scene, wants_photos=True), budget, plan.seed, Counters())
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(plan.seed)
        student = kind.taught(context, checked_settings(kind, chosen, f"`to={form!r}`")).eval()
    record = students.write_student(output.staging, form, student, context)
    output.commit(students.RECORD_FILE)
    return Taught(output.folder, record, student)
