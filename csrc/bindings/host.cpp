// Bindings for the passes over the caller's frames and masks. All release the GIL.
#include "bindings/common.h"
#include "host/copies.h"
#include "host/mask_scan.h"
#include "tracking/camera_motion.h"

using namespace occjepa;
using namespace py::literals;

namespace {

std::uint8_t* to_pointer(Address address) { return reinterpret_cast<std::uint8_t*>(address); }

// `masks` is integer or bool [frames, height, width], with contiguous rows.
MaskStack to_stack(const py::array& masks, const Geometry& geometry) {
  if (masks.ndim() != 3 || masks.shape(1) != geometry.full_height() ||
      masks.shape(2) != geometry.full_width() ||
      (masks.shape(2) > 1 && masks.strides(2) != masks.itemsize())) {
    throw py::value_error(
        py::str("masks must be [frames, {}, {}] with contiguous rows, got shape {} and strides {}")
            .format(geometry.full_height(), geometry.full_width(), masks.attr("shape"),
                    masks.attr("strides")));
  }
  return {static_cast<const std::uint8_t*>(masks.data()),
          masks.shape(0),
          masks.strides(0),
          masks.strides(1),
          static_cast<int>(masks.itemsize()),
          masks.dtype().kind() == 'i'};
}

void bind_masks(py::module_& module) {
  py::register_exception<NegativeMaskError>(module, "NegativeMaskError", PyExc_ValueError);
  py::class_<MaskScanner>(module, "MaskScanner")
      .def(py::init<const Geometry&, int>(), "geometry"_a, "max_threads"_a)
      .def(
          "scan_ids",
          [](const MaskScanner& scanner, const py::array& ids, std::size_t max_objects) {
            const MaskStack stack = to_stack(ids, scanner.geometry());
            const py::gil_scoped_release gil_release;
            return scanner.scan_ids(stack, max_objects);
          },
          py::keep_alive<0, 1>(), py::keep_alive<0, 2>())
      .def(
          "scan_masks",
          [](const MaskScanner& scanner, const py::dict& masks) {
            std::map<ObjectId, MaskStack> stacks;
            for (const auto& [object_id, array] : masks) {
              stacks[object_id.cast<ObjectId>()] =
                  to_stack(array.cast<py::array>(), scanner.geometry());
            }
            const py::gil_scoped_release gil_release;
            return scanner.scan_masks(stacks);
          },
          py::keep_alive<0, 1>(), py::keep_alive<0, 2>());
  py::class_<ScanResult>(module, "ScanResult")
      .def_property_readonly(
          "table",
          [](const ScanResult& scan) {
            Array<std::int64_t> table(std::vector<std::size_t>{scan.records.size(), 10});
            std::int64_t* value = table.mutable_data();
            for (const MaskRecord& record : scan.records) {
              *value++ = record.object_id;
              *value++ = record.frame;
              for (const Box& box : {record.full, record.working}) {
                for (const int edge : {box.y0, box.x0, box.y1, box.x1}) *value++ = edge;
              }
            }
            return table;
          })
      .def(
          "extract_masks",
          [](const ScanResult& scan, Address full, Address working) {
            return scan.scanner->extract_masks(scan, to_pointer(full), to_pointer(working));
          },
          ReleaseGil());
}

void bind_camera(py::module_& module) {
  py::class_<CameraMotionEstimator>(module, "CameraMotionEstimator")
      .def(py::init<>())
      .def("estimate_shifts", [](CameraMotionEstimator& estimator,
                                 const py::array_t<std::uint8_t>& images, int max_threads) {
        if (images.ndim() != 4 || images.shape(3) != 3)
          throw py::value_error(
              py::str("images must be [frames, H, W, 3], got {}").format(images.attr("shape")));
        std::vector<ImageView> frames;
        for (py::ssize_t t = 0; t < images.shape(0); ++t) {
          frames.push_back({images.data(t), static_cast<int>(images.shape(1)),
                            static_cast<int>(images.shape(2)), images.strides(1), images.strides(2),
                            images.strides(3)});
        }
        const py::gil_scoped_release gil_release;
        return estimator.estimate_shifts(frames, max_threads);
      });
}

void bind_copies(py::module_& module) {
  module.def(
      "concat_bytes",
      [](const std::vector<std::pair<Address, std::size_t>>& arguments, Address out,
         int max_threads) {
        std::vector<ByteSpan> parts;
        for (const auto& [address, count] : arguments)
          parts.push_back({to_pointer(address), count});
        concat_bytes(parts, to_pointer(out), max_threads);
      },
      ReleaseGil());
  module.def(
      "draw_masks",
      [](const std::vector<std::pair<BoxTuple, Address>>& arguments, const BoxTuple& region,
         bool clear, Address images, int max_threads) {
        std::vector<BoxedMask> masks;
        for (const auto& [edges, address] : arguments)
          masks.push_back({to_box(edges), to_pointer(address)});
        draw_masks(masks, to_box(region), clear, to_pointer(images), max_threads);
      },
      ReleaseGil());
}

}  // namespace

void bind_host(py::module_& module) {
  bind_masks(module);
  bind_camera(module);
  bind_copies(module);
}
