// The right operand of a product.

#pragma once

#include "decoders.h"
#include "tiles.h"

namespace lastuse {

// A weight of shape (columns, depth) in one of three forms: loose, as any matrix is; encoded; or packed into
// panels, of shape (count, depth, kPanel). If it `is_paired`, its panels and the input's rows hold pairs.
class Weight {
 public:
  Weight(const Tensor& tensor, const MaybeTensor& bias, Precision input) {
    const Sizes sizes = tensor.sizes();
    require(sizes.size() == 2 || (sizes.size() == 3 && bias), "a weight is a matrix or its panels");
    require(!bias || bias->dim() == 1, "a bias is a vector");
    const Reals data(tensor);
    columns = bias ? bias->size(0) : sizes[0], depth = sizes[1];
    is_paired = can_pair(input) && data.precision == input && depth % 2 == 0;
    if (sizes.size() == 2) {
      require(columns == sizes[0], "the bias does not fit the weight");
      loose = Plane{data, tensor.stride(1), tensor.stride(0)};
      return;
    }
    require(tensor.is_contiguous() && sizes[2] == kPanel && parts(columns, kPanel) == sizes[0] &&
                (is_paired || data.is_single()),
            "the panels are not for this machine, or do not fit the bias");
    packed_ = data.as<float>();
  }

  // Dense rows of single or half precision.
  Weight(Reals rows, int64_t columns, int64_t depth, Precision input)
      : columns(columns),
        depth(depth),
        is_paired(can_pair(input) && rows.precision == input && depth % 2 == 0),
        loose(Plane{rows, 1, depth}) {}

  Weight(const EncodedRows& rows, int64_t columns, int64_t depth, Precision input)
      : columns(columns), depth(depth), is_paired(can_pair(input)), encoded(rows) {}

  bool is_packed() const { return !loose && !encoded; }
  int64_t floats_of(int64_t levels) const { return levels >> is_paired; }
  // Panels begin at multiples of so many levels.
  int64_t level_step() const {
    return std::max(kStretch << is_paired, encoded ? encoded->decoder.elements : 1);
  }
  // The room that `panels` needs.
  int64_t spare_floats(int64_t levels, int64_t width) const {
    return is_packed() ? 0 : floats_of(levels) * (width + (encoded ? kLanes : 0));
  }

  Panels panels(Span levels, Span some, float* spare) const {
    const int64_t height = floats_of(levels.count);
    if (is_packed())
      return {packed_ + some.first * floats_of(depth) + floats_of(levels.first) * kPanel,
              floats_of(depth) * kPanel, height, some.count, is_paired};
    loose ? pack(loose->at(levels.first, some.first), levels.count, some.count, spare)
          : decode(levels, some, spare);
    return {spare, height * kPanel, height, some.count, is_paired};
  }

  // What `panels` will read.
  Lookahead lookahead(Span levels, Span some) const {
    if (is_packed()) {
      const Panels next = panels(levels, some, nullptr);
      return {next.data, parts(some.count, kPanel), next.levels * kPanel * 4, next.stride * 4};
    }
    if (encoded) {
      const Decoder& decoder = encoded->decoder;
      const uint8_t* first = encoded->data + some.first * encoded->row_bytes + decoder.bytes_of(levels.first);
      return {first, some.count, decoder.bytes_of(levels.count) + kLine, encoded->row_bytes};
    }
    const Reals first = loose->at(levels.first, some.first).data;
    const int64_t size = first.bytes();
    if (loose->down == 1) return {first.data, some.count, levels.count * size, loose->along * size};
    return {first.data, levels.count, some.count * size, loose->down * size};
  }

  int64_t columns, depth;
  bool is_paired;
  std::optional<Plane> loose;  // with a row for each level
  std::optional<EncodedRows> encoded;

 private:
  static bool can_pair(Precision input) { return kHasPairs && input == Precision::kBFloat16; }

  // Follows the order in memory, so that each cache line is used up while it is near.
  void pack(Plane plane, int64_t levels, int64_t width, float* to) const {
    const int64_t stretch = plane.down == 1 ? levels : kStretch;
    for (int64_t level = 0; level < levels; level += stretch)
      for (int64_t column = 0; column < width; column += kPanel)
        plane.at(level, column)
            .copy(to + column * floats_of(levels) + floats_of(level) * kPanel, kPanel,
                  std::min(stretch, levels - level), std::min(kPanel, width - column), is_paired);
  }

  void decode(Span levels, Span some, float* to) const {
    const int64_t height = floats_of(levels.count);
    float* const rows = to + rounded_up(some.count, kPanel) * height;
    for (int64_t column = 0; column < some.count; column += kLanes) {
      const Span few = some.part(column, kLanes);
      encoded->decode(few, levels, rows, height, is_paired);
      Plane{{rows, Precision::kSingle}, 1, height}.copy(
          to + column / kPanel * kPanel * height + column % kPanel, kPanel, height, few.count);
    }
  }

  const float* packed_ = nullptr;
};

}  // namespace lastuse
