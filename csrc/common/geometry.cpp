#include "common/geometry.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

namespace occjepa {
namespace {

int round_half_even(double value) { return static_cast<int>(std::nearbyint(value)); }

int round_and_clamp(double value, double low, double high) {
  return static_cast<int>(std::min(std::max(std::nearbyint(value), low), high));
}

}  // namespace

Box Box::translate(int dy, int dx) const {
  return empty() ? Box{} : Box{y0 + dy, x0 + dx, y1 + dy, x1 + dx};
}

Box Box::union_with(const Box& other) const {
  if (empty()) return other;
  if (other.empty()) return *this;
  return {std::min(y0, other.y0), std::min(x0, other.x0), std::max(y1, other.y1),
          std::max(x1, other.x1)};
}

CropRequest CropRequest::from_box(const Box& box) {
  return {(box.y0 + box.y1) / 2.0, (box.x0 + box.x1) / 2.0,
          2.0 * std::max(box.y1 - box.y0, box.x1 - box.x0)};
}

Geometry::Geometry(int full_height, int full_width)
    : full_height_(full_height), full_width_(full_width) {
  if (full_height < 1 || full_width < 1) {
    throw std::invalid_argument("full_height and full_width must be at least 1, got " +
                                std::to_string(full_height) + " and " + std::to_string(full_width));
  }
  scale_ = std::min(1.0, static_cast<double>(kMaxWorkingSide) / std::max(full_height, full_width));
  height_ = std::max(1, round_half_even(full_height * scale_));
  width_ = std::max(1, round_half_even(full_width * scale_));
  margin_y_ = (full_height / 4) * scale_;
  margin_x_ = (full_width / 4) * scale_;
}

Crop Geometry::fit_crop(const CropRequest& request) const {
  const double max_side = std::min(height_ + 2 * margin_y_, width_ + 2 * margin_x_);
  const int side = round_and_clamp(request.side, std::min(height_, width_) / 8.0, max_side);
  return {round_and_clamp(request.center_y - side / 2.0, -margin_y_, height_ + margin_y_ - side),
          round_and_clamp(request.center_x - side / 2.0, -margin_x_, width_ + margin_x_ - side),
          side};
}

Crop Geometry::fit_extended_crop(const CropRequest& request) const {
  const double max_side = std::max(height_ + 2 * margin_y_, width_ + 2 * margin_x_);
  const int side = round_and_clamp(request.side, std::min(height_, width_) / 8.0, max_side);
  const auto fit_origin = [&](double center, int length, double margin) {
    const double end_aligned_origin = length + margin - side;
    return round_and_clamp(center - side / 2.0, std::min(-margin, end_aligned_origin),
                           std::max(-margin, end_aligned_origin));
  };
  return {fit_origin(request.center_y, height_, margin_y_),
          fit_origin(request.center_x, width_, margin_x_), side};
}

Crop Geometry::to_full_resolution(const Crop& crop) const {
  return {round_half_even(crop.y / scale_), round_half_even(crop.x / scale_),
          std::max(1, round_half_even(crop.side / scale_))};
}

bool is_within_tolerance(const Crop& from, const Crop& to, double tolerance) {
  const int dy = to.y - from.y, dx = to.x - from.x, side_change = to.side - from.side;
  return std::max({std::abs(dy), std::abs(dx), std::abs(dy + side_change),
                   std::abs(dx + side_change)}) <= tolerance * from.side;
}

std::vector<std::int32_t> compute_nearest_indices(int input_size, int output_size) {
  // Pillow accumulates the step pixel by pixel, and its rounding errors break the ties.
  const double step = static_cast<double>(input_size) / output_size;
  std::vector<std::int32_t> indices(static_cast<std::size_t>(output_size));
  double position = step / 2;
  for (auto& index : indices) {
    index = std::min(static_cast<int>(position), input_size - 1);
    position += step;
  }
  return indices;
}

}  // namespace occjepa
