// Cache-tiled attention with an online softmax. PyTorch's uses a BLAS that leaves two thirds of
// AMD's vector throughput unused, and attention is a third of a 256-pixel model's work.
//
// Queries are laid out along the vector lanes. Keys and values are therefore only broadcast, both
// matmuls use the same loop, and the softmax needs no cross-lane reduction.
#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/simd.h"

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

namespace occjepa::cpu {
namespace {

// A matmul tile takes kTileRows x kVectors registers, which leaves enough for its operands.
constexpr int kVectors = 3, kTileRows = kLanes == 16 ? 8 : 4;
constexpr int kQueryBlock = kVectors * kLanes, kKeyBlock = 64, kMaxHeadSize = 64;

using Word = std::uint32_t;              // one fp32, or two bf16 that are adjacent in a dot product
using QueryRow = FloatVector[kVectors];  // one word per query of a block

// The dot product terms per Word.
template <typename Value>
constexpr int kTerms = 1;
#ifdef __AVX512BF16__
template <>
constexpr int kTerms<Bf16> = 2;
#endif

template <int Terms>
FloatVector multiply_add(FloatVector total, Word a, FloatVector b) {
  const Uint32Vector a_vector = a + Uint32Vector{};
#ifdef __AVX512BF16__
  if constexpr (Terms == 2) {
    return _mm512_dpbf16_ps(total, bit_cast<__m512bh>(a_vector), bit_cast<__m512bh>(b));
  }
#endif
  return total + bit_cast<FloatVector>(a_vector) * b;
}

// For r < kTileRows: out[r] = sum over i of a[i][r] * b[i], plus out[r] * rescale if Accumulate.
template <int Terms, bool Accumulate>
inline void matmul_tile(const Word* a, const QueryRow* b, Index depth, const FloatVector* rescale,
                        QueryRow* out) {
  FloatVector accumulators[kTileRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kTileRows; ++r) {
    for (int v = 0; v < kVectors; ++v)
      accumulators[r][v] = Accumulate ? out[r][v] * rescale[v] : FloatVector{};
  }
  for (Index i = 0; i < depth; ++i, a += kTileRows) {
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      for (int v = 0; v < kVectors; ++v)
        accumulators[r][v] = multiply_add<Terms>(accumulators[r][v], a[r], b[i][v]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kTileRows; ++r) {
    for (int v = 0; v < kVectors; ++v) out[r][v] = accumulators[r][v];
  }
}

// One head of one window. Rows of q, k and v are `stride` values apart.
template <typename Value>
struct AttentionHead {
  static constexpr int kPerWord = kTerms<Value>;

  const Value *q, *k, *v;
  const bool* key_mask;  // false for padding; null if there is none
  Value* out;
  Index row_count, head_size, stride, out_stride;

  static Word load_word(const Value* source) {
    if constexpr (sizeof(Value) * kPerWord == sizeof(Word)) return load_unaligned<Word>(source);
    return Word{load_unaligned<Bf16>(source)} << 16;
  }

  // Rows are pages apart, which the hardware prefetcher does not cover.
  void prefetch(const Value* values, Index row) const {
    if (row >= row_count) return;
    for (Index c = 0; c < head_size; c += 64 / Index{sizeof(Value)})
      __builtin_prefetch(values + row * stride + c);
  }

  // Packs the unmasked keys and their values in matmul_tile's layout, in blocks of kKeyBlock.
  // Returns their count.
  Index pack_keys_and_values(Word* keys, Word* values) const {
    const Index depth = head_size / kPerWord;
    Index key = 0;
    for (Index row = 0; row < row_count; ++row) {
      prefetch(k, row + 8);
      prefetch(v, row + 8);
      if (key_mask && !key_mask[row]) continue;
      Word* target = keys + key / kTileRows * kTileRows * depth + key % kTileRows;
      for (Index i = 0; i < depth; ++i)
        target[i * kTileRows] = load_word(k + row * stride + i * kPerWord);
      target =
          values + key / kKeyBlock * kKeyBlock * depth + key % kKeyBlock / kPerWord * kTileRows;
      for (Index c = 0; c < head_size; c += kTileRows, target += kKeyBlock / kPerWord * kTileRows) {
        const Value* source_row = v + row * stride + c;
        for (int r = 0; r < kTileRows; ++r) {
          if constexpr (kPerWord == 2) {
            target[r] = key % 2 ? target[r] | Word{source_row[r]} << 16 : source_row[r];
          } else {
            target[r] = load_word(source_row + r);
          }
        }
      }
      ++key;
    }
    return key;
  }

  // Converts `scores` to unnormalized softmax weights in place, and sets `rescale` to the factor
  // for the earlier partial sums.
  void update_softmax(QueryRow* scores, Index count, QueryRow& running_max, QueryRow& total,
                      QueryRow& rescale) const {
    constexpr int kDegree = kPerWord == 2 ? 4 : 6;
    const float scale = kLog2E / std::sqrt(static_cast<float>(head_size));
    QueryRow new_max, block_sum{};
    for (int i = 0; i < kVectors; ++i) new_max[i] = running_max[i];
    for (Index key = 0; key < count; ++key) {
      for (int i = 0; i < kVectors; ++i) new_max[i] = vector_max(new_max[i], scores[key][i]);
    }
    for (Index key = 0; key < count; key += kPerWord) {
      for (int i = 0; i < kVectors; ++i) {
        const auto compute_weight = [&](Index index) {
          const FloatVector result = exp2_approx<kDegree>((scores[index][i] - new_max[i]) * scale);
          block_sum[i] += result;
          return result;
        };
        FloatVector packed = compute_weight(key);
        if constexpr (kPerWord == 2) {
          const FloatVector second = key + 1 < count ? compute_weight(key + 1) : FloatVector{};
          packed = bit_cast<FloatVector>((bit_cast<Uint32Vector>(packed) + 0x8000) >> 16 |
                                         ((bit_cast<Uint32Vector>(second) + 0x8000) & 0xFFFF0000));
        }
        scores[key / kPerWord][i] = packed;
      }
    }
    for (int i = 0; i < kVectors; ++i) {
      rescale[i] = exp2_approx<6>((running_max[i] - new_max[i]) * scale);
      total[i] = total[i] * rescale[i] + block_sum[i];
      running_max[i] = new_max[i];
    }
  }

  void attend_query_block(Index first_query, const Word* keys, const Word* values,
                          Index key_count) const {
    const Index depth = head_size / kPerWord,
                count = std::min<Index>(kQueryBlock, row_count - first_query);
    QueryRow queries[kMaxHeadSize]{}, sums[kMaxHeadSize]{}, scores[kKeyBlock], running_max, total{},
        rescale;
    for (Index query = 0; query < count; ++query) {
      prefetch(q, first_query + query + 8);
      for (Index i = 0; i < depth; ++i) {
        queries[i][query / kLanes][query % kLanes] =
            bit_cast<float>(load_word(q + (first_query + query) * stride + i * kPerWord));
      }
    }
    for (FloatVector& lane_values : running_max) lane_values = broadcast(-1e30f);
    for (Index key = 0; key < key_count; key += kKeyBlock) {
      const Index block = std::min<Index>(kKeyBlock, key_count - key);
      for (Index r = 0; r < block; r += kTileRows) {
        matmul_tile<kPerWord, false>(keys + (key + r) * depth, queries, depth, rescale, scores + r);
      }
      update_softmax(scores, block, running_max, total, rescale);
      for (Index c = 0; c < head_size; c += kTileRows) {
        matmul_tile<kPerWord, true>(values + key * depth + c * (kKeyBlock / kPerWord), scores,
                                    (block + kPerWord - 1) / kPerWord, rescale, sums + c);
      }
    }
    for (Index query = 0; query < count; ++query) {
      float row[kMaxHeadSize];
      for (Index c = 0; c < head_size; ++c) row[c] = sums[c][query / kLanes][query % kLanes];
      for (Index c = 0; c < head_size; c += kLanes) {
        store(out + (first_query + query) * out_stride + c,
              load(row + c) / total[query / kLanes][query % kLanes]);
      }
    }
  }
};

template <typename Value>
void attend_all_heads(const AttentionHead<Value>& first_head, Index window_count, Index head_count,
                      Index thread_count) {
  const Index block_count = (first_head.row_count + kQueryBlock - 1) / kQueryBlock;
  // A head is split across threads only if there are too few heads to occupy them.
  const Index split_count =
      std::min(block_count,
               (4 * thread_count + window_count * head_count - 1) / (window_count * head_count));
  const Index word_count = (first_head.row_count + kKeyBlock - 1) / kKeyBlock * kKeyBlock *
                           first_head.head_size / kTerms<Value>;
#pragma omp parallel num_threads(static_cast<int>(thread_count))
  {
    std::vector<Word> packed(static_cast<std::size_t>(2 * word_count));
#pragma omp for schedule(dynamic)
    for (Index task = 0; task < window_count * head_count * split_count; ++task) {
      const Index row = task / split_count / head_count * first_head.row_count,
                  column = task / split_count % head_count * first_head.head_size;
      AttentionHead<Value> head = first_head;
      for (const Value** pointer : {&head.q, &head.k, &head.v})
        *pointer += row * first_head.stride + column;
      head.out += row * first_head.out_stride + column;
      if (head.key_mask) head.key_mask += row;
      const Index key_count = head.pack_keys_and_values(packed.data(), packed.data() + word_count);
      for (Index block = task % split_count; block < block_count; block += split_count) {
        head.attend_query_block(block * kQueryBlock, packed.data(), packed.data() + word_count,
                                key_count);
      }
    }
  }
}

}  // namespace

// q, k and v are [window_count, row_count, head_count, head_size], with rows `stride` values apart.
// `out` has that shape and is contiguous. key_mask is [window_count, row_count] or null. head_size
// must be a multiple of kLanes, and at most kMaxHeadSize.
extern "C" void compute_attention(const void* q, const void* k, const void* v, const bool* key_mask,
                                  void* out, Index window_count, Index row_count, Index head_count,
                                  Index head_size, Index stride, Index is_bf16,
                                  Index thread_count) {
  const auto run = [&](auto zero) {
    using Value = decltype(zero);
    const auto cast_input = [](const void* values) { return static_cast<const Value*>(values); };
    const AttentionHead<Value> first_head{cast_input(q),
                                          cast_input(k),
                                          cast_input(v),
                                          key_mask,
                                          static_cast<Value*>(out),
                                          row_count,
                                          head_size,
                                          stride,
                                          head_count * head_size};
    attend_all_heads(first_head, window_count, head_count, thread_count);
  };
  if (window_count * row_count * head_count * head_size > 0) is_bf16 ? run(Bf16{}) : run(float{});
}

}  // namespace occjepa::cpu
