// Convolutions, as products of patches. A sequence is an image of one row. The result is channels-last.

#pragma once

#include "groups.h"
#include "winograd.h"

namespace lastuse {

constexpr int64_t kThin = 8;

// `numbers`, with `missing` for the vertical dimension of a sequence.
inline Numbers as_image(Sizes numbers, size_t rank, int64_t missing) {
  Numbers all(numbers.begin(), numbers.end());
  if (rank == 3) all.insert(all.end() - 1, missing);
  return all;
}

inline int64_t positions(const Patches& image, int dim) {
  const auto [least, most] =
      std::minmax({image.kernel[dim], image.stride[dim], image.dilation[dim], image.padding[dim] + 1});
  require(0 < least && most < 1 << 20, "a bad window");
  const int64_t room =
      image.sizes[2 + dim] + 2 * image.padding[dim] - image.dilation[dim] * (image.kernel[dim] - 1) - 1;
  require(room >= 0, "the convolution's kernel is larger than its padded input");
  return room / image.stride[dim] + 1;
}

inline Patches patches_of(const Tensor& input, Sizes kernel, Sizes stride, Sizes padding, Sizes dilation) {
  const size_t rank = input.dim();
  require((rank == 3 || rank == 4) && input.size(1), "expected a batch of sequences or images");
  for (Sizes window : {kernel, stride, padding, dilation}) require(window.size() == rank - 2, "a bad window");
  Patches image{Reals(input),
                as_image(input.sizes(), rank, 1),
                as_image(input.strides(), rank, 0),
                as_image(kernel, rank, 1),
                as_image(stride, rank, 1),
                as_image(padding, rank, 0),
                as_image(dilation, rank, 1)};
  image.height = positions(image, 0), image.width = positions(image, 1);
  return image;
}

// A weight that has 16 matrices for a window of 3×3 is in Winograd's form. One with fewer channels than
// the input has groups.
inline Tensor convolve(const Tensor* into, const Tensor& input, const Tensor& matrix, const MaybeTensor& bias,
                       const MaybeTensor& addend, std::string_view activation, Sizes kernel, Sizes stride,
                       Sizes padding, Sizes dilation) {
  const Patches image = patches_of(input, kernel, stride, padding, dilation);
  const size_t rank = input.dim();
  const int64_t batch = image.sizes[0], channels = image.sizes[1], taps = image.kernel[0] * image.kernel[1];
  require(matrix.dim() >= 2 && (!bias || bias->dim() == 1), "a weight is a matrix or its panels");
  const int64_t columns = bias ? bias->size(0) : matrix.size(0);
  const int32_t dtype = dtype_of(image.data.precision);
  const Tensor made = rank == 3
                          ? result({batch, columns, image.width}, {0, 2, 1}, into, dtype)
                          : result({batch, columns, image.height, image.width}, {0, 2, 3, 1}, into, dtype);
  const Output output(made, 1, bias, addend, activation);
  // The patches of very few channels take longer to gather than to multiply.
  const bool is_thin =
      channels < kThin && taps > 1 && matrix.size(1) == taps * channels && Reals(matrix).is_single();
  if (matrix.dim() == 3 && (is_thin || matrix.size(1) < taps * channels)) {
    if (output.rows) Groups(image, matrix, output).run();
    return made;
  }
  const Weight weight(matrix, bias, image.data.precision);
  const bool is_winograd = kernel.equals({3, 3}) && stride.equals({1, 1}) && dilation.equals({1, 1}) &&
                           weight.is_packed() && !weight.is_paired && weight.depth == kTerms * channels;
  require(is_winograd || weight.depth == taps * channels, "the input's channels do not fit the weight");
  require(!weight.is_paired || channels % 2 == 0, "an odd number of channels cannot be paired");
  const bool is_pointwise = taps == 1 && image.stride == Numbers{1, 1} && image.padding == Numbers{0, 0};
  if (!output.rows) return made;
  if (is_winograd)
    Winograd(image, weight, output).run();
  else if (is_pointwise)
    multiply(Matrix(input, 1), weight, output);
  else
    multiply(image, weight, output, image.run());
  return made;
}

}  // namespace lastuse
