// A flat program, loops included, that runs without Python and without the GIL.

#pragma once

#include "values.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <chrono>
#include <map>

namespace lastuse {

enum class Code { kKernel, kPython, kDrop, kLoop, kIfNone, kSize, kAdd, kSub, kMul, kFloorDiv, kMod, kMin, kMax };

struct Instruction {
  // Read from the fields of `_Instruction` in `engines/driver.py`.
  Instruction(const Object& description) {
    static const std::map<std::string, Code> codes{
        {"kernel", Code::kKernel}, {"python", Code::kPython}, {"drop", Code::kDrop},
        {"for", Code::kLoop},      {"size", Code::kSize},     {"Add", Code::kAdd},
        {"Sub", Code::kSub},       {"Mult", Code::kMul},      {"Mod", Code::kMod},
        {"min", Code::kMin},       {"max", Code::kMax},       {"FloorDiv", Code::kFloorDiv},
        {"if none", Code::kIfNone}};
    code = codes.at(description.attribute("code").text());
    number = description.attribute("number").integer();
    for (const Object& item : description.attribute("arguments").items()) arguments.emplace_back(item);
    for (const Object& item : description.attribute("results").items()) results.push_back(item.integer());
    const Object target = description.attribute("target");
    if (code == Code::kPython) function = target;
    if (code == Code::kLoop || code == Code::kIfNone)
      for (const Object& item : target.items()) body.emplace_back(item);
    if (code == Code::kKernel)
      kernel =
          c10::Dispatcher::singleton().findSchemaOrThrow(target[0].text().c_str(), target[1].text().c_str());
  }

  Code code;
  int64_t number;
  std::vector<Argument> arguments;
  std::vector<size_t> results;
  std::optional<c10::OperatorHandle> kernel;
  Object function;
  std::vector<Instruction> body;
};

// One call in progress.
class Frame {
 public:
  Frame(Registers& registers, int64_t* cursor) : registers_(registers), cursor_(cursor) {
    stack_.reserve(12);
  }

  void run(const std::vector<Instruction>& instructions) {
    for (const Instruction& instruction : instructions) {
      switch (instruction.code) {
        case Code::kKernel: call_kernel(instruction); break;
        case Code::kPython: call_python(instruction); break;
        case Code::kLoop: loop(instruction); break;
        case Code::kIfNone:
          if (registers_[instruction.results[0]].isNone()) run(instruction.body);
          break;
        case Code::kDrop:
          for (size_t index : instruction.results) registers_[index] = IValue();
          break;
        default: registers_[instruction.results[0]] = compute(instruction);
      }
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int kCallsBetweenLooks = 16;
  static constexpr std::chrono::milliseconds kBetweenSignalChecks{100};

  void call_kernel(const Instruction& instruction) {
    if (++calls_ % kCallsBetweenLooks == 0) check_signals();
    *cursor_ = instruction.number;
    for (const Argument& argument : instruction.arguments) stack_.push_back(argument.value(registers_));
    instruction.kernel->callBoxed(stack_);
    if (stack_.size() == 1 && stack_[0].isList()) stack_ = stack_[0].toListRef().vec();
    store(instruction);
  }

  void call_python(const Instruction& instruction) {
    const HeldGil gil;
    for (const Argument& argument : instruction.arguments) stack_.push_back(argument.value(registers_));
    const Object arguments = tuple_of(stack_);
    stack_.clear();
    *cursor_ = instruction.number;
    for (const Object& item :
         Object(PyObject_CallOneArg(instruction.function.get(), arguments.get())).items())
      stack_.push_back(from_python(item.get()));
    store(instruction);
  }

  void store(const Instruction& instruction) {
    const auto& results = instruction.results;
    TORCH_CHECK(results.empty() || results.size() == stack_.size(), "lastuse: a kernel gave ", stack_.size(),
                " results instead of ", results.size());
    for (size_t at = 0; at < results.size(); ++at) {
      const bool is_absent = stack_[at].isTensor() && !stack_[at].toTensor().defined();
      registers_[results[at]] = is_absent ? IValue() : std::move(stack_[at]);
    }
    stack_.clear();
  }

  void loop(const Instruction& instruction) {
    const int64_t extent = instruction.arguments[0].integer(registers_);
    const int64_t step = instruction.arguments[1].integer(registers_);
    TORCH_CHECK(step > 0, "lastuse: a loop's step must be positive");
    for (int64_t index = 0; index < extent; index += step) {
      registers_[instruction.results[0]] = index;
      registers_[instruction.results[1]] = std::min(step, extent - index);
      run(instruction.body);
    }
  }

  // Division rounds down, as Python's does.
  int64_t compute(const Instruction& instruction) const {
    const int64_t b = instruction.arguments[1].integer(registers_);
    if (instruction.code == Code::kSize) return instruction.arguments[0].value(registers_).toTensor().size(b);
    const int64_t a = instruction.arguments[0].integer(registers_);
    switch (instruction.code) {
      case Code::kAdd: return a + b;
      case Code::kSub: return a - b;
      case Code::kMul: return a * b;
      case Code::kMin: return std::min(a, b);
      case Code::kMax: return std::max(a, b);
      default: TORCH_CHECK(b, "lastuse: a size is divided by zero");
    }
    const int64_t quotient = a / b - (a % b && (a < 0) != (b < 0));
    return instruction.code == Code::kMod ? a - quotient * b : quotient;
  }

  // Lets Ctrl-C end a long call.
  void check_signals() {
    const auto now = Clock::now();
    if (!checked_) checked_ = now;
    if (now - *checked_ < kBetweenSignalChecks) return;
    checked_ = now;
    const HeldGil gil;
    if (PyErr_CheckSignals()) throw PythonError();
  }

  Registers& registers_;
  int64_t* cursor_;
  std::vector<IValue> stack_;
  int64_t calls_ = 0;
  std::optional<Clock::time_point> checked_;
};

// Its inputs are its first registers.
struct Program {
  Program(const Object& description) : register_count(description.attribute("registers").integer()) {
    for (const Object& item : description.attribute("instructions").items()) instructions.emplace_back(item);
    for (const Object& item : description.attribute("results").items()) results.emplace_back(item);
  }

  // Leaves the results in `registers`, and nothing else.
  void run(Registers& registers, int64_t* cursor) const {
    PyThreadState* state = PyEval_SaveThread();
    const auto restore = c10::make_scope_exit([&] { PyEval_RestoreThread(state); });
    registers.resize(register_count);
    Frame(registers, cursor).run(instructions);
    for (const Argument& result : results) registers.push_back(result.value(registers));
    registers.erase(registers.begin(), registers.begin() + register_count);
  }

  size_t register_count;
  std::vector<Instruction> instructions;
  std::vector<Argument> results;
};

// The address of an arena's counters, of which the first is the cursor.
inline int64_t* address_of(PyObject* counters) {
  Py_buffer view;
  if (PyObject_GetBuffer(counters, &view, PyBUF_WRITABLE)) throw PythonError();
  auto* address = static_cast<int64_t*>(view.buf);
  PyBuffer_Release(&view);
  return address;
}

}  // namespace lastuse
