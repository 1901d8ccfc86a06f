// Max pooling of channels-last images. ATen's also finds the indices, which takes several times as long.

#pragma once

#include "convolve.h"

namespace lastuse {

inline Tensor max_pool(const Tensor& input, Sizes kernel, Sizes stride, Sizes padding, Sizes dilation) {
  require(input.dim() == 4, "expected a batch of images");
  const Patches image = patches_of(input, kernel, stride, padding, dilation);
  const int64_t batch = image.sizes[0], channels = image.sizes[1];
  const Tensor made = result({batch, channels, image.height, image.width}, {0, 2, 3, 1}, nullptr,
                             dtype_of(image.data.precision));
  const Reals results(made);
  const auto pool_row = [&](const auto* data, int64_t row) {
    float* const line = workspace(channels + kLanes);
    const int64_t top = row % image.height * stride[0] - padding[0];
    for (int64_t x = 0; x < image.width; ++x) {
      std::fill_n(line, rounded_up(channels, kLanes), -INFINITY);
      for (int64_t down = top; down < top + kernel[0] * dilation[0]; down += dilation[0])
        for (int64_t tap = 0, left = x * stride[1] - padding[1]; tap < kernel[1];
             ++tap, left += dilation[1]) {
          if (!image.contains(down, left)) continue;
          const auto* pixel = data + row / image.height * image.strides[0] + down * image.strides[2] +
                              left * image.strides[3];
          for (int64_t at = 0, step = image.strides[1]; at < channels; at += kLanes)
            store(line + at, maximum(load(line + at), load_along(pixel, step, at, channels)));
        }
      (results + (row * image.width + x) * channels).write(line, channels);
    }
  };
  for_each_task(batch * image.height, made.numel() >= 1 << 14,
                [&](int64_t row) { image.data.visit([&](const auto* data) { pool_row(data, row); }); });
  return made;
}

}  // namespace lastuse
