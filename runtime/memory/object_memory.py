"""One object's memory: its trajectory, and the frames that showed its shape best."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from heapq import nlargest
from math import prod, sqrt

import torch

from runtime import _native
from runtime.memory.refiner import Refiner, shipped_refiner
from runtime.pipeline.boxes import Box
from runtime.pipeline.estimate import Estimate, Prediction
from runtime.pipeline.frame_record import FrameRecord, VisibleMasks

# Each pair is for an object that may only be changing its pose, and for one that is surely passing
# behind something.
_MODEL_ALONE_FROM = 0.25, 0.9  # of its area showing
_MODEL_SHARE, _MORE_SHARE_IF_WHOLE = (0.8, 0.45), 0.3
_THINNEST, _THICKER_IF_WHOLE = (0.08, 0.04), 0.1  # a hidden part, as a share of its size
# It is passing if, within this many frames, what shows falls to these shares of its best.
_PASSING_REACH, _PASSING_FROM, _SURELY_PASSING = 8, 0.4, 0.1
_WITHIN_PICTURE = 0.5, 0.9  # and if these shares of its box are in the picture
_BETTER_VIEW, _FAR_BETTER_VIEW = 1.1, 1.3  # times the area that shows now
_AS_WHOLE = 0.92  # of a remembered shape's area
_VIEWS_A_SIDE = 2
_MOST_ZOOM = 2.5  # a view that much too small showed only a part
_HALF_STALE = 8  # frames
_OLD = 24  # frames, beyond which a view loses no more weight

_Pair = tuple[float, float]  # y, x
_Shifted = tuple[_native.SignedDistanceField | None, _Pair]
# A shape with its shift and scale to a frame, and its weight.
_Moved = tuple[_native.SignedDistanceField, _Pair, _Pair, float]


@dataclass
class _View:
    """A frame in which the object showed."""

    index: int
    area: int  # of what showed, in working pixels
    camera: _Pair
    masks: VisibleMasks
    key: int  # its id in that frame
    box: Box  # with its completion, once it has one
    prediction: Prediction | None = None
    seen: _native.SignedDistanceField | None = None  # these two are made when they are first needed
    whole: _native.SignedDistanceField | None = None
    centre: _Pair | None = None  # set once the trajectory may forget the frame


class ObjectMemory:
    def __init__(self, geometry: _native.Geometry, refiner: Refiner | None = None) -> None:
        self._geometry, self._refiner = geometry, refiner or shipped_refiner()
        self.trajectory = _native.Trajectory(geometry)
        self._views: list[_View] = []  # in order
        self._keepsake: _View | None = None  # an older one, far better than those since

    def see(self, frame: FrameRecord, key: int) -> None:
        if sighting := frame.sightings.get(key):
            self.trajectory.add_observation(frame.index, *sighting, frame.camera)
            box, area = sighting
            self._views.append(_View(frame.index, area, frame.camera, frame.visible, key, box))

    def complete(self, index: int, prediction: Prediction) -> None:
        at = self._position(index)
        if at < len(self._views) and (view := self._views[at]).index == index:
            view.prediction, view.box = prediction, view.box | prediction.working_box
            self.trajectory.set_amodal_box(index, view.box)

    def absorb(self, other: "ObjectMemory") -> None:
        """Where both were seen, the other's view counts."""
        self.trajectory.merge(other.trajectory)
        views = {view.index: view for view in (*self._views, *other._views)}
        self._views = [views[index] for index in sorted(views)]

    def forget_before(self, index: int) -> None:
        """Keeps what this frame and later ones need."""
        count = max(0, self._position(index) - _native.LOOKAHEAD_FRAMES)
        for view in self._views[:count]:
            self._keep_if_best(view, self._views[count + _native.LOOKAHEAD_FRAMES - 1])
        del self._views[:count]
        self.trajectory.evict_before(min(index, self._views[0].index) if self._views else index)

    def _keep_if_best(self, view: _View, newest: _View) -> None:
        """So that an object which stops behind something is not forgotten there."""
        kept, better_than_now = self._keepsake, view.area >= _FAR_BETTER_VIEW * newest.area
        if not kept and not better_than_now:
            return
        then, now = (
            self.trajectory.estimate_state(x.index, x.camera, x.index + 1, True)
            for x in (view, newest)
        )
        assert then and now  # it was seen in both
        kept = kept if kept and _still_fits(kept, now) else None
        if kept and view.area < (_BETTER_VIEW if better_than_now else _AS_WHOLE) * kept.area:
            return
        self._keepsake = None
        if better_than_now:
            # Its shapes are made now, so that it holds on to no frame's masks or window's logits.
            seen, whole, nothing = (
                self._seen(view),
                self._whole(view),
                VisibleMasks(view.masks.device),
            )
            self._keepsake = replace(
                view, seen=seen, whole=whole, centre=then.center, masks=nothing, prediction=None
            )

    def hidden_since(self) -> int:
        return self._views[-1].index + 1 if self._views else 0

    def recall(self, frame: FrameRecord, key: int, horizon: int, live: bool) -> Estimate:
        """The model's answer for the frame, if it has one, joined with what is remembered.

        Frames from `horizon` on are not used.
        """
        visible, sighting = frame.visible.get(key), frame.sightings.get(key)
        own = frame.predictions.get(key) if sighting else None  # without one, it is a guess
        expected = self.trajectory.estimate_state(frame.index, frame.camera, horizon, live)
        if expected is None:
            return Estimate(visible, age=None)
        if own and expected.visible_fraction >= max(_MODEL_ALONE_FROM):
            return Estimate(visible, own)
        passing = self._passing(frame.index, expected)
        if own:
            passing *= self._in_picture(expected)
        if own and expected.visible_fraction >= _between(*_MODEL_ALONE_FROM, passing):
            return Estimate(visible, own)

        def shift_since(view: _View) -> _Pair:
            then = (
                None
                if view.centre
                else self.trajectory.estimate_state(view.index, view.camera, horizon, live)
            )
            y, x = view.centre or (then or expected).center
            return expected.center[0] - y, expected.center[1] - x

        area = sighting.area if sighting else 0
        views = self._best_views(frame.index, expected, area, own is not None)
        age = 0 if own else self._age(frame.index, expected.track_segment)
        # Specks can fall between a shape's cells, and leave it no area.
        showing = min(1.0, area / max([1, *(self._whole(view).area for view, _ in views)]))
        if not views or (not own and showing >= _AS_WHOLE):
            return Estimate(visible, own, age=age)

        seen = self._seen(self._views[self._position(frame.index)]) if sighting else None
        share = 0.0
        if sighting and not own:
            # The newest boxes have no completions, and would squeeze the shapes to what shows.
            shapes = [(self._whole(x), shift_since(x), (1.0, 1.0), weight) for x, weight in views]
            placed = _native.ShapeAlignment(shapes, expected.center, seen)
            ages = age or 0, abs(frame.index - max(views, key=lambda pair: pair[1])[0].index)
            staleness = [x / (x + _HALF_STALE) for x in ages]
            numbers = [showing, expected.visible_fraction, passing, *staleness]
            masks = self._telling_masks(frame, expected.track_segment, shift_since)
            carried = self._refiner(
                self._geometry, _native.RefinerInput(self._geometry, placed, masks, numbers)
            )
        else:
            centre, size = self.trajectory.regress_box(frame.index, frame.camera, expected)
            shapes = [self._stretched(x, centre, size, weight) for x, weight in views]
            placed = _native.ShapeAlignment(shapes, centre, seen)
            if own:
                share = (
                    _between(*_MODEL_SHARE, passing)
                    + _MORE_SHARE_IF_WHOLE * expected.visible_fraction
                )
            thinnest = _between(*_THINNEST, passing) + _THICKER_IF_WHOLE * showing**4
            logits = _on_host(own, frame.visible)
            carried = _native.fuse_shapes(
                self._geometry, placed, seen, logits, min(share, 1), thinnest
            )
        crop, working, full, room = carried
        prediction = Prediction(crop, Box(*working), Box(*full), torch.from_numpy(room), 0)
        return Estimate(
            visible, prediction, share < 0.5, age, expected.position_std / sqrt(expected.area)
        )

    def _stretched(self, view: _View, centre: _Pair, size: _Pair, weight: float) -> _Moved:
        y0, x0, y1, x1 = view.box
        shift = centre[0] - (y0 + y1) / 2, centre[1] - (x0 + x1) / 2
        down, across = (min(x, _MOST_ZOOM) for x in (size[0] / (y1 - y0), size[1] / (x1 - x0)))
        return self._whole(view), shift, (down, across), weight

    def _telling_masks(
        self,
        frame: FrameRecord,
        visit: tuple[int, int],
        shift_since: Callable[[_View], _Pair],
    ) -> list[_Shifted]:
        """For the refiner. An edge that stays with the scenery is that of something in front."""
        first, at = self._position(visit[0]), self._position(frame.index)
        now, before = self._views[at], self._views[first:at]

        def both_ways(view: _View, *shapes: _native.SignedDistanceField) -> list[_Shifted]:
            scenery = frame.camera[0] - view.camera[0], frame.camera[1] - view.camera[1]
            return [(x, shift) for shift in (shift_since(view), scenery) for x in shapes]

        masks: list[_Shifted] = [(self._seen(now), (0, 0))]
        for back in (1, 4):
            view = before[-min(back, len(before))] if before else now
            masks += both_ways(view, self._seen(view))
        if done := next((x for x in reversed(before) if x.prediction), None):
            return masks + both_ways(done, self._seen(done), self._whole(done))
        return masks + [(None, (0, 0))] * 4

    def _sides(self, index: int, visit: tuple[int, int]) -> tuple[list[_View], list[_View]]:
        """The views of this stay in the picture, before the frame and after it, nearest first."""
        start, end = self._position(index), self._position(index + 1)
        reach = _native.LOOKAHEAD_FRAMES
        before = self._views[self._position(visit[0]) : start]
        return before[::-1], self._views[end : min(self._position(visit[1]), end + reach)]

    def _passing(self, index: int, expected: _native.TrackState) -> float:
        """From 0 to 1: how surely it is going behind something, and not just changing its pose."""
        reach = _PASSING_REACH
        first, end = (
            max(expected.track_segment[0], index - reach),
            min(expected.track_segment[1], index + reach + 1),
        )
        near = self._views[self._position(first) : self._position(end)]
        if not expected.visible_fraction or len(near) < end - first:
            return 1.0
        areas = [view.area for view in near]
        least = min(areas) / min(expected.area, max(areas))  # an object that nears us grows too
        return _ramp(least, _PASSING_FROM, _SURELY_PASSING)

    def _in_picture(self, expected: _native.TrackState) -> float:
        """From 0 to 1. What leaves the picture shrinks too, with nothing in front of it."""
        axes = zip(expected.center, expected.size, self._geometry.shape, strict=True)
        share = prod(
            max(0.0, min(centre + size / 2, limit) - max(centre - size / 2, 0)) / size
            for centre, size, limit in axes
        )
        return _ramp(share, *_WITHIN_PICTURE)

    def _age(self, index: int, visit: tuple[int, int]) -> int | None:
        start = self._position(visit[0])
        completed = (x for x in self._views[start : self._position(visit[1])] if x.prediction)
        return min((abs(index - view.index) for view in completed), default=None)

    def _position(self, index: int) -> int:
        return bisect_left(self._views, index, key=lambda view: view.index)

    def _best_views(
        self, index: int, expected: _native.TrackState, area: int, completed: bool
    ) -> list[tuple[_View, float]]:
        """A few from each side, weighted by how much they showed and how lately."""
        chosen = []
        before, after = self._sides(index, expected.track_segment)
        if self._keepsake and _still_fits(self._keepsake, expected):
            before.append(self._keepsake)
        for side in (before, after):
            # A view adds something if it showed more, or has a completion where this one has none.
            usable = [
                x for x in side if x.area > _BETTER_VIEW * area or (x.prediction and not completed)
            ]
            chosen += nlargest(
                _VIEWS_A_SIDE, self._weighed(usable, index), key=lambda pair: pair[1]
            )
        top = max((weight for _, weight in chosen), default=0)
        return [(view, weight / top) for view, weight in chosen if weight > 0.05 * top]

    def _weighed(self, views: list[_View], index: int) -> list[tuple[_View, float]]:
        """An uncompleted view counts only if it shows as much as the best completed one."""
        weighed = [(x, x.area**8 / (2 + min(abs(index - x.index), _OLD))) for x in views]
        if all(x.prediction for x in views) or not any(x.prediction for x in views):
            return weighed
        best = max((pair for pair in weighed if pair[0].prediction), key=lambda pair: pair[1])[0]
        least = _AS_WHOLE * self._whole(best).area
        return [(x, weight) for x, weight in weighed if x.prediction or x.area >= least]

    def _seen(self, view: _View) -> _native.SignedDistanceField:
        view.seen = view.seen or _native.SignedDistanceField(
            self._geometry, view.masks.on_host(view.key), None
        )
        return view.seen

    def _whole(self, view: _View) -> _native.SignedDistanceField:
        if view.prediction and not view.whole:
            logits = _on_host(view.prediction, view.masks)
            view.whole = _native.SignedDistanceField(
                self._geometry, view.masks.on_host(view.key), logits
            )
        return view.whole or self._seen(view)


def _still_fits(view: _View, expected: _native.TrackState) -> bool:
    return view.index >= expected.track_segment[0] and view.area < _FAR_BETTER_VIEW * expected.area


def _between(start: float, end: float, share: float) -> float:
    return start + share * (end - start)


def _ramp(value: float, zero: float, one: float) -> float:
    return min(1.0, max(0.0, (value - zero) / (one - zero)))


def _on_host(prediction: Prediction | None, masks: VisibleMasks) -> "_native.Logits | None":
    if prediction is None:
        return None
    return (
        prediction.crop,
        prediction.working_box,
        masks.device.fetch(prediction.room[prediction.row]),
    )
