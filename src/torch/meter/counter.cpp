#include "meter/counter.h"

#include <ATen/core/boxing/impl/boxing.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/mm_ops.h>
#include <c10/core/impl/PythonDispatcherTLS.h>

#include <cstddef>
#include <exception>
#include <memory>
#include <tuple>
#include <utility>

#include "meter/attribution.h"
#include "meter/coverage.h"
#include "meter/metering.h"
#include "meter/python_calls.h"
#include "meter/shared_counts.h"

namespace tilewave::binding::meter {
namespace {

// The outermost counted operator speaks for those that it calls.
thread_local bool is_inside_counted_op = false;

// Made only where no other is alive.
struct CountedOpScope {
  CountedOpScope() { is_inside_counted_op = true; }
  CountedOpScope(const CountedOpScope&) = delete;
  CountedOpScope& operator=(const CountedOpScope&) = delete;
  ~CountedOpScope() { is_inside_counted_op = false; }
};

c10::DispatchKeySet keys_below(c10::DispatchKeySet keys) {
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, kWrapperKey);
  // While tracing, Python has kernels of its own, which a call without us would have reached.
  const bool is_tracing = c10::impl::PythonDispatcherTLS::get_state() != nullptr;
  return is_tracing ? (keys & kBelow).add(c10::DispatchKey::PythonDispatcher) : keys & kBelow;
}

// The sizes of a sparse or nested operand do not say how much work it takes.
bool are_dense(c10::DispatchKeySet keys) {
  return !keys.has_any(c10::DispatchKeySet(
      {c10::DispatchKey::Sparse, c10::DispatchKey::SparseCsr, c10::DispatchKey::NestedTensor}));
}

Key first_operand_key(const Arguments& arguments) {
  for (const c10::IValue& value : arguments.values()) {
    at::Tensor tensor;
    if (value.isTensor()) tensor = value.toTensor();
    if (value.isTensorList() && !value.toTensorList().empty()) tensor = value.toTensorList()[0];
    if (tensor.defined()) return key_of(tensor, at::Float32Op::MATMUL);
  }
  return {.op = {}, .dtype = "unknown"};
}

void forget_counts_in(const Stack& stack, std::size_t arguments) {
  for (const c10::IValue& argument : c10::ArrayRef(stack).slice(stack.size() - arguments)) {
    argument.visit([](const c10::IValue& value) {
      if (value.isTensor() && value.toTensor().defined()) forget_counts_of(value.toTensor());
      return !value.isList();
    });
  }
}

class BoxedWrapper final : public c10::OperatorKernel {
 public:
  explicit BoxedWrapper(const Counter& counter) : counter_(&counter) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    counter_->call(op, keys, stack);
  }

 private:
  const Counter* counter_;
};

// The products that a model calls most are not boxed, which would cost each call about 0.15 us.
// Their operands are the arguments from `kLeft` on.
template <typename Op, std::size_t kLeft, typename Signature = Op::schema>
struct ProductWrapper;

template <typename Op, std::size_t kLeft, typename Result, typename... Args>
struct ProductWrapper<Op, kLeft, Result(Args...)> {
  static inline const Counter* counter = nullptr;

  static bool is_for(const c10::OperatorHandle& op) {
    return op.operator_name() == c10::OperatorName(Op::name, Op::overload_name);
  }

  static Result call(c10::DispatchKeySet keys, Args... args) {
    if (!is_to_be_recorded()) return Op::redispatch(keys_below(keys), args...);
    if (!are_dense(keys) || counter->has_user_formula()) return call_boxed(keys, args...);
    Result result = [&]() -> Result {
      const CountedOpScope scope;
      return Op::redispatch(keys_below(keys), args...);
    }();
    const std::tuple<Args...> all(args...);
    Entry entry = product(std::get<kLeft>(all), std::get<kLeft + 1>(all));
    entry.key.op = counter->name();
    attribute_and_record(std::move(entry));
    return result;
  }

  static Result call_boxed(c10::DispatchKeySet keys, Args... args) {
    return c10::impl::BoxedKernelWrapper<Result(Args...)>::call(
        c10::BoxedKernel::makeFromFunctor(std::make_unique<BoxedWrapper>(*counter)),
        c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name), keys, args...);
  }
};

template <typename Wrapper, typename... Others>
torch::CppFunction kernel_for(const Counter& counter, const c10::OperatorHandle& op) {
  if (Wrapper::is_for(op)) {
    Wrapper::counter = &counter;
    return torch::CppFunction(TORCH_FN(Wrapper::call));
  }
  if constexpr (sizeof...(Others) > 0) return kernel_for<Others...>(counter, op);
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedWrapper>(counter));
}

}  // namespace

bool is_to_be_recorded() {
  if (!is_metering() || is_inside_counted_op || thread_marks().ignoring > 0) return false;
  // Fake tensors run the meta kernels with that key switched on for the thread.
  return !c10::impl::tls_local_dispatch_key_set().included_.has_backend(
      c10::BackendComponent::MetaBit);
}

Counter::Counter(const c10::OperatorHandle& op)
    : name_(op.schema().name()),
      formula_(find_formula(name_)),
      is_collective_(is_collective(name_)),
      writes_unseen_(is_collective_ || (op.schema().is_mutable() && !name_.starts_with("aten::"))) {
  constexpr std::string_view kAten = "aten::";
  if (name_.starts_with(kAten)) name_.erase(0, kAten.size());
}

torch::CppFunction Counter::kernel(const c10::OperatorHandle& op) const {
  using namespace at::_ops;
  return kernel_for<ProductWrapper<mm, 0>, ProductWrapper<mm_out, 0>, ProductWrapper<bmm, 0>,
                    ProductWrapper<bmm_out, 0>, ProductWrapper<addmm, 1>,
                    ProductWrapper<addmm_out, 1>>(*this, op);
}

void Counter::pass_on(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
  const Inner* const inner = inner_;
  inner != nullptr ? (*inner)(op, keys_below(keys), stack)
                   : op.redispatchBoxed(keys_below(keys), stack);
}

void Counter::call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
  if (writes_unseen_ && is_metering()) forget_counts_in(*stack, op.schema().arguments().size());
  if (!is_to_be_recorded() || (is_collective_ && !has_user_formula_)) {
    pass_on(op, keys, stack);
    return;
  }
  std::optional<Entry> entry;
  c10::Device device = c10::kCPU;
  {
    const CountedOpScope scope;  // A user's formula may call operators too.
    const Arguments arguments(op.schema(), *stack);
    entry = count(op, keys, arguments);
    if (!entry) device = first_operand_key(arguments).device;
    is_inside_counted_op = entry && !entry->is_container;
    pass_on(op, keys, stack);
  }
  if (entry) {
    attribute_and_record(*std::move(entry));
  } else {
    record_uncounted(op, device);
  }
}

void Counter::record_uncounted(const c10::OperatorHandle& op, c10::Device device) const {
  // A composite is only a name for other operators.
  if (!is_to_be_recorded() || is_collective_ ||
      op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
    return;
  }
  meter::record_uncounted(name_, device);
}

std::optional<Entry> Counter::count(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                    const Arguments& arguments) const {
  std::optional<Entry> entry;
  if (has_user_formula_) {
    entry = {.key = first_operand_key(arguments),
             .work = Work::dense(run_user_formula(op.operator_name(), arguments))};
  } else if (formula_ != nullptr) {
    try {
      entry = formula_(arguments);
    } catch (const std::exception&) {
      return std::nullopt;  // If its arguments are bad, the operator has a better message.
    }
    if (!are_dense(keys) && !entry->is_container) return std::nullopt;
  }
  if (entry && entry->key.op.empty()) entry->key.op = name_;
  return entry;
}

}  // namespace tilewave::binding::meter
