// Coordinate helpers for square grids that cover a region of a frame.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/types.h"

namespace occjepa {

// Returns the center of `cell`, for `grid_size` cells that cover [origin, origin + side).
inline double get_cell_center(int origin, int side, int cell, int grid_size) {
  return origin + (cell + 0.5) * side / grid_size;
}

// Returns the cell before `position` (in pixels from the region's origin), and the interpolation
// weight of the next cell. Positions outside are clamped to the border.
inline std::pair<int, float> compute_bilinear_tap(double position, int side, int grid_size) {
  const auto coordinate =
      static_cast<float>(std::clamp(position * grid_size / side - 0.5, 0.0, grid_size - 1.001));
  return {static_cast<int>(coordinate),
          coordinate - static_cast<float>(static_cast<int>(coordinate))};
}

// Returns a square centered on `box`, with a small margin.
inline Crop make_enclosing_crop(const Box& box) {
  const int side = std::max(box.height(), box.width()) * 9 / 8 + 4;
  return {(box.y0 + box.y1 - side) / 2, (box.x0 + box.x1 - side) / 2, side};
}

// Returns `box` times `factor`, rounded, and at least one pixel on each side.
inline Box scale_box(const Box& box, double factor) {
  const auto scale_edge = [&](int coordinate) {
    return static_cast<int>(std::lround(coordinate * factor));
  };
  return {scale_edge(box.y0), scale_edge(box.x0),
          std::max(scale_edge(box.y1), scale_edge(box.y0) + 1),
          std::max(scale_edge(box.x1), scale_edge(box.x0) + 1)};
}

}  // namespace occjepa
