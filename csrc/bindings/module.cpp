// The runtime._native module, and its scheduler bindings. Every call that locks or waits releases
// the GIL first.
#include <cstring>

#include "bindings/common.h"
#include "cuda/dispatcher.h"

using namespace occjepa;
using namespace py::literals;

namespace {

// Converts records of int32 fields to an array [records, fields].
template <typename Record>
Array<std::int32_t> to_table(const std::vector<Record>& records) {
  const std::size_t fields = sizeof(Record) / sizeof(std::int32_t);
  Array<std::int32_t> table(std::vector<std::size_t>{records.size(), fields});
  if (!records.empty()) {
    std::memcpy(table.mutable_data(), records.data(), records.size() * sizeof(Record));
  }
  return table;
}

py::list to_tuples(const std::vector<Copy>& copies) {
  py::list tuples;
  for (const Copy& copy : copies)
    tuples.append(py::make_tuple(copy.address, copy.offset, copy.bytes));
  return tuples;
}

std::vector<Observation> to_observations(const Array<std::int64_t>& table) {
  const auto rows = table.unchecked<2>();
  if (rows.shape(1) != 8) {
    throw py::value_error("observations must have 8 columns, got " + std::to_string(rows.shape(1)));
  }
  std::vector<Observation> observations;
  for (py::ssize_t i = 0; i < rows.shape(0); ++i) {
    const auto get_field = [&](int field) { return static_cast<std::int32_t>(rows(i, field)); };
    observations.push_back({rows(i, 0), rows(i, 1),
                            Box{get_field(2), get_field(3), get_field(4), get_field(5)},
                            static_cast<Address>(rows(i, 6)), rows(i, 7)});
  }
  return observations;
}

void bind_geometry(py::module_& module) {
  py::class_<Geometry>(module, "Geometry")
      .def(py::init<int, int>(), "full_height"_a, "full_width"_a)
      .def_property_readonly("full_shape",
                             [](const Geometry& geometry) {
                               return std::pair(geometry.full_height(), geometry.full_width());
                             })
      .def_property_readonly(
          "shape",
          [](const Geometry& geometry) { return std::pair(geometry.height(), geometry.width()); })
      .def("fit_crop", [](const Geometry& geometry, double center_y, double center_x, double side) {
        const Crop crop = geometry.fit_crop({center_y, center_x, side});
        return std::tuple(crop.y, crop.x, crop.side);
      });
  module.def("compute_nearest_indices", &compute_nearest_indices, "input_size"_a, "output_size"_a);
}

void bind_records(py::module_& module) {
  module.attr("MAX_WINDOW_LENGTH") = kMaxWindowLength;
  module.attr("SLOT_BYTES") = kSlotBytes;
#define OCCJEPA_NAME(name) #name,
  module.attr("SLOT_FIELDS") = std::vector<std::string>{OCCJEPA_SLOT_FIELDS(OCCJEPA_NAME)};
#undef OCCJEPA_NAME
  py::enum_<ShedFlag>(module, "ShedFlag")
      .value("wide_stride", kWideStride)
      .value("one_pass", kSinglePass)
      .value("skipped", kSkipped);
  py::enum_<CropRule>(module, "CropRule")
      .value("paper", CropRule::kPaper)
      .value("smoothed", CropRule::kSmoothed)
      .value("remembered", CropRule::kRemembered);
  py::class_<SessionOptions>(module, "SessionOptions")
      .def(py::init<bool, double, int, int, FrameIndex, bool, CropRule, FrameIndex>(),
           "recrop"_a = true, "recrop_tolerance"_a = 0.0, "stride"_a = 0, "lookahead"_a = 0,
           "expire_after"_a = 0, "shed_load"_a = false, "crop_rule"_a = CropRule::kPaper,
           "length"_a = 0)
      .def_readonly("lookahead", &SessionOptions::lookahead)
      .def_readonly("shed_load", &SessionOptions::shed_load)
      .def_readwrite("recrop_tolerance", &SessionOptions::recrop_tolerance);
  module.def("get_subwindow_length", &get_subwindow_length);
  py::class_<Task>(module, "Task")
      .def_readonly("session", &Task::session)
      .def_readonly("object_id", &Task::object_id)
      .def_readonly("pass_number", &Task::pass)
      .def_readonly("first_frame", &Task::first_frame)
      .def_readonly("length", &Task::length)
      .def_readonly("output_slot_mask", &Task::output_slot_mask)
      .def_readonly("subwindow_start", &Task::subwindow_start);
  py::class_<Job>(module, "Job")
      .def_readonly("tasks", &Job::tasks)
      .def_property_readonly("slots", [](const Job& job) { return to_table(job.slots); })
      .def_property_readonly("copies", [](const Job& job) { return to_tuples(job.copies); });
  py::class_<JobRecord>(module, "JobRecord")
      .def(py::init<std::vector<Task>, std::vector<std::int32_t>, double, double, double>())
      .def_readonly("tasks", &JobRecord::tasks)
      .def_readonly("token_counts", &JobRecord::token_counts)
      .def_readonly("start_time", &JobRecord::start_time)
      .def_readonly("prepare_end_time", &JobRecord::prepare_end_time)
      .def_readonly("infer_end_time", &JobRecord::infer_end_time);
  py::class_<WindowResult>(module, "WindowResult")
      .def_readonly("object_id", &WindowResult::object_id)
      .def_readonly("shed_flags", &WindowResult::shed_flags)
      .def_property_readonly("frames",
                             [](const WindowResult& result) {
                               return std::pair(result.frames.begin, result.frames.end);
                             })
      .def_property_readonly(
          "predictions", [](const WindowResult& result) { return to_table(result.predictions); })
      .def_readonly("logits", &WindowResult::logits);
}

void bind_scheduler(py::module_& module) {
  py::register_exception<SessionError>(module, "SessionError", PyExc_RuntimeError);
  py::class_<Scheduler>(module, "Scheduler")
      .def(py::init<int, int, std::size_t, std::size_t>(), "window"_a, "crop_size"_a,
           "max_batch_size"_a, "staging_bytes"_a)
      .def("open_session", &Scheduler::open_session, ReleaseGil())
      .def("push_frames",
           [](Scheduler& scheduler, SessionId session, Address pixels, Address masks,
              std::vector<Vec2> camera_shift, const Array<std::int64_t>& table) {
             const FrameBatch frames{pixels, masks, std::move(camera_shift),
                                     to_observations(table)};
             const py::gil_scoped_release gil_release;
             return scheduler.push_frames(session, frames);
           })
      .def("finish_input", &Scheduler::finish_input, ReleaseGil())
      .def("get_buffer_requests", &Scheduler::get_buffer_requests, ReleaseGil())
      .def("retire_object", &Scheduler::retire_object, ReleaseGil())
      .def("assign_buffers", &Scheduler::assign_buffers, ReleaseGil())
      .def("set_priority", &Scheduler::set_priority, ReleaseGil())
      .def("can_accept_frames", &Scheduler::can_accept_frames, ReleaseGil())
      .def(
          "wait_for_progress",
          [](Scheduler& scheduler, SessionId session, FrameIndex finalized_end,
             bool or_accepting_frames, double timeout_seconds) {
            return scheduler.wait_for_progress(session, finalized_end, or_accepting_frames,
                                               Seconds(timeout_seconds));
          },
          ReleaseGil())
      .def(
          "pop_results",
          [](Scheduler& scheduler, SessionId session) {
            Progress progress = scheduler.pop_results(session);
            return std::tuple(std::move(progress.results), progress.finalized_end,
                              progress.released_end);
          },
          ReleaseGil())
      .def("get_busy_seconds", &Scheduler::get_busy_seconds, ReleaseGil())
      .def("close_session", &Scheduler::close_session, ReleaseGil())
      .def("is_in_use", &Scheduler::is_in_use, ReleaseGil())
      .def(
          "pop_job",
          [](Scheduler& scheduler, double timeout_seconds) {
            return scheduler.pop_job(Seconds(timeout_seconds));
          },
          ReleaseGil())
      .def("complete_job",
           [](Scheduler& scheduler, const Job& job, const Array<std::int32_t>& slot_boxes) {
             const std::size_t min_bytes = job.slots.size() * sizeof(SlotBoxes);
             if (static_cast<std::size_t>(slot_boxes.nbytes()) < min_bytes) {
               throw py::value_error("slot_boxes must have at least " + std::to_string(min_bytes) +
                                     " bytes, got " + std::to_string(slot_boxes.nbytes()));
             }
             const auto* values = reinterpret_cast<const SlotBoxes*>(slot_boxes.data());
             std::optional<py::gil_scoped_release> gil_release(std::in_place);
             const auto output_copies = scheduler.complete_job(job, values);
             gil_release.reset();
             return to_tuples(output_copies);
           })
      .def("is_job_active", &Scheduler::is_job_active, ReleaseGil())
      .def("commit_job", &Scheduler::commit_job, ReleaseGil())
      .def("fail_job", &Scheduler::fail_job, ReleaseGil())
      .def("stop", &Scheduler::stop, ReleaseGil())
      .def("is_stopped", &Scheduler::is_stopped, ReleaseGil())
      .def("start_log", &Scheduler::start_log, ReleaseGil())
      .def("stop_log", &Scheduler::stop_log, ReleaseGil())
      .def("log_job", &Scheduler::log_job, ReleaseGil());
}

void bind_dispatcher(py::module_& module) {
  py::register_exception<DriverError>(module, "DriverError", PyExc_RuntimeError);
  py::class_<MirroredBuffer>(module, "MirroredBuffer")
      .def(py::init<Handle, Handle>(), "device"_a, "host"_a);
  py::class_<JobGraphs>(module, "JobGraphs")
      .def(py::init<decltype(JobGraphs::prepare), decltype(JobGraphs::infer)>());
  py::class_<ExecutionContext>(module, "ExecutionContext")
      .def(py::init<MirroredBuffer, MirroredBuffer, MirroredBuffer, Handle, Handle, JobGraphs,
                    JobGraphs, JobGraphs>(),
           "slots"_a, "token_counts"_a, "slot_boxes"_a, "logits"_a, "event"_a,
           "full_window_graphs"_a, "single_frame_graphs"_a, "subwindow_graphs"_a);
  py::class_<Dispatcher>(module, "Dispatcher")
      .def(py::init([](Scheduler& scheduler, std::string library_path, Handle context,
                       Handle io_stream, Handle compute_stream, Handle staging,
                       std::vector<ExecutionContext> execution_contexts) {
             return std::make_unique<Dispatcher>(
                 scheduler, DispatchConfig{std::move(library_path), context, io_stream,
                                           compute_stream, staging, std::move(execution_contexts)});
           }),
           "scheduler"_a, "library_path"_a, "context"_a, "io_stream"_a, "compute_stream"_a,
           "staging"_a, "execution_contexts"_a, py::keep_alive<1, 2>())
      .def("join", &Dispatcher::join, ReleaseGil());
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  bind_geometry(module);
  bind_host(module);
  bind_tracking(module);
  bind_records(module);
  bind_scheduler(module);
  bind_dispatcher(module);
}
