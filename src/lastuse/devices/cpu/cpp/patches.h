// The input of a convolution.

#pragma once

#include "operands.h"

namespace lastuse {

// An image as the matrix that has a row for each position of a window, with the channels innermost.
struct Patches {
  Reals data;
  Numbers sizes, strides, kernel, stride, padding, dilation;
  int64_t height = 0, width = 0;  // of the result

  // Whether the pixels under one row of a window follow one another.
  bool joins() const { return dilation[1] == 1 && strides[3] == sizes[1] * strides[1]; }
  // The length of the stretches of a row that lie together.
  int64_t run() const { return sizes[1] * (joins() ? kernel[1] : 1); }

  // A row is read in place if it lies together in the image. Channels are `paired` only if they are even.
  RowPointers read(Span rows, Span columns, float* spare, bool paired) const {
    const int64_t channels = sizes[1], first_tap = columns.first / channels;
    const int64_t first_down = first_tap / kernel[1], first_across = first_tap % kernel[1];
    const bool is_joined = joins();
    int64_t x = rows.first % width, y = rows.first / width % height, image = rows.first / width / height;
    RowPointers found = spaced_rows(spare, columns.count >> paired, rows.count);
    for (int64_t row = 0; row < rows.count; ++row, spare += columns.count >> paired) {
      int64_t down = first_down, across = first_across, channel = columns.first - first_tap * channels;
      for (int64_t done = 0; done < columns.count; channel = 0) {
        const int64_t top = y * stride[0] - padding[0] + down * dilation[0];
        const int64_t left = x * stride[1] - padding[1] + across * dilation[1];
        const bool inside = contains(top, left);
        const int64_t taps = inside && is_joined ? std::min(kernel[1] - across, sizes[3] - left) : 1;
        const int64_t count = std::min(taps * channels - channel, columns.count - done);
        const int64_t offset =
            image * strides[0] + channel * strides[1] + top * strides[2] + left * strides[3];
        if (!inside)
          std::fill_n(spare + (done >> paired), count >> paired, 0.0f);
        else if (count == columns.count)
          found[row] = (data + offset).row(strides[1], count, spare, paired);
        else
          (data + offset).copy(spare + (done >> paired), strides[1], count, paired);
        done += count;
        if ((across += taps) == kernel[1]) across = 0, ++down;
      }
      if (++x == width && (x = 0, ++y == height)) y = 0, ++image;
    }
    return found;
  }

  // The channels at one place of the padded image.
  const float* pixel(int64_t image, int64_t y, int64_t x, float* spare) const {
    const int64_t top = y - padding[0], left = x - padding[1];
    if (!contains(top, left)) return std::fill_n(spare, sizes[1], 0.0f) - sizes[1];
    return (data + (image * strides[0] + top * strides[2] + left * strides[3]))
        .row(strides[1], sizes[1], spare);
  }

  bool contains(int64_t top, int64_t left) const {
    return 0 <= top && top < sizes[2] && 0 <= left && left < sizes[3];
  }
};

}  // namespace lastuse
