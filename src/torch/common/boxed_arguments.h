// The arguments of a boxed call, by name: related operators differ in their order, and schemas
// change between releases.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <ATen/core/stack.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace tilewave::binding {

using torch::jit::Stack;

// It borrows the top of the stack.
class Arguments {
 public:
  Arguments(const c10::FunctionSchema& schema, const Stack& stack)
      : schema_(schema), values_(torch::jit::last(stack, schema.arguments().size())) {}

  c10::ArrayRef<c10::IValue> values() const { return values_; }

  // Null if the operator has no such argument.
  const c10::IValue* find(std::string_view name) const {
    const std::optional<int> index = schema_.argumentIndexWithName(name);
    return index ? &values_[*index] : nullptr;
  }

  // Undefined if the operator has no such argument, or it is None.
  at::Tensor tensor(std::string_view name) const {
    const c10::IValue* value = find(name);
    return value != nullptr && value->isTensor() ? value->toTensor() : at::Tensor();
  }

  // For an argument that operators call differently.
  at::Tensor any_tensor(std::initializer_list<std::string_view> names) const {
    for (const std::string_view name : names) {
      if (at::Tensor found = tensor(name); found.defined()) return found;
    }
    return {};
  }

  bool flag(std::string_view name) const {
    const c10::IValue* value = find(name);
    return value != nullptr && value->toBool();
  }

  bool flag(std::string_view name, std::size_t index) const {
    const c10::IValue* value = find(name);
    return value != nullptr && value->toBoolList().get(index);
  }

  std::optional<double> number(std::string_view name) const {
    const c10::IValue* value = find(name);
    return value != nullptr ? value->toOptional<double>() : std::nullopt;
  }

  std::optional<std::int64_t> integer(std::string_view name) const {
    const c10::IValue* value = find(name);
    return value != nullptr ? value->toOptional<std::int64_t>() : std::nullopt;
  }

  c10::DimVector integers(std::string_view name) const {
    const c10::IValue* value = find(name);
    return value != nullptr ? value->toDimVector() : c10::DimVector();
  }

  // The name of an argument that is set and is none of `known`.
  std::optional<std::string> other_than(std::span<const std::string_view> known) const {
    for (std::size_t index = 0; index < values_.size(); ++index) {
      const std::string& name = schema_.arguments()[index].name();
      const c10::IValue& value = values_[index];
      const bool is_set = value.isTensor() ? value.toTensor().defined() : !value.isNone();
      if (is_set && std::ranges::count(known, name) == 0) return name;
    }
    return std::nullopt;
  }

 private:
  const c10::FunctionSchema& schema_;
  c10::ArrayRef<c10::IValue> values_;
};

}  // namespace tilewave::binding
