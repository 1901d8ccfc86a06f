// Products by a weight that lives in a store, which is decoded as it is read.
//
// Its bytes are in a window, in a pin, or still in their file. In the last case each task reads some of the
// weight's rows into its own cache and uses them there. For a few rows that is faster than mapping them,
// whose faults cost more than the copy, and it adds next to nothing to the resident set.

#pragma once

#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <unordered_map>

#include "product.h"

namespace lastuse {

// Rows of a matrix that lie in one stretch of a record. It is read from the numbers of a `Part` of
// `ops/encoded.py`, which it takes off the front of a list.
struct Part {
  explicit Part(Sizes& numbers) {
    constexpr size_t kFields = 5;
    require(numbers.size() > kFields && 0 < numbers[4] && size_t(numbers[4]) <= numbers.size() - kFields,
            "a bad part");
    record = numbers[0], start = numbers[1], columns = {numbers[2], numbers[3]};
    order = Sizes(numbers.data() + kFields, numbers[4]);
    numbers = Sizes(order.data() + order.size(), numbers.size() - kFields - order.size());
    const auto is_inside = [&](uint64_t row) { return row < order.size(); };
    require(0 <= start && 0 <= columns.count && columns.count <= INT32_MAX &&
                columns.count % order.size() == 0 && std::all_of(order.begin(), order.end(), is_inside),
            "a bad part");
  }

  int64_t record, start;  // the record's serial number, and the first byte in it
  Span columns;           // of the result
  Sizes order;            // as `EncodedRows` has it
};

// One part's product, by bytes that are yet to be named.
class PartProduct {
 public:
  PartProduct(const Tensor& input, const Output& whole, const Part& part, std::string_view encoding)
      : input_(input, input.dim() - 1),
        output_(whole.part(part.columns)),
        decoder_(encoding),
        order_(part.order),
        depth_(input.size(input.dim() - 1)),
        row_bytes_(decoder_.bytes_of(depth_)) {
    require(depth_ && depth_ % decoder_.elements == 0, "a row is not whole blocks");
    require(output_.rows * depth_ == input.numel(), "the result does not fit the input");
    if (order_.size() > 1) return;
    if (encoding == "F32") plain_ = Precision::kSingle;
    if (encoding == "BF16") plain_ = Precision::kBFloat16;
    if (encoding == "F16") plain_ = Precision::kFloat16;
  }

  void by_bytes(const Tensor& blocks, int64_t start) const {
    require(start <= blocks.numel() && output_.columns <= (blocks.numel() - start) / row_bytes_,
            "a row is outside the weight");
    multiply_matrix(input_, weight_at(bytes_in(blocks) + start, output_.columns), output_);
  }

  // Returns whether all could be read.
  bool by_file(int descriptor, int64_t start) const {
    constexpr int64_t kReadBytes = 160 << 10;
    require(output_.rows <= kFewRows, "expected a few rows");
    const Span columns{0, output_.columns};
    const int64_t tasks = rounded_up(parts(columns.count * row_bytes_, kReadBytes), 2);
    const int64_t width = even_part(columns.count, tasks, std::lcm<int64_t>(kRuns, order_.size()));
    const int64_t read_floats = rounded_up(width * row_bytes_, kLine) / sizeof(float);
    const Weight form = weight_at(nullptr, 0);
    const FewRows rows(input_, output_.rows, form);
    std::atomic<bool> is_whole = true;
    for_each_task(
        parts(columns.count, width), columns.count * row_bytes_ > kReadBytes / 2, [&](int64_t task) {
          const Span some = columns.part(task * width, width);
          float* const room = workspace(read_floats + rows.spare_floats(form, rounded_up(width, kLanes)));
          auto* const read = reinterpret_cast<uint8_t*>(room);
          if (read_fully(descriptor, read, some.count * row_bytes_, start + some.first * row_bytes_))
            rows.multiply(weight_at(read, some.count), 0, output_, some, room + read_floats);
          else
            is_whole = false;
        });
    return is_whole;
  }

 private:
  Weight weight_at(const uint8_t* bytes, int64_t columns) const {
    if (plain_) return {Reals(bytes, *plain_), columns, depth_, input_.precision()};
    return {EncodedRows{bytes, row_bytes_, decoder_, order_}, columns, depth_, input_.precision()};
  }

  static bool read_fully(int descriptor, uint8_t* to, int64_t length, int64_t offset) {
    for (int64_t done = 0, count; done < length; done += std::max<int64_t>(count, 0)) {
      count = pread(descriptor, to + done, length - done, offset + done);
      if (count == 0 || (count < 0 && errno != EINTR)) return false;
    }
    return true;
  }

  Matrix input_;
  Output output_;
  Decoder decoder_;
  Sizes order_;
  int64_t depth_, row_bytes_;
  std::optional<Precision> plain_;
};

// Fills one part's columns of `made`, from `blocks` or else from a file. Either has the part at `start`.
// Returns whether all of it could be read.
inline bool stored_product(const Tensor& made, const Tensor& input, const MaybeTensor& bias, Sizes numbers,
                           std::string_view encoding, const MaybeTensor& blocks, int64_t descriptor,
                           int64_t start) {
  require(input.dim() > 0 && made.dim() > 0 && made.is_contiguous() && start >= 0,
          "the result does not fit the input");
  const Part part(numbers);
  const PartProduct product(input, Output(made, made.dim() - 1, bias, {}, ""), part, encoding);
  if (!input.numel() || !part.columns.count) return true;
  if (!blocks) return product.by_file(descriptor, start);
  product.by_bytes(*blocks, start);
  return true;
}

// The records that are pinned, by their serial numbers. A pin may go at any moment, and lasts for whoever
// has taken it.
class Pins {
 public:
  struct Pin {
    Tensor bytes;
    std::string encoding;
  };

  static Pins& all() {
    static Pins& pins = *new Pins;  // never destroyed, since a tensor may need Python to be freed
    return pins;
  }

  // Returns the pin that was there, so that it is freed without the lock.
  std::optional<Pin> exchange(int64_t record, std::optional<Pin> pin) {
    std::lock_guard guard(lock_);
    auto old = pins_.extract(record);
    if (pin) pins_.emplace(record, *pin);
    return old ? std::optional(old.mapped()) : std::nullopt;
  }

  std::optional<Pin> find(int64_t record) {
    std::lock_guard guard(lock_);
    const auto found = pins_.find(record);
    return found == pins_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  Pins() {
    const auto unlock = [] { all().lock_.unlock(); };
    pthread_atfork([] { all().lock_.lock(); }, unlock, unlock);
  }

  std::mutex lock_;
  std::unordered_map<int64_t, Pin> pins_;
};

// With no bytes, the record is no longer pinned.
inline void set_pin(const Tensor& bytes, int64_t record, std::string_view encoding) {
  Pins::all().exchange(record,
                       bytes.numel() ? std::optional(Pins::Pin{bytes, std::string(encoding)}) : std::nullopt);
}

// The product by a matrix with these parts, if all of them are pinned.
inline MaybeTensor pinned_product(const Tensor& input, const MaybeTensor& bias, Sizes numbers) {
  std::vector<std::pair<Part, Pins::Pin>> found;
  int64_t columns = 0;
  while (!numbers.empty()) {
    const Part part(numbers);
    const auto pin = Pins::all().find(part.record);
    if (!pin) return std::nullopt;
    require(part.columns.first == columns, "the parts do not follow one another");
    found.emplace_back(part, *pin), columns += part.columns.count;
  }
  const Tensor made = result_of_product(input, columns, nullptr);
  const Output output(made, made.dim() - 1, bias, {}, "");
  for (const auto& [part, pin] : found)
    if (output.rows) PartProduct(input, output, part, pin.encoding).by_bytes(pin.bytes, part.start);
  return made;
}

}  // namespace lastuse
