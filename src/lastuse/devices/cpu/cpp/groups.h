// Convolutions with groups, depthwise ones included. They read each pixel where it lies, through a table.
//
// The weight is in panels. Either each group has its own, and a tile is part of one group. Or the groups are
// so narrow that several fill a vector, and the panels run across them.

#pragma once

#include "patches.h"
#include "product.h"

namespace lastuse {

class Groups {
 public:
  Groups(const Patches& image, const Tensor& panels, const Output& output)
      : image_(image),
        output_(output),
        panels_(Reals(panels).as<float>()),
        channels_(image.sizes[1]),
        depth_(panels.size(1)),
        inputs_(depth_ / (image.kernel[0] * image.kernel[1])) {
    require(Reals(panels).is_single() && panels.is_contiguous() && panels.size(2) == kPanel && inputs_ &&
                depth_ == inputs_ * image.kernel[0] * image.kernel[1] && channels_ % inputs_ == 0 &&
                output.columns % (channels_ / inputs_) == 0,
            "the input's channels do not fit the weight");
    const int64_t groups = channels_ / inputs_;
    const bool is_narrow = panels.size(0) != groups * parts(output.columns / groups, kPanel);
    require(!is_narrow || (output.columns == channels_ && kLanes % inputs_ == 0 &&
                           panels.size(0) == parts(channels_, kPanel)),
            "the panels are not for this machine");
    form_ = !is_narrow ? kWide : inputs_ == 1 ? kSingle : kNarrow;
    outputs_ = is_narrow ? channels_ : output.columns / groups;
  }

  // A task makes a stretch of one row of the result.
  void run() const {
    const int64_t room =
        kPixelFloats / (image_.kernel[0] * image_.stride[1] * (is_in_place() ? 1 : channels_));
    const int64_t most =
        std::clamp<int64_t>(std::min(room, kPixelFloats / output_.columns), kTileRows, kLongest);
    const int64_t length = even_part(image_.width, parts(image_.width, most), kTileRows);
    const int64_t across = parts(image_.width, length);
    const bool threaded = output_.rows * output_.columns * depth_ >= kThreadedProduct;
    for_each_task(output_.rows / image_.width * across, threaded, [&](int64_t task) {
      convolve(task / across, Span{0, image_.width}.part(task % across * length, length));
    });
  }

 private:
  enum Form { kSingle, kNarrow, kWide };  // of a group
  static constexpr int64_t kPixelFloats = 32 << 10, kLongest = 240;

  // The pixels under a strip's windows: `kernel[0]` rows of pointers, which lie `down` apart.
  struct Pixels {
    const float* const* first;
    int64_t down;
  };

  bool is_in_place() const { return image_.data.is_read_in_place(image_.strides[1]); }

  void convolve(int64_t row, Span places) const {
    const int64_t step = image_.stride[1], reach = image_.dilation[1] * (image_.kernel[1] - 1) + 1;
    const int64_t down = (rounded_up(places.count, kTileRows) - 1) * step + reach,
                  count = image_.kernel[0] * down;
    const int64_t table_floats = rounded_up(2 * count, kLanes),
                  copied = is_in_place() ? 0 : count * channels_;
    const int64_t staged_floats = output_.staged_floats(places.count, output_.columns);
    float* const table =
        workspace(table_floats + channels_ + copied + staged_floats + Output::spare_floats(output_.columns));
    float *const zeros = table + table_floats, *const copies = zeros + channels_,
                 *const staging = copies + copied;
    const float** const pixels = reinterpret_cast<const float**>(table);
    std::fill_n(zeros, channels_, 0.0f);
    for (int64_t tap = 0, at = 0; tap < image_.kernel[0]; ++tap) {
      const int64_t top =
          row % image_.height * image_.stride[0] + tap * image_.dilation[0] - image_.padding[0];
      const Reals line = image_.data + (row / image_.height * image_.strides[0] + top * image_.strides[2]);
      const int64_t first = places.first * step - image_.padding[1], start = std::max<int64_t>(first, 0);
      const int64_t inside =
          image_.contains(top, start) ? std::min(first + down, image_.sizes[3]) - start : 0;
      const float* from = (line + start * image_.strides[3]).as<float>();
      if (copied && inside > 0) {
        const Plane some{line + start * image_.strides[3], image_.strides[3], image_.strides[1]};
        float* const to = copies + tap * down * channels_;
        some.along == 1 && some.down == channels_ ? some.data.copy(to, 1, inside * channels_)
                                                  : some.copy(to, channels_, inside, channels_);
        from = to;
      }
      for (int64_t place = first - start, end = at + down; at < end; ++at, ++place)
        pixels[at] =
            0 <= place && place < inside ? from + place * (copied ? channels_ : image_.strides[3]) : zeros;
    }
    const Span all{0, output_.columns};
    for (int64_t first = 0; first < places.count; first += kTileRows) {
      const Span strip = Span{row * image_.width + places.first, places.count}.part(first, kTileRows);
      float* const staged = staging + output_.staged_floats(first, all.count);
      const Target target = output_.last(output_.start(strip, all, staged, staging + staged_floats));
      make_strip({pixels + first * step, down}, strip.count, target);
      output_.finish(strip, all, staged);
    }
  }

  void make_strip(Pixels pixels, int64_t rows, const Target& target) const {
    static constexpr auto kTiles = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      return std::array{&Groups::make_tile<Form(kIndex / kTileVectors), kIndex % kTileVectors + 1>...};
    }(std::make_integer_sequence<int, 3 * kTileVectors>());
    const float* panel = panels_;
    for (int64_t group = 0; group * outputs_ < output_.columns; ++group)
      for (int64_t start = 0; start < outputs_; start += kPanel, panel += depth_ * kPanel) {
        const Span columns = Span{group * outputs_, outputs_}.part(start, kPanel);
        const auto tile = kTiles[form_ * kTileVectors + parts(columns.count, kLanes) - 1];
        (this->*tile)(pixels, form_ == kWide ? group * inputs_ : start, panel, rows, columns, target);
      }
  }

  // `channel` is the first that it reads.
  template <Form kForm, int kVectors>
  void make_tile(Pixels pixels, int64_t channel, const float* panel, int64_t rows, Span columns,
                 const Target& target) const {
    const int64_t step = image_.stride[1], last = columns.count - (kVectors - 1) * kLanes;
    const int64_t inputs = kForm == kSingle ? 1 : inputs_;
    const Integers firsts = lane_numbers() & -int32_t(inputs);
    Vector sums[kTileRows][kVectors];
    UNROLLED (row, kTileRows)
      UNROLLED (at, kVectors) sums[row][at] = Vector{};
    for (int64_t y = 0; y < image_.kernel[0]; ++y) {
      for (int64_t x = 0; x < image_.kernel[1]; ++x) {
        const float* from[kTileRows];
        UNROLLED (row, kTileRows)
          from[row] = pixels.first[y * pixels.down + x * image_.dilation[1] + row * step] + channel;
#pragma GCC unroll 1
        for (int32_t input = 0; input < inputs; ++input, panel += kPanel) {
          Vector weights[kVectors];
          UNROLLED (at, kVectors) weights[at] = load(panel + at * kLanes);
          UNROLLED (row, kTileRows)
            UNROLLED (at, kVectors) {
              Vector some = kForm == kWide      ? splat(from[row][input])
                            : at + 1 < kVectors ? load(from[row] + at * kLanes)
                                                : load_first(from[row] + at * kLanes, last);
              if (kForm == kNarrow) some = picked(some, firsts + input);
              sums[row][at] = fmadd(some, weights[at], sums[row][at]);
            }
        }
      }
    }
    target.put(sums, rows, columns.first, columns.count);
  }

  const Patches& image_;
  const Output& output_;
  const float* panels_;
  int64_t channels_, depth_, inputs_, outputs_;  // the last two of a group
  Form form_;
};

}  // namespace lastuse
