// Boxes, crops and the working resolution. Arithmetic is in double precision and compiled without
// fused multiply-add, so that crops are identical on every CPU.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace occjepa {

// Frames are downscaled until their longer side is at most this many pixels.
inline constexpr int kMaxWorkingSide = 720;

using Vec2 = std::array<double, 2>;  // (y, x)

// The pixels in [y0, y1) x [x0, x1).
struct Box {
  std::int32_t y0 = 0, x0 = 0, y1 = 0, x1 = 0;

  bool empty() const { return y1 <= y0 || x1 <= x0; }
  int height() const { return y1 - y0; }
  int width() const { return x1 - x0; }
  // Returns the box moved by (dy, dx). An empty box gives Box{}.
  Box translate(int dy, int dx) const;
  // Returns the smallest box that contains both. Empty boxes are ignored.
  Box union_with(const Box& other) const;
};

// A square region by its top left corner and side. It may extend past the frame.
struct Crop {
  std::int32_t y = 0, x = 0, side = 0;
};

// A square crop before rounding and clamping.
struct CropRequest {
  double center_y, center_x, side;

  // Returns the square centered on `box`, with twice its longer side.
  static CropRequest from_box(const Box& box);
};

// The mapping between a frame's full resolution and its working resolution.
class Geometry {
 public:
  // Throws std::invalid_argument unless both sizes are positive.
  Geometry(int full_height, int full_width);

  int full_height() const { return full_height_; }
  int full_width() const { return full_width_; }
  int height() const { return height_; }
  int width() const { return width_; }

  // Working pixels per full-resolution pixel, at most 1.
  double scale() const { return scale_; }

  // Rounds and clamps `request` as the paper does: the crop stays inside the frame plus a margin of
  // a quarter of the frame on each side.
  Crop fit_crop(const CropRequest& request) const;
  // Like fit_crop, but the side is limited by the frame's longer side plus margins, so the crop may
  // exceed the margins of the shorter side.
  Crop fit_extended_crop(const CropRequest& request) const;
  // Converts `crop` from working to full-resolution pixels.
  Crop to_full_resolution(const Crop& crop) const;

 private:
  int full_height_, full_width_;
  double scale_;
  int height_, width_;
  double margin_y_, margin_x_;
};

// Returns whether every edge moves by at most `tolerance * from.side`.
bool is_within_tolerance(const Crop& from, const Crop& to, double tolerance);

// Returns the source index of each output pixel under Pillow's nearest-neighbor filter.
std::vector<std::int32_t> compute_nearest_indices(int input_size, int output_size);

}  // namespace occjepa
