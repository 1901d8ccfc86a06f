// Runs a formula (see `passes/native/formulas.py`) on a block of rows at a time, so its values never leave
// the cache.

#pragma once

#include <locale.h>
#if __has_include(<xlocale.h>)
#include <xlocale.h>
#endif

#include <charconv>
#include <cstdlib>
#include <map>

#include "functions.h"

namespace lastuse {

constexpr int64_t kBlock = 1024;  // floats of one value in a block
constexpr int64_t kBlocksATask = 8;
constexpr int64_t kThreadedWork = 40000;  // elements times steps
constexpr size_t kMostFormulas = 4096;

struct Step {
  enum { kLoad, kNumber, kCall } what;
  Numbers numbers;  // a load's operand and then its dimensions, or the earlier steps that a call reads
  float number = 0;
  const Function* function = nullptr;
};

struct Formula {
  std::vector<Step> steps;
  bool is_elementwise = true;
  Precision precision = Precision::kSingle;  // of the result
};

inline std::string_view next_part(std::string_view& text, char separator) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  const std::string_view part = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(part.size() + 1, text.size()));
  return part;
}

inline int64_t read_index(std::string_view word) {
  uint16_t index;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), index);
  require(error == std::errc() && end == word.data() + word.size(), "a formula has a bad number");
  return index;
}

// Not every standard library has `from_chars` for floats.
inline float read_number(const std::string& word) {
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  char* end;
  const double number = strtod_l(word.c_str(), &end, plain);
  require(!word.empty() && !*end, "a formula has a bad number");
  return number;
}

inline Step read_step(std::string_view text, int64_t position) {
  const std::string_view name = next_part(text, ' ');
  if (name == "number") return {Step::kNumber, {}, read_number(std::string(text))};
  Step step{name == "load" ? Step::kLoad : Step::kCall};
  while (!text.empty()) {
    const std::string_view word = next_part(text, ' ');
    step.numbers.push_back(word == "_" ? -1 : read_index(word));
  }
  if (step.what == Step::kLoad) return step;
  step.function = &function_called(name);
  const bool takes_one = step.function->kind == Kind::kUnary || step.function->kind == Kind::kReduce;
  require(step.numbers.size() == (takes_one ? 1u : 2u), "wrong number of operands");
  for (int64_t earlier : step.numbers) require(0 <= earlier && earlier < position, "no such step");
  return step;
}

inline const Formula& formula_of(std::string_view text) {
  static thread_local std::map<std::string, Formula, std::less<>> known;
  if (auto found = known.find(text); found != known.end()) return found->second;
  Formula formula;
  for (std::string_view rest = text; !rest.empty();) {
    const Step& step = formula.steps.emplace_back(read_step(next_part(rest, ';'), formula.steps.size()));
    formula.is_elementwise &= !step.function || step.function->kind <= Kind::kBinary;
  }
  require(!formula.steps.empty() && formula.steps.back().function, "a formula must end in a call");
  if (formula.steps.back().function->name == "bfloat16") formula.precision = Precision::kBFloat16;
  if (formula.steps.back().function->name == "float16") formula.precision = Precision::kFloat16;
  if (known.size() == kMostFormulas) known.clear();
  return known.emplace(text, std::move(formula)).first->second;
}

// A formula with its operands. `extents` are the result's sizes in memory order; the last runs along a row.
class Evaluation {
 public:
  Evaluation(const Formula& formula, const std::vector<Tensor>& operands, Numbers extents)
      : formula_(formula), extents_(std::move(extents)) {
    for (const Step& step : formula.steps) {
      values_.push_back(step.what == Step::kLoad ? loaded(step, operands)
                                                 : Value{{&step.number, Precision::kSingle}, width_of(step)});
      widest_ = std::max(widest_, values_.back().width);
    }
    const int64_t width = values_.back().width;
    require(width == extents_.back() || width == 1, "a formula does not give rows of its result");
    merge_dimensions();
  }

  void run(Reals to) const {
    const int64_t width = extents_.back(), rows = extents_[extents_.size() - 2];
    const int64_t columns = formula_.is_elementwise ? std::min(width, kBlock) : width;
    const int64_t room = formula_.is_elementwise ? columns : std::max(widest_, width);
    const int64_t height = std::clamp<int64_t>(kBlock / room, 1, rows),
                  space = parts(height * room, kLanes) * kLanes;
    const int64_t across = parts(width, columns), down = parts(rows, height);
    const int64_t blocks =
        std::accumulate(extents_.begin(), extents_.end() - 2, down * across, std::multiplies());
    const bool threaded = blocks * space * int64_t(values_.size()) > kThreadedWork;
    for_each_task(parts(blocks, kBlocksATask), threaded, [&](int64_t task) {
      float* registers = workspace(space * values_.size());
      for (int64_t at = task * kBlocksATask; at < std::min(blocks, (task + 1) * kBlocksATask); ++at) {
        const int64_t plane = at / across / down, row = at / across % down * height,
                      column = at % across * columns;
        const Block block{plane, row, std::min(height, rows - row), column,
                          std::min(columns, width - column)};
        evaluate(block, registers, space, to + ((plane * rows + row) * width + column));
      }
    });
  }

 private:
  struct Value {
    Reals data;
    int64_t width;
    Numbers strides;  // of a load, along each extent
  };
  struct Block {
    int64_t plane, row, rows, column, columns;
  };

  Value loaded(const Step& step, const std::vector<Tensor>& operands) const {
    const size_t rank = extents_.size();
    require(step.numbers.size() == rank + 1 && size_t(step.numbers[0]) < operands.size(), "a bad load");
    const Tensor& tensor = operands[step.numbers[0]];
    require(tensor.numel(), "a fused operand is empty");
    Value value{Reals(tensor), 1, Numbers(rank, 0)};
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    for (size_t place = 0; place < rank; ++place) {
      const int64_t dim = step.numbers[place + 1];
      require(dim < int64_t(sizes.size()), "a fused operand has too few dimensions");
      if (dim < 0 || sizes[dim] == 1) continue;
      require(!std::count(&step.numbers[1], &step.numbers[place + 1], dim), "a bad load");
      if (place + 1 == rank) value.width = sizes[dim];
      require(place + 1 == rank || sizes[dim] == extents_[place], "a fused operand has the wrong size");
      value.strides[place] = strides[dim];
    }
    return value;
  }

  int64_t width_of(const Step& step) const {
    if (!step.function) return 1;
    const int64_t left = values_[step.numbers.front()].width, right = values_[step.numbers.back()].width;
    const Kind kind = step.function->kind;
    if (kind == Kind::kJoin) return left + right;
    const bool broadcasts = kind == Kind::kBinary && std::min(left, right) == 1;
    require(left == right || broadcasts, "fused operands have rows of different lengths");
    return kind <= Kind::kBinary ? std::max(left, right) : 1;
  }

  // Leaves the fewest dimensions that describe every operand, and at least two.
  void merge_dimensions() {
    const size_t last = extents_.size() - (formula_.is_elementwise ? 1 : 2);
    for (size_t dim = last; int64_t(dim) > 0; --dim) {
      const int64_t outer = extents_[dim - 1], inner = extents_[dim];
      const bool follows = std::all_of(values_.begin(), values_.end(), [&](const Value& value) {
        return value.strides.empty() || value.strides[dim - 1] == value.strides[dim] * inner;
      });
      if (!follows && outer != 1 && inner != 1) continue;
      for (Value& value : values_)
        if (!value.strides.empty()) value.strides.erase(value.strides.begin() + dim - (inner != 1));
      extents_[dim - 1] *= inner;
      extents_.erase(extents_.begin() + dim);
    }
    if (extents_.size() > 1) return;
    extents_.insert(extents_.begin(), 1);
    for (Value& value : values_)
      if (!value.strides.empty()) value.strides.insert(value.strides.begin(), 0);
  }

  // Reads in place unless the elements of a row lie apart, or must be widened.
  Rows read(const Value& value, const Block& block, float* spare) const {
    const size_t rank = extents_.size();
    const int64_t down = value.strides[rank - 2], along = value.strides[rank - 1];
    int64_t offset = block.row * down + block.column * along;
    for (int64_t dim = rank - 3, rest = block.plane; dim >= 0; rest /= extents_[dim--])
      offset += rest % extents_[dim] * value.strides[dim];
    const Reals data = value.data + offset;
    const int64_t width = !formula_.is_elementwise ? value.width : along ? block.columns : 1;
    if (data.is_read_in_place(width == 1 ? 1 : along)) return {data.as<float>(), down, width};
    Plane{data, down, along}.copy(spare, width, down ? block.rows : 1, width);
    return {spare, down ? width : 0, width};
  }

  void evaluate(const Block& block, float* registers, int64_t space, Reals to) const {
    c10::SmallVector<Rows, 48> made;
    for (const Step& step : formula_.steps) {
      const Value& value = values_[made.size()];
      float* spare = registers + space * made.size();
      if (!step.function) {
        made.push_back(step.what == Step::kLoad ? read(value, block, spare) : Rows{&step.number, 0, 1});
        continue;
      }
      const Rows left = made[step.numbers.front()], right = made[step.numbers.back()];
      const int64_t width = formula_.is_elementwise ? std::max(left.width, right.width) : value.width;
      const bool is_result = &step == &formula_.steps.back() && width == block.columns;
      if (is_result && to.is_single())
        return step.function->loop(to.as<float>(), left, right, block.rows, width);
      if (is_result && left.stride == width) return to.write(left.data, block.rows * width);  // which rounds
      step.function->loop(spare, left, right, block.rows, width);
      if (is_result) return to.write(spare, block.rows * width);
      made.push_back({spare, width, width});
    }
    for (int64_t row = 0; row < block.rows; ++row) {
      std::fill_n(registers, block.columns, *made.back().row(row));
      (to + row * block.columns).write(registers, block.columns);
    }
  }

  const Formula& formula_;
  Numbers extents_;
  c10::SmallVector<Value, 24> values_;
  int64_t widest_ = 1;
};

inline Tensor fused(const Tensor* into, const std::vector<Tensor>& operands, Sizes shape, Sizes order,
                    std::string_view text) {
  require(!shape.empty(), "a fused result needs a dimension");
  const Formula& formula = formula_of(text);
  const Tensor made = result(shape, order, into, dtype_of(formula.precision));
  Numbers extents;
  for (int64_t dim : order) extents.push_back(shape[dim]);
  if (made.numel()) Evaluation(formula, operands, std::move(extents)).run(Reals(made));
  return made;
}

}  // namespace lastuse
