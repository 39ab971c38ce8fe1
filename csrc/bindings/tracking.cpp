// Bindings for tracking and shape fusion. Boxes, crops and vectors are passed as tuples.
#include "bindings/common.h"
#include "scheduler/crop_rule.h"
#include "tracking/refiner.h"
#include "tracking/shape_fusion.h"
#include "tracking/trajectory.h"

using namespace occjepa;

namespace {

using MaskArgument = std::optional<std::pair<BoxTuple, Array<bool>>>;
using LogitsArgument = std::optional<std::tuple<std::array<int, 3>, BoxTuple, Array<float>>>;

using ShapesArgument = std::vector<std::tuple<const SignedDistanceField*, Vec2, Vec2, double>>;

BoxTuple to_box_tuple(const Box& b) { return {b.y0, b.x0, b.y1, b.x1}; }

std::optional<MaskView> to_view(const MaskArgument& argument) {
  if (!argument) return std::nullopt;
  const Box box = to_box(argument->first);
  if (argument->second.size() != py::ssize_t{box.height()} * box.width())
    throw py::value_error(py::str("the mask must have its box's {} x {} pixels, got {}")
                              .format(box.height(), box.width(), argument->second.size()));
  return MaskView{reinterpret_cast<const std::uint8_t*>(argument->second.data()), box};
}

std::optional<LogitsView> to_view(const LogitsArgument& argument) {
  if (!argument) return std::nullopt;
  const auto& [crop, box, values] = *argument;
  if (values.ndim() != 2 || values.shape(0) != values.shape(1))
    throw py::value_error(py::str("logits must be [S, S], got {}").format(values.attr("shape")));
  return LogitsView{
      values.data(), static_cast<int>(values.shape(0)), {crop[0], crop[1], crop[2]}, to_box(box)};
}

std::vector<KeyframeShape> to_view(const ShapesArgument& argument) {
  std::vector<KeyframeShape> shapes;
  for (const auto& [shape, shift, scale, weight] : argument)
    shapes.push_back({shape, shift, scale, weight});
  return shapes;
}

py::tuple to_tuple(const FusedMask& fused) {
  const auto& [prediction, size, logits] = fused;
  return py::make_tuple(py::make_tuple(prediction.crop.y, prediction.crop.x, prediction.crop.side),
                        to_box_tuple(prediction.working), to_box_tuple(prediction.full),
                        Array<float>({1, size, size}, logits.data()));
}

}  // namespace

void bind_tracking(py::module_& module) {
  // The two steps of the crop rule, exposed for training.
  module.def("select_crop_box", [](const TrackState& state, const BoxTuple& visible) {
    return to_box_tuple(select_crop_box(state, to_box(visible)));
  });
  module.def("compute_crops", [](const Geometry& geometry, CropRule rule,
                                 const std::vector<BoxTuple>& boxes) {
    BoxHistory history;
    FrameIndex count = 0;
    for (const BoxTuple& box : boxes) history.add(count++, to_box(box));
    if (history.empty() || count > kMaxWindowLength)
      throw py::value_error(py::str("boxes must have 1 to {} entries, not all empty, got {}")
                                .format(kMaxWindowLength, boxes));
    std::vector<std::array<int, 3>> crops;
    for (const auto& [y, x, side] : CropGenerator{geometry, rule}(history, {0, count}))
      crops.push_back({y, x, side});
    return crops;
  });
  module.attr("MAX_GAP_FRAMES") = kMaxGapFrames;
  module.attr("LOOKAHEAD_FRAMES") = kLookaheadFrames;
  py::class_<TrackState>(module, "TrackState")
      .def_readonly("center", &TrackState::center)
      .def_readonly("size", &TrackState::size)
      .def_property_readonly(
          "track_segment",
          [](const TrackState& e) { return std::pair(e.track_segment.begin, e.track_segment.end); })
      .def_readonly("position_std", &TrackState::position_std)
      .def_readonly("area", &TrackState::area)
      .def_readonly("visible_fraction", &TrackState::visible_fraction);
  py::class_<Trajectory>(module, "Trajectory")
      .def(py::init<const Geometry&>())
      .def("add_observation",
           [](Trajectory& self, FrameIndex frame, const BoxTuple& box, double area,
              const Vec2& camera_shift) {
             self.add_observation(frame, to_box(box), area, camera_shift);
           })
      .def("compute_gating_distance",
           [](const Trajectory& self, FrameIndex frame, const BoxTuple& box, double area,
              const Vec2& camera_shift) {
             return self.compute_gating_distance(frame, to_box(box), area, camera_shift);
           })
      .def("set_amodal_box", [](Trajectory& self, FrameIndex frame,
                                const BoxTuple& box) { self.set_amodal_box(frame, to_box(box)); })
      .def("regress_box",
           [](const Trajectory& self, FrameIndex frame, const Vec2& camera_shift,
              const TrackState& state) {
             const auto [center, size] = self.regress_box(frame, camera_shift, state);
             return std::pair(center, size);
           })
      .def("merge", &Trajectory::merge)
      .def("evict_before", &Trajectory::evict_before)
      .def("estimate_state", &Trajectory::estimate_state);
  py::class_<SignedDistanceField>(module, "SignedDistanceField")
      .def(py::init([](const Geometry& geometry, const MaskArgument& visible,
                       const LogitsArgument& predicted) {
        return SignedDistanceField::create(geometry, to_view(visible), to_view(predicted));
      }))
      .def_readonly("area", &SignedDistanceField::area);
  module.def("compute_confidence_areas", [](const Geometry& geometry, const MaskArgument& visible,
                                            const LogitsArgument& predicted, float sharpness) {
    const auto [visible_area, occluded_area, true_positive, false_negative] =
        compute_confidence_areas(geometry, to_view(visible), to_view(predicted).value(), sharpness);
    return std::tuple(visible_area, occluded_area, true_positive, false_negative);
  });
  py::class_<ShapeAlignment>(module, "ShapeAlignment")
      .def(py::init([](const ShapesArgument& shapes, const Vec2& center,
                       const SignedDistanceField* visible) {
             return align_shapes(to_view(shapes), center, visible);
           }),
           py::keep_alive<1, 2>());
  module.def("fuse_shapes", [](const Geometry& geometry, const ShapeAlignment& alignment,
                               const SignedDistanceField* visible, const LogitsArgument& predicted,
                               double model_weight, double min_thickness) {
    return to_tuple(fuse_shapes(geometry, alignment,
                                {visible, to_view(predicted), model_weight, min_thickness}));
  });
  py::class_<RefinerInput>(module, "RefinerInput")
      .def(py::init([](const Geometry& geometry, const ShapeAlignment& alignment,
                       const std::array<std::pair<const SignedDistanceField*, Vec2>,
                                        RefinerInput::kShapeCount>& shapes,
                       const std::array<float, RefinerInput::kScalarCount>& scalars) {
        if (!shapes[0].first) throw py::value_error("shapes[0] must be the visible mask, got None");
        return RefinerInput::create(geometry, alignment, shapes, scalars);
      }))
      .def_property_readonly(
          "region",
          [](const RefinerInput& c) { return std::tuple(c.region.y, c.region.x, c.region.side); })
      .def_property_readonly("planes", [](const RefinerInput& c) {
        return Array<float>(
            {RefinerInput::kPlaneCount, RefinerInput::kGridSize, RefinerInput::kGridSize},
            c.planes.data());
      });
  py::class_<Refiner>(module, "Refiner")
      .def(py::init([](const Array<float>& weights) {
        return Refiner({weights.data(), weights.data() + weights.size()});
      }))
      .def("__call__",
           [](const Refiner& self, const Geometry& geometry, const RefinerInput& input) {
             return to_tuple(
                 make_fused_mask(geometry, input.region, RefinerInput::kGridSize, self(input)));
           });
}
