"""From verified matches to poses and points, with COLMAP's incremental mapper.

COLMAP's ids are our indices plus one. It never sees a file, so neither names nor formats can upset it.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pycolmap

from rayloom.base.threads import thread_count
from rayloom.capture.sfm.features import Features
from rayloom.capture.sfm.joining import join
from rayloom.capture.sfm.pairs import STRONG_LINK, Links
from rayloom.capture.sfm.patches import Patches
from rayloom.capture.shots import MIN_SHOTS, Shot, stations
from rayloom.capture.solution import Placement
from rayloom.scenes.panoramas import PANORAMA_FROM_FACE

_USUAL_FOCAL = 0.9  # In long sides: between a phone's main camera and a standard lens.
_REFINEMENTS = 3
_SHOTS_FOR_FULL_LENS = 20  # Fewer do not pin down a principal point and a second radial term.
_REACH_FOR_FULL_LENS = 0.65  # Nor does a subject in the middle of the picture.
_MAX_OFF_CENTRE = 0.03  # In long sides. Real lenses are closer; a fit that is not has traded the centre for a tilt.


@dataclass(frozen=True)
class Effort:
    lenient: bool = False
    """Whether to accept little overlap and narrow angles."""
    sketch: bool = False
    """Whether rough poses will do: from a few tracks, with no patches aligned and no adjustment to convergence."""
    start: Mapping[int, Placement] | None = None
    """Rough poses of photos to begin from."""


def reconstruct(
    shots: Sequence[Shot],
    images: Sequence[Path],
    features: Sequence[Features],
    links: Links,
    tolerance: float,
    on_placed: Callable[[], None],
    effort: Effort,
) -> pycolmap.Reconstruction | None:
    """The largest group of images that fit together. `tolerance` is the reprojection error of an outlier, in pixels."""
    options = _options(tolerance, effort)
    with pycolmap.Database.open(":memory:") as database:
        options.constant_cameras = _fill(database, shots, features, links)
        pipeline = pycolmap.IncrementalPipeline(options, database, pycolmap.ReconstructionManager())
    pipeline.add_callback(pycolmap.IncrementalPipelineCallback.NEXT_IMAGE_REG_CALLBACK, on_placed)
    model = _started(pipeline, effort.start) if effort.start else _grown(pipeline, links, tolerance, effort.lenient)
    if model is None or effort.sketch or not model.num_points3D():
        return model
    return _refined(model, Patches(model, images), options, tolerance)


def _refined(
    model: pycolmap.Reconstruction, patches: Patches, options: pycolmap.IncrementalPipelineOptions, tolerance: float
) -> pycolmap.Reconstruction:
    """The last adjustment does without the points that are ill placed in the pictures.

    They still show the scene, so all that were lost on the way are put back, and kept if they fit the final poses.
    """
    known = {number: copy(point) for number, point in model.points3D.items()}
    patches.align_observations(model, tolerance)
    model = _polished(model, options, tolerance)
    patches.extend_tracks(model, tolerance)
    for number in patches.dispensable(model):
        known[number] = copy(model.point3D(number))
        model.delete_point3D(number)
    model = _polished(model, options, tolerance)
    lost = [point for number, point in known.items() if not model.exists_point3D(number)]
    _triangulate(model, [model.add_point3D(point.xyz, point.track) for point in lost], options)
    pycolmap.ObservationManager(model).filter_all_points3D(tolerance, options.mapper.filter_min_tri_angle)
    return model


def _triangulate(
    model: pycolmap.Reconstruction, numbers: Sequence[int], pipeline: pycolmap.IncrementalPipelineOptions
) -> None:
    """Adjust these points alone."""
    config = pycolmap.BundleAdjustmentConfig()
    for number in numbers:
        config.add_variable_point(number)
    pycolmap.create_default_bundle_adjuster(pipeline.get_global_bundle_adjustment(), config, model).solve()


def _grown(
    pipeline: pycolmap.IncrementalPipeline, links: Links, tolerance: float, lenient: bool
) -> pycolmap.Reconstruction | None:
    pipeline.run()
    models = pipeline.reconstruction_manager
    parts = sorted(map(models.get, range(models.size())), key=lambda model: -model.num_reg_frames())
    if not parts or parts[0].num_reg_frames() < MIN_SHOTS:
        return None
    model = parts.pop(0)
    while any(join(model, part, pipeline.database_cache, links, tolerance) for part in parts):
        placed = set(model.reg_frame_ids())
        parts = [part for part in parts if not placed.issuperset(part.reg_frame_ids())]
        _continue(pipeline, model)
    if lenient and model.num_reg_images() < pipeline.database_cache.num_images():
        _continue(pipeline, model)
    return model


def _started(pipeline: pycolmap.IncrementalPipeline, start: Mapping[int, Placement]) -> pycolmap.Reconstruction:
    model = pycolmap.Reconstruction()
    model.load(pipeline.database_cache)
    for image in map(model.image, set(model.images) & {index + 1 for index in start}):
        placement = start[image.image_id - 1]
        model.camera(image.camera_id).params = [placement.focal, *placement.principal_point, placement.radial[0]]
        model.frame(image.frame_id).rig_from_world = pycolmap.Rigid3d(np.array(placement.world_from_camera)).inverse()
        model.register_frame(image.frame_id)
    _continue(pipeline, model)
    return model


def _continue(pipeline: pycolmap.IncrementalPipeline, model: pycolmap.Reconstruction) -> None:
    """Triangulate and adjust all that the model holds, and then give the remaining images a fresh chance."""
    mapper, options = pycolmap.IncrementalMapper(pipeline.database_cache), pipeline.options
    mapper.begin_reconstruction(model)
    for number in model.reg_image_ids():
        mapper.triangulate_image(options.get_triangulation(), number)
    mapper.iterative_global_refinement(
        _REFINEMENTS, 0.001, options.get_mapper(), options.get_global_bundle_adjustment(), options.get_triangulation()
    )
    mapper.end_reconstruction(False)
    if model.num_reg_images() < pipeline.database_cache.num_images():
        pipeline.reconstruct_sub_model(mapper, options.get_mapper(), model)
        mapper.end_reconstruction(False)


def _fill(database: pycolmap.Database, shots: Sequence[Shot], features: Sequence[Features], links: Links) -> set[int]:
    """Returns the cameras that are known exactly. A panorama is a rig of those, and a photo a rig of one camera."""
    rigs: dict[object, list[int]] = {}
    exact = set()
    for station in stations(shots):
        first = shots[station[0]]
        if (key := (first.lens, first.size, first.face)) not in rigs:
            rigs[key] = _add_rig(database, [shots[index] for index in station])
        frame = pycolmap.Frame(frame_id=station[0] + 1, rig_id=rigs[key][0])
        for index, camera in zip(station, rigs[key], strict=True):
            image = pycolmap.Image(name=str(index + 1), camera_id=camera, image_id=index + 1)
            frame.add_data_id(image.data_id)
            database.write_image(image, use_image_id=True)
            database.write_keypoints(index + 1, features[index].positions)
        database.write_frame(frame, use_frame_id=True)
        if first.face:
            exact.update(rigs[key])
    for (i, j), matches in links.items():
        geometry = pycolmap.TwoViewGeometry(config=pycolmap.TwoViewGeometryConfiguration.UNCALIBRATED)
        geometry.inlier_matches = matches
        database.write_two_view_geometry(i + 1, j + 1, geometry)
    return exact


def _add_rig(database: pycolmap.Database, shots: Sequence[Shot]) -> list[int]:
    """Returns the ids of its cameras. The first is also the rig's own."""
    rig = pycolmap.Rig(rig_id=database.num_cameras() + 1)
    numbers: list[int] = []
    for number, shot in enumerate(shots, start=rig.rig_id):
        focal = shot.focal or _USUAL_FOCAL * max(shot.size)
        camera = pycolmap.Camera.create_from_model_name(number, "SIMPLE_RADIAL", focal, *shot.size)
        camera.has_prior_focal_length = shot.focal is not None
        if numbers and shot.face:
            rig.add_sensor(camera.sensor_id, pycolmap.Rigid3d(PANORAMA_FROM_FACE[shot.face][:3]).inverse())
        else:
            rig.add_ref_sensor(camera.sensor_id)
        numbers.append(database.write_camera(camera, use_camera_id=True))
    database.write_rig(rig, use_rig_id=True)
    return numbers


def _options(tolerance: float, effort: Effort) -> pycolmap.IncrementalPipelineOptions:
    """While the model grows it need only be good enough to place the next image, so adjustments stop early."""
    options = pycolmap.IncrementalPipelineOptions(
        extract_colors=False,
        random_seed=0,
        num_threads=thread_count(),
        init_num_trials=30,
        structure_less_registration_fallback=False,  # On a difficult capture it takes many times as long as the rest.
        ba_refine_sensor_from_rig=False,
        ba_local_max_num_iterations=5,
        ba_local_max_refinements=1,
        ba_global_frames_ratio=1.25,
        ba_global_points_ratio=1.25,
        ba_global_max_num_iterations=20,
        ba_global_max_refinements=1,
        ba_global_function_tolerance=1e-3,
    )
    mapper, triangulation = options.mapper, options.triangulation
    mapper.ba_global_ignore_redundant_points3D = True
    mapper.init_max_error = mapper.filter_max_reproj_error = tolerance
    triangulation.merge_max_reproj_error = triangulation.complete_max_reproj_error = tolerance
    mapper.abs_pose_max_error = 3 * tolerance
    mapper.init_max_forward_motion = 1.0
    if effort.sketch:
        mapper.init_min_num_inliers = STRONG_LINK
        options.ba_global_frames_ratio = options.ba_global_points_ratio = 1.5
        options.ba_local_max_num_iterations, options.ba_global_max_num_iterations = 2, 10
    if effort.lenient:
        # With little overlap, few points are seen three times.
        mapper.abs_pose_min_num_inliers, triangulation.ignore_two_view_tracks = 15, False
        # Going forwards, the points that stay in view are those far ahead, whose rays meet at narrow angles.
        mapper.init_min_tri_angle, mapper.filter_min_tri_angle, triangulation.min_angle = 4, 0.5, 0.5
        options.min_model_size = MIN_SHOTS
    return options


def _polished(
    model: pycolmap.Reconstruction, options: pycolmap.IncrementalPipelineOptions, tolerance: float
) -> pycolmap.Reconstruction:
    """Adjust everything to convergence, with a fuller lens wherever enough images share it."""
    uses = Counter(model.image(number).camera_id for number in model.reg_image_ids())
    well_used = [number for number, count in uses.items() if count >= _SHOTS_FOR_FULL_LENS]
    well_used = [n for n in well_used if n not in options.constant_cameras and _reach(model, n) > _REACH_FOR_FULL_LENS]
    for camera in map(model.camera, well_used):
        camera.model, camera.params = pycolmap.CameraModelId.RADIAL, [*camera.params, 0][:5]
    _adjust(model, options, tolerance)
    if well_used:
        freed = pycolmap.Reconstruction(model)
        _adjust(freed, options, tolerance, off_centre=well_used)
        if all(_off_centre(freed.camera(number)) < _MAX_OFF_CENTRE for number in well_used):
            model = freed
    pycolmap.ObservationManager(model).filter_all_points3D(tolerance, options.mapper.filter_min_tri_angle)
    return model


def _adjust(
    model: pycolmap.Reconstruction,
    pipeline: pycolmap.IncrementalPipelineOptions,
    tolerance: float,
    off_centre: Sequence[int] = (),
) -> None:
    """Bundle adjustment. If some cameras may move their principal points `off_centre`, the others are held."""
    options, config = pipeline.get_global_bundle_adjustment(), pycolmap.BundleAdjustmentConfig()
    options.refine_principal_point = bool(off_centre)
    options.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
    options.ceres.loss_function_scale = tolerance / 4
    options.ceres.solver_options.function_tolerance = 1e-4
    config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    for image in map(model.image, model.reg_image_ids()):
        config.add_image(image.image_id)
        if image.camera_id in pipeline.constant_cameras or (off_centre and image.camera_id not in off_centre):
            config.set_constant_cam_intrinsics(image.camera_id)
    pycolmap.create_default_bundle_adjuster(options, config, model).solve()


def _reach(model: pycolmap.Reconstruction, number: int) -> float:
    """How far out a camera's observations go, from 0 at its centre to 1 at its corners."""
    images = [image for image in map(model.image, model.reg_image_ids()) if image.camera_id == number]
    some = images[:: len(images) // _SHOTS_FOR_FULL_LENS]
    pixels = [point.xy for image in some for point in image.get_observation_points2D()]
    half = np.array([model.camera(number).width, model.camera(number).height]) / 2
    return float(np.quantile(np.linalg.norm(np.array(pixels or [half]) - half, axis=1), 0.99) / np.linalg.norm(half))


def _off_centre(camera: pycolmap.Camera) -> float:
    offset = np.hypot(camera.principal_point_x - camera.width / 2, camera.principal_point_y - camera.height / 2)
    return offset / max(camera.width, camera.height)
