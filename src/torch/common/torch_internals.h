// The private names of PyTorch that the binding compares strings with. No compiler notices when one
// changes, so each names the test that does. Python's are in python/tilewave/_internals.
#pragma once

#include <string_view>

namespace tilewave::binding::torch_internals {

// The autograd node of a reentrant checkpoint: test_recomputation_is_executed_but_not_useful.
inline constexpr std::string_view kCheckpointNode = "CheckpointFunctionBackward";

// That of a graph from torch.compile: test_compiled_steps_count_as_eager_ones.
inline constexpr std::string_view kCompiledNode = "CompiledFunctionBackward";

// That of a Python function under torch.func: test_torch_funcs_gradient_is_a_backward.
inline constexpr std::string_view kTorchFuncNodeSuffix = "GeneratedBackward";

// The mangled type name of a Python function's node. The class is in libtorch_python, which this
// library does not link: test_another_librarys_checkpoint_is_told_by_its_gradient_mode.
inline constexpr std::string_view kPythonNodeTypeSuffix = "PyNodeE";

// The profiler's range around a step: test_an_optimizers_products_are_executed_but_not_useful.
inline constexpr std::string_view kOptimizerStepPrefix = "Optimizer.step#";

// In an operator's dumpState(), a composite kernel that a newer one hides:
// test_a_first_meter_keeps_anothers_override_and_ignores_the_compilers_own_products.
inline constexpr std::string_view kHiddenComposite = "CompositeImplicitAutograd[alias] (inactive)";

// There too, what comes before the file that registered the active kernel at that key:
// test_a_kernel_in_place_of_the_meters_makes_a_bound.
inline constexpr std::string_view kActiveAtBackendSelect = "BackendSelect: registered at ";

}  // namespace tilewave::binding::torch_internals
