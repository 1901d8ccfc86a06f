// 3×3 convolutions of stride 1 by Winograd's F(2×2, 3×3), with 16 multiplications where there were 36.
//
// The result is cut into squares of 2×2 positions. Sums and differences make the 4×4 patch under a square
// into 16 terms. Each is multiplied by a matrix of its own, which `ops/native.py` has made of the weight, and
// sums and differences of those products give the square. See Lavin and Gray, "Fast Algorithms for
// Convolutional Neural Networks".

#pragma once

#include "patches.h"
#include "product.h"

namespace lastuse {

constexpr int kTerms = 16;

class Winograd {
 public:
  Winograd(const Patches& image, const Weight& weight, const Output& output)
      : image_(image),
        weight_(weight),
        output_(output),
        channels_(image.sizes[1]),
        across_(parts(image.width, 2)),
        down_(parts(image.height, 2)) {}

  // Threads that share squares each make their terms, which costs less than waiting for each other.
  void run() const {
    const bool threaded = is_worth_threads(weight_, output_);
    const Span squares{0, image_.sizes[0] * down_ * across_}, columns{0, output_.columns};
    const int64_t most = std::clamp(kTermFloats / kTerms / channels_, kFewestSquares, kMostSquares);
    const int64_t threads = thread_count(threaded), fewest = parts(squares.count, most);
    const int64_t blocks = fewest < threads ? fewest : rounded_up(fewest, threads);
    const int64_t height = parts(squares.count, blocks), down = parts(squares.count, height);
    const int64_t width = even_part(columns.count, parts(threads, blocks), kPanel);
    const int64_t across = parts(columns.count, width);
    for_each_task(down * across, threaded, [&](int64_t task) {
      convolve(squares.part(task / across * height, height), columns.part(task % across * width, width));
    });
  }

 private:
  static constexpr int64_t kTermFloats = 128 << 10, kFewestSquares = 6, kMostSquares = 48, kWidth = 64;

  // A matrix for each term, with a row for each square. A line between them spreads them over the cache.
  struct Terms {
    Terms(int64_t rows, int64_t columns)
        : stride(rounded_up(columns, kLanes)), apart(rows * stride + kLine / sizeof(float)) {}
    float* at(int64_t term, int64_t row) const { return data + term * apart + row * stride; }

    float* data = nullptr;
    int64_t stride, apart;
  };

  struct Corner {
    int64_t image, y, x;
  };

  Corner corner_of(int64_t square) const {
    return {square / across_ / down_, square / across_ % down_ * 2, square % across_ * 2};
  }

  void convolve(Span squares, Span columns) const {
    Terms terms(squares.count, channels_), products(squares.count, kWidth);
    const int64_t spare_floats = std::max(kTerms * channels_, Output::floats_to_put(kWidth));
    terms.data = workspace(kTerms * (terms.apart + products.apart) + spare_floats);
    products.data = terms.at(kTerms, 0);
    float* const spare = products.at(kTerms, 0);
    for (int64_t row = 0; row < squares.count; ++row)
      spread(corner_of(squares.first + row), terms, row, spare);
    for (int64_t column = 0; column < columns.count; column += kWidth) {
      const Span some = columns.part(column, kWidth);
      const Span next = columns.part(column + kWidth < columns.count ? column + kWidth : 0, kWidth);
      for (int term = 0; term < kTerms; ++term) {
        const Panels panels = weight_.panels({term * channels_, channels_}, some, nullptr);
        Lookahead ahead =
            weight_.lookahead({(term + 1) % kTerms * channels_, channels_}, term + 1 < kTerms ? some : next);
        ahead.spread_over(squares.count, panels);
        for_each_strip(squares.count, [&](int64_t row, int64_t count) {
          const Target target{products.at(term, row), products.stride};
          multiply_strip(spaced_rows(terms.at(term, row), terms.stride, count), count, panels, target, ahead);
        });
      }
      for (int64_t row = 0; row < squares.count; ++row)
        collect(corner_of(squares.first + row), products, row, some, spare);
    }
  }

  void spread(Corner corner, const Terms& terms, int64_t row, float* spare) const {
    const float* pixels[kTerms];
    for (int at = 0; at < kTerms; ++at)
      pixels[at] = image_.pixel(corner.image, corner.y + at / 4, corner.x + at % 4, spare + at * channels_);
    const auto combine = [](Vector& a, Vector& b, Vector& c, Vector& d) __attribute__((always_inline)) {
      const Vector sum = b + c;
      a = a - c, d = b - d, c = c - b, b = sum;
    };
    for (int64_t channel = 0; channel < channels_; channel += kLanes) {
      Vector patch[4][4];
      UNROLLED (at, kTerms) patch[at / 4][at % 4] = load(pixels[at] + channel, channels_ - channel);
      UNROLLED (y, 4) combine(patch[y][0], patch[y][1], patch[y][2], patch[y][3]);
      UNROLLED (x, 4) combine(patch[0][x], patch[1][x], patch[2][x], patch[3][x]);
      UNROLLED (at, kTerms) store(terms.at(at, row) + channel, patch[at / 4][at % 4]);
    }
  }

  void collect(Corner corner, const Terms& products, int64_t row, Span columns, float* spare) const {
    float square[2][2][kWidth];
    for (int64_t column = 0; column < columns.count; column += kLanes) {
      Vector halves[2][4];
      UNROLLED (x, 4) {
        Vector line[4];
        UNROLLED (y, 4) line[y] = load(products.at(4 * y + x, row) + column);
        halves[0][x] = line[0] + (line[1] + line[2]), halves[1][x] = (line[1] - line[2]) - line[3];
      }
      UNROLLED (y, 2) {
        store(square[y][0] + column, halves[y][0] + (halves[y][1] + halves[y][2]));
        store(square[y][1] + column, (halves[y][1] - halves[y][2]) - halves[y][3]);
      }
    }
    for (int64_t y = corner.y; y < std::min(corner.y + 2, image_.height); ++y) {
      const Span strip =
          Span{(corner.image * image_.height + y) * image_.width, image_.width}.part(corner.x, 2);
      output_.put(strip, columns, square[y - corner.y][0], kWidth, spare);
    }
  }

  const Patches& image_;
  const Weight& weight_;
  const Output& output_;
  int64_t channels_, across_, down_;
};

}  // namespace lastuse
