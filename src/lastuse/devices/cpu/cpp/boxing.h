// From a kernel to the function that torch's dispatcher calls with its arguments.

#pragma once

#include <torch/csrc/stable/library.h>

#include <string_view>
#include <type_traits>

#include "common.h"

namespace lastuse {

// The owner of a `str` argument. Torch hands each over as a handle, which whoever unpacks it must delete.
// Its own unpacking into `std::string` leaks a copy in some releases, so the handle is taken as it is.
class Text {
 public:
  Text(StringHandle handle) : handle_(handle) {}
  Text(const Text&) = delete;
  ~Text() { torch_delete_string(handle_); }

  operator std::string_view() const {
    const char* data = nullptr;
    size_t length = 0;
    require(!torch_string_c_str(handle_, &data) && !torch_string_length(handle_, &length),
            "can't read a string argument");
    return {data, length};
  }

 private:
  StringHandle handle_;
};

// For a kernel's parameter: what torch is asked for, and what holds that until the kernel returns.
template <typename Parameter>
using Given = std::conditional_t<std::is_same_v<Parameter, std::string_view>, StringHandle, Parameter>;
template <typename Parameter>
using Held = std::conditional_t<std::is_same_v<Parameter, std::string_view>, Text, Parameter>;

// The operator of a kernel.
template <auto kernel>
struct Operator;

template <typename Result, typename... Parameters, Result (*kernel)(Parameters...)>
struct Operator<kernel> {
  static Result call(Given<Parameters>... given) { return kernel(Held<Parameters>(given)...); }
};

// The two operators of a kernel that may write over a tensor: one that never does, and one that is given it.
template <auto kernel>
struct Forms;

template <typename... Parameters, Tensor (*kernel)(const Tensor*, Parameters...)>
struct Forms<kernel> {
  static Tensor anew(Given<Parameters>... given) { return Operator<kernel>::call(nullptr, given...); }
  static Tensor over(const Tensor& into, Given<Parameters>... given) {
    return Operator<kernel>::call(&into, given...);
  }
};

}  // namespace lastuse
