// The types that all bindings share, and the entry points that the module calls.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "common/geometry.h"

namespace py = pybind11;

namespace occjepa {

using ReleaseGil = py::call_guard<py::gil_scoped_release>;
template <typename Value>
using Array = py::array_t<Value, py::array::c_style>;
using BoxTuple = std::array<int, 4>;  // y0, x0, y1, x1

inline Box to_box(const BoxTuple& edges) { return {edges[0], edges[1], edges[2], edges[3]}; }

}  // namespace occjepa

void bind_host(py::module_& module);
void bind_tracking(py::module_& module);
