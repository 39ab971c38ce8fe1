// Distance fields, their alignment and fusion, the refiner and camera motion, on known geometry.
#include <algorithm>
#include <random>

#include "check.h"
#include "tracking/camera_motion.h"
#include "tracking/refiner.h"
#include "tracking/shape_fusion.h"

namespace {

using namespace occjepa;

const Geometry kGeometry(200, 300);

SignedDistanceField make_rectangle(const Box& box) {
  const std::vector<std::uint8_t> pixels(std::size_t(box.height() * box.width()), 1);
  return SignedDistanceField::create(kGeometry, MaskView{pixels.data(), box}, std::nullopt);
}

bool is_near_box(const Box& a, const Box& b, int tolerance) {
  return std::max({std::abs(a.y0 - b.y0), std::abs(a.x0 - b.x0), std::abs(a.y1 - b.y1),
                   std::abs(a.x1 - b.x1)}) <= tolerance;
}

void test_distance_field_is_signed_distance() {
  const SignedDistanceField shape = make_rectangle({40, 60, 100, 140});
  CHECK(std::abs(shape.area - 60 * 80) < 200);
  CHECK(std::abs(shape.sample(70, 100) - 30) < 2 && std::abs(shape.sample(70, 60)) < 2);
  CHECK(std::abs(shape.sample(70, -940) + 1000) < 2);  // far outside its grid
}

void test_fusion_restores_occluded_half() {
  const SignedDistanceField keyframe = make_rectangle({40, 60, 100, 140}),
                            visible = make_rectangle({50, 90, 110, 130});
  // The true shift is (10, 30), so alignment has to correct the first component.
  const ShapeAlignment aligned =
      align_shapes({{&keyframe, {4, 30}, {1, 1}, 1}}, {80, 130}, &visible);
  const FusedMask fused = fuse_shapes(kGeometry, aligned, {&visible, std::nullopt, 0, 0});
  CHECK(is_near_box(fused.prediction.working, {50, 90, 110, 170}, 3));
}

void test_fusion_with_full_model_weight_keeps_its_box() {
  for (const Box& box : {Box{0, 0, 1, 1}, Box{0, 0, 200, 300}, Box{199, 0, 200, 300}}) {
    const SignedDistanceField keyframe = make_rectangle(box);
    const ShapeAlignment aligned =
        align_shapes({{&keyframe, {-500, 70}, {2.5, 0.5}, 1}}, {0, 0}, &keyframe);
    std::vector<float> values(16 * 16, -9);
    values.back() = 9;
    const LogitsView logits{values.data(), 16, {-8, 280, 32}, {}};
    const FusedMask fused = fuse_shapes(kGeometry, aligned, {&keyframe, logits, 1, 0.04});
    CHECK(is_same_box(fused.prediction.working, {22, 310, 24, 312}));
  }
}

void test_confidence_areas_partition_the_crop() {
  const std::vector<std::uint8_t> pixels(64 * 16, 1);
  const std::vector<float> values(32 * 32, 1);
  const auto [visible, occluded, true_positive, false_negative] = compute_confidence_areas(
      kGeometry, MaskView{pixels.data(), {0, 0, 64, 16}}, {values.data(), 32, {0, 0, 64}, {}}, 0);
  CHECK(visible == 64 * 16 && occluded == 64 * 48);
  CHECK(true_positive == occluded / 2 && false_negative == 0);  // sharpness 0 gives p = 0.5
}

void test_refiner_with_zero_weights_is_its_skip_connection() {
  const SignedDistanceField shape = make_rectangle({0, 250, 60, 300});
  const ShapeAlignment aligned = align_shapes({{&shape, {0, 0}, {1, 1}, 1}}, {30, 275}, &shape);
  const RefinerInput input = RefinerInput::create(
      kGeometry, aligned, {{{&shape, {0, 0}}, {&shape, {900, -900}}}}, {1, 2, 3, 4, 5});
  CHECK(input.planes.back() == 5);
  const std::vector<float> logits = Refiner(std::vector<float>(32'052))(input);
  for (std::size_t i = 0; i < logits.size(); ++i) CHECK(logits[i] == 2 * input.planes[i]);
  const FusedMask result =
      make_fused_mask(kGeometry, input.region, RefinerInput::kGridSize, logits);
  CHECK(is_near_box(result.prediction.working, {0, 250, 60, 300}, 3));
}

void test_camera_motion_accumulates_shifts() {
  constexpr int kHeight = 97, kWidth = 131, kFrameCount = 6;
  std::uint8_t blocks[32][32];  // the background, in blocks of 8 x 8 pixels
  std::minstd_rand random(5);
  for (int i = 0; i < 32 * 32; ++i) blocks[i / 32][i % 32] = std::uint8_t(random());
  std::vector<std::vector<std::uint8_t>> images(kFrameCount);
  std::vector<ImageView> frames;
  for (int t = 0; t < kFrameCount; ++t) {
    auto& image = images.data()[t] = std::vector<std::uint8_t>(kHeight * kWidth * 3);
    for (int i = 0; i < kHeight * kWidth * 3; ++i) {
      const int y = i / 3 / kWidth - 8 * t + 64, x = i / 3 % kWidth + 16 * t;
      image.data()[i] = blocks[y / 8][x / 8];
    }
    frames.push_back({image.data(), kHeight, kWidth, kWidth * 3, 3, 1});
  }
  const std::vector<Vec2> shifts = CameraMotionEstimator().estimate_shifts(frames, 4);
  for (int t = 0; t < kFrameCount; ++t) {
    const auto [y, x] = shifts.at(std::size_t(t));
    CHECK(std::abs(y - 8 * t) < 1 && std::abs(x + 16 * t) < 1);
  }
}

}  // namespace

int main() {
  test_distance_field_is_signed_distance();
  test_fusion_restores_occluded_half();
  test_fusion_with_full_model_weight_keeps_its_box();
  test_confidence_areas_partition_the_crop();
  test_refiner_with_zero_weights_is_its_skip_connection();
  test_camera_motion_accumulates_shifts();
}
