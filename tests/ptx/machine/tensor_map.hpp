// TMA's descriptor. Its bits are not documented: this is how the DSL's launch code packs them.
#pragma once

#include "machine.hpp"

// For spans of 16, 32, 64 and 128 bytes. TMA and wgmma both apply it to the shared address itself.
inline uint32_t swizzled(uint32_t offset, uint32_t span) {
  return offset ^ (offset >> 3 & (span - CHUNK));
}

// Up to 16 bytes of a bulk copy. Those past `valid` are outside the tensor.
struct Run {
  uint32_t offset;
  Word address;
  uint32_t valid;
};

struct TensorMap {
  static constexpr int BYTES = 128, MAX_RANK = 5;

  Word address, sizes[MAX_RANK], strides[MAX_RANK], box[MAX_RANK];
  int rank;
  uint32_t span;
  Type type;
  bool rounds_to_tf32;

  explicit TensorMap(const uint8_t* bytes) {
    auto field = [&](int first, int count) {
      Word word;
      memcpy(&word, bytes + first / 8, sizeof word);
      return word >> first % 8 & low_bits(count);
    };
    static const char* const TYPES[16] = {"u8",  "u16", "u32",  "s32", "u64", "s64", "f16", "f32",
                                          "f32", "f64", "bf16", "f32", "f32", "",    "",    ""};
    address = field(0, 64), rank = int(field(68, 3)) + 1, span = CHUNK << field(77, 2);
    type = type_named(TYPES[field(71, 4)]);
    rounds_to_tf32 = field(80, 1) || field(71, 4) > 10;
    if (!type.bits || rank > MAX_RANK || field(64, 1) || field(75, 2) || field(79, 1) ||
        field(416, 15))
      fail(UNKNOWN_INSTRUCTION, "its tensor map, with flags %#lx, is not a plain tiled one",
           field(64, 32));
    for (int i = 0; i < rank; i++) {
      sizes[i] = field(256 + 32 * i, 32) + 1, box[i] = field(440 + 8 * i, 8) + 1;
      strides[i] = i ? field(64 + 32 * i, 32) << 4 | field(220 + 4 * i, 4) << 36 : type.bytes();
    }
    Word row = box[0] * type.bytes();
    if (row % CHUNK || (span > CHUNK && row != span))
      fail(ILLEGAL_USE, "its box has rows of %lu bytes, and a swizzle of %u", row, span);
  }

  // The box at `corner`, laid out from `offset` in shared memory.
  std::vector<Run> runs(const int* corner, uint32_t offset) const {
    int64_t size = type.bytes(), rows = 1;
    if (corner[0] * size % CHUNK)
      fail(MISALIGNED, "its box starts at element %d, which is not a multiple of 16 bytes",
           corner[0]);
    for (int i = 1; i < rank; i++) rows *= box[i];
    std::vector<Run> found;
    found.reserve(rows * box[0] * size / CHUNK);
    for (int64_t row = 0; row < rows; row++) {
      Word start = address;
      bool is_inside = true;
      for (int64_t i = 1, rest = row; i < rank; rest /= box[i++]) {
        Word index = corner[i] + rest % box[i];
        is_inside &= index < sizes[i], start += index * strides[i];
      }
      for (int64_t at = corner[0] * size; at < (corner[0] + int64_t(box[0])) * size; at += CHUNK) {
        int64_t left = is_inside && at >= 0 ? int64_t(sizes[0]) * size - at : 0;
        found.push_back(
            {swizzled(offset, span), start + at, uint32_t(std::clamp<int64_t>(left, 0, CHUNK))});
        offset += CHUNK;
      }
    }
    return found;
  }
};
