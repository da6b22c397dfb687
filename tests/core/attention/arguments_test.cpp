// Bad arguments, through the public entry points. They are refused before the device is touched, so
// the views here point at a few bytes of host memory.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "tilewave/attention.h"
#include "tilewave/device.h"

namespace tilewave {
namespace {

using Words = std::initializer_list<std::string_view>;

alignas(16) std::array<float, 16> memory;

TensorView dense(std::int64_t batch, std::int64_t heads, std::int64_t tokens, std::int64_t dim) {
  return {.data = memory.data(),
          .sizes = {batch, heads, tokens, dim},
          .strides = {heads * tokens * dim, tokens * dim, dim, 1}};
}

TensorView typed(TensorView view, DType dtype) {
  view.dtype = dtype;
  return view;
}

void* shifted(int bytes) { return reinterpret_cast<std::byte*>(memory.data()) + bytes; }

// Everything but the workspace is in order, so that a check that is missing launches nothing.
template <class Call>
Call valid_call(int batch = 2) {
  const TensorView q = dense(batch, 12, 30, 64);
  const TensorView k = dense(batch, 4, 50, 64);
  Call call{.q = q, .k = k, .v = k, .out = q, .lse = memory.data()};
  if constexpr (requires { call.grad_out; }) {
    call.grad_out = call.grad_q = q;
    call.grad_k = call.grad_v = k;
  }
  return call;
}

void start(const AttentionForward& call, Workspace workspace) {
  attention_forward(call, workspace, nullptr);
}
void start(const AttentionBackward& call, Workspace workspace) {
  attention_backward(call, workspace, nullptr);
}

template <class Call>
testing::AssertionResult is_refused(const Call& call, Words words, Workspace workspace = {}) {
  try {
    start(call, workspace);
  } catch (const std::invalid_argument& error) {
    const std::string_view message = error.what();
    for (const std::string_view word : words) {
      if (!message.starts_with("attention: ") || message.find(word) == std::string_view::npos) {
        return testing::AssertionFailure() << "no \"" << word << "\" in: " << message;
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "the call was accepted";
}

// The workspace is the last thing to be checked.
template <class Call>
testing::AssertionResult is_in_order(const Call& call) {
  return is_refused(call, {"workspace has 0 bytes"});
}

template <class Call>
class Arguments : public testing::Test {
 protected:
  Call call_ = valid_call<Call>();
};
using Calls = testing::Types<AttentionForward, AttentionBackward>;
TYPED_TEST_SUITE(Arguments, Calls);

TYPED_TEST(Arguments, HeadsMustBeAMultipleOfKvHeads) {
  for (const int kv_heads : {0, 5, 24}) {
    this->call_.k = this->call_.v = dense(2, kv_heads, 50, 64);
    const std::string value = "kv_heads (" + std::to_string(kv_heads) + ")";
    EXPECT_TRUE(is_refused(this->call_, {"heads (12)", "multiple", value}));
  }
}

TYPED_TEST(Arguments, HeadDimMustHaveAKernel) {
  for (const int head_dim : {0, 36, 520}) {
    EXPECT_FALSE(attention_supports_head_dim(head_dim, DType::kBFloat16));
    this->call_.q.sizes[3] = this->call_.k.sizes[3] = head_dim;
    EXPECT_TRUE(is_refused(this->call_, {"head_dim (" + std::to_string(head_dim) + ")", "512"}));
  }
}

TYPED_TEST(Arguments, ValueDimMustHaveAKernel) {
  for (const int value_dim : {0, 36, 520}) {
    this->call_.v.sizes[3] = value_dim;
    const std::string subject = "value_dim (" + std::to_string(value_dim) + ")";
    EXPECT_TRUE(is_refused(this->call_, {subject, "multiple of 8 from 8 to 512"}));
  }
}

TYPED_TEST(Arguments, Float32EndsAtDim128) {
  this->call_.q.dtype = this->call_.k.dtype = this->call_.v.dtype = DType::kFloat32;
  this->call_.v.sizes[3] = 136;
  EXPECT_TRUE(is_refused(this->call_, {"value_dim (136)", "128 in float32"}));
  this->call_.q.sizes[3] = this->call_.k.sizes[3] = 136;
  EXPECT_TRUE(is_refused(this->call_, {"head_dim (136)", "128 in float32"}));
}

TYPED_TEST(Arguments, OutMustHaveTheValueDim) {
  this->call_.v = dense(2, 4, 50, 32);
  EXPECT_TRUE(is_refused(this->call_, {"out has sizes [2, 12, 30, 64]", "[2, 12, 30, 32]"}));
}

TYPED_TEST(Arguments, QueriesMustBeFloatingPoint) {
  this->call_.q.dtype = DType::kBool;
  EXPECT_TRUE(is_refused(this->call_, {"q is bool", "must be float16, bfloat16 or float32"}));
}

TYPED_TEST(Arguments, KeysMustFitQueries) {
  this->call_.k = dense(3, 4, 50, 64);
  EXPECT_TRUE(is_refused(this->call_, {"k has sizes [3, 4, 50, 64]", "batch (2)"}));
  this->call_.k = dense(2, 4, 50, 128);
  EXPECT_TRUE(is_refused(this->call_, {"k has sizes [2, 4, 50, 128]", "head_dim (64)"}));
}

TYPED_TEST(Arguments, ValuesMustFitKeys) {
  this->call_.v = dense(2, 4, 51, 64);
  EXPECT_TRUE(is_refused(this->call_, {"v has sizes [2, 4, 51, 64]", "must", "50"}));
}

TYPED_TEST(Arguments, SizesMustBeInRange) {
  this->call_.q.sizes[2] = -1;
  EXPECT_TRUE(is_refused(this->call_, {"q has sizes [2, 12, -1, 64]", "0 to 2^30"}));
  this->call_.q.sizes[2] = std::int64_t{1} << 32;
  EXPECT_TRUE(is_refused(this->call_, {"q has sizes [2, 12, 4294967296, 64]", "0 to 2^30"}));
}

TYPED_TEST(Arguments, TilesMustBeCountable) {
  this->call_.q.sizes[2] = 1 << 30;
  EXPECT_TRUE(is_refused(this->call_, {"batch (2)", "heads (12)", "1073741824", "at most 2^34"}));
}

TYPED_TEST(Arguments, ScaleMustBeFinite) {
  this->call_.options.scale = std::numeric_limits<float>::infinity();
  EXPECT_TRUE(is_refused(this->call_, {"scale (inf)", "finite"}));
  this->call_.options.scale = NAN;
  EXPECT_TRUE(is_refused(this->call_, {"scale (nan)", "finite"}));
}

TYPED_TEST(Arguments, MaskMustHaveOneOfThreeDtypes) {
  this->call_.options.mask = typed(dense(1, 1, 30, 50), DType::kFloat16);
  EXPECT_TRUE(is_refused(this->call_, {"mask is float16", "bool, float32", "q's dtype, bfloat16"}));
}

TYPED_TEST(Arguments, MaskMustBroadcastToTheScores) {
  for (int dim = 0; dim < 4; ++dim) {
    // 4 is kv_heads, which will not do for the heads.
    for (const int size : {-1, 0, 4}) {
      this->call_.options.mask.emplace(dense(2, 12, 30, 50)).sizes.at(dim) = size;
      EXPECT_TRUE(is_refused(this->call_,
                             {": mask has sizes [", "1 or that of the scores, [2, 12, 30, 50]"}))
          << dim << ": " << size;
    }
  }
}

TYPED_TEST(Arguments, MaskStridesMustNotBeNegative) {
  for (int dim = 0; dim < 4; ++dim) {
    TensorView& mask = this->call_.options.mask.emplace(dense(2, 12, 30, 50));
    mask.strides.at(dim) = -7;
    EXPECT_TRUE(is_refused(this->call_, {"mask has strides [", "-7", "none may be negative"}));
    mask.sizes.at(dim) = 1;
    EXPECT_TRUE(is_in_order(this->call_));
  }
}

TYPED_TEST(Arguments, MaskBlocksMustBeCountable) {
  constexpr int kLength = 1 << 21;
  this->call_.q = dense(2, 12, kLength, 64);
  this->call_.k = this->call_.v = dense(2, 4, kLength, 64);
  TensorView& mask = this->call_.options.mask.emplace(dense(2, 1, kLength, kLength));
  EXPECT_TRUE(is_refused(this->call_, {"mask has sizes [2, 1, 2097152, 2097152]", "2^30 blocks"}));
  mask.strides[0] = 0;  // Only its own blocks count.
  EXPECT_NO_THROW(workspace_bytes(this->call_));
}

TYPED_TEST(Arguments, MaskMustBeAlignedToItsElementsOnly) {
  for (const auto& [dtype, bytes] :
       {std::tuple(DType::kBool, 1), {DType::kBFloat16, 2}, {DType::kFloat32, 4}}) {
    TensorView& mask = this->call_.options.mask.emplace(typed(dense(2, 1, 30, 50), dtype));
    mask.data = shifted(bytes);
    EXPECT_TRUE(is_in_order(this->call_));
    mask.data = nullptr;
    EXPECT_TRUE(is_refused(this->call_, {"mask is null", "not empty"}));
    if (bytes == 1) continue;
    mask.data = shifted(bytes / 2);
    EXPECT_TRUE(is_refused(this->call_, {"mask has address", "aligned to its elements"}));
  }
}

TYPED_TEST(Arguments, DropoutMustBeAProbability) {
  for (const auto& [probability, text] : {std::tuple(-0.25F, "probability (-0.25)"),
                                          {1.5F, "probability (1.5)"},
                                          {NAN, "probability (nan)"}}) {
    this->call_.options.dropout.probability = probability;
    EXPECT_TRUE(is_refused(this->call_, {"dropout", text, "from 0 to 1"}));
  }
  this->call_.options.dropout.probability = 1;
  EXPECT_TRUE(is_in_order(this->call_));
}

TYPED_TEST(Arguments, DropoutCountersMustBeAligned) {
  const auto* address = static_cast<const std::uint64_t*>(shifted(4));
  this->call_.options.dropout = {.probability = 0.5, .device_seed = address};
  EXPECT_TRUE(is_refused(this->call_, {"device_seed is 0x", "aligned to 8 bytes"}));
  this->call_.options.dropout = {.probability = 0.5, .device_offset = address};
  EXPECT_TRUE(is_refused(this->call_, {"device_offset is 0x", "aligned to 8 bytes"}));
}

TYPED_TEST(Arguments, WindowMustNotBeNegative) {
  this->call_.options.window = {.left = -1};
  EXPECT_TRUE(is_refused(this->call_, {"window.left (-1)", "not be negative"}));
  this->call_.options.window = {.right = -7};
  this->call_.options.causal = true;  // Which would override it.
  EXPECT_TRUE(is_refused(this->call_, {"window.right (-7)", "not be negative"}));
  this->call_.options.window = {0, std::numeric_limits<std::int64_t>::max()};
  EXPECT_TRUE(is_in_order(this->call_));
}

TYPED_TEST(Arguments, SoftcapMustBeFiniteAndNotNegative) {
  for (const auto& [softcap, text] :
       {std::tuple(-2.0F, "softcap (-2)"), {INFINITY, "softcap (inf)"}, {NAN, "softcap (nan)"}}) {
    this->call_.options.softcap = softcap;
    EXPECT_TRUE(is_refused(this->call_, {text, "finite and positive"}));
  }
  this->call_.options.softcap = 1e-30F;
  EXPECT_TRUE(is_in_order(this->call_));
  this->call_.options.scale = 1e30F;
  EXPECT_TRUE(is_refused(this->call_, {"scale (1e+30) over softcap (1e-30)", "finite"}));
}

TYPED_TEST(Arguments, SinksMustBeAligned) {
  this->call_.options.sinks = static_cast<const float*>(shifted(4));
  EXPECT_TRUE(is_in_order(this->call_));
  this->call_.options.sinks = static_cast<const float*>(shifted(2));
  EXPECT_TRUE(is_refused(this->call_, {"sinks is 0x", "aligned to 4 bytes"}));
}

TYPED_TEST(Arguments, ExtrasEndAtALengthOf2To29) {
  constexpr int kLongest = 1 << 29;
  this->call_.q = dense(1, 1, 30, 64);
  for (const AttentionOptions& options : {AttentionOptions{.window = {.left = 3}},
                                          {.causal = true, .bottom_right = true},
                                          {.softcap = 30},
                                          {.sinks = memory.data()}}) {
    this->call_.options = options;
    this->call_.k = this->call_.v = dense(1, 1, kLongest, 64);
    EXPECT_NO_THROW(workspace_bytes(this->call_));
    this->call_.k = this->call_.v = dense(1, 1, kLongest + 1, 64);
    EXPECT_TRUE(is_refused(this->call_, {"length (536870913)", "at most 2^29"}));
  }
  this->call_.options = {.causal = true};
  EXPECT_NO_THROW(workspace_bytes(this->call_));
}

TYPED_TEST(Arguments, LseMustBeAlignedFloats) {
  for (void* address : {static_cast<void*>(nullptr), shifted(2)}) {
    this->call_.lse = static_cast<float*>(address);
    EXPECT_TRUE(is_refused(this->call_, {"lse is", "aligned floats"}));
  }
}

TYPED_TEST(Arguments, WorkspaceMustBeLargeEnoughAndAligned) {
  const std::size_t bytes = workspace_bytes(this->call_);
  ASSERT_GT(bytes, 0U);
  EXPECT_TRUE(is_refused(
      this->call_, {"workspace has " + std::to_string(bytes - 1), "needs " + std::to_string(bytes)},
      {memory.data(), bytes - 1}));
  EXPECT_TRUE(is_refused(this->call_, {"workspace is at", "16 bytes"}, {shifted(8), bytes}));
  EXPECT_TRUE(is_refused(this->call_, {"workspace is at", "device memory"}, {nullptr, bytes}));
}

TYPED_TEST(Arguments, WorkspaceSizeNeedsNoAddresses) {
  this->call_.options.mask = dense(2, 1, 30, 50);
  TypeParam inputs{.q = this->call_.q, .k = this->call_.k, .v = this->call_.v};
  inputs.options.mask.emplace(dense(2, 1, 30, 50)).data = nullptr;
  inputs.q.data = inputs.k.data = inputs.v.data = nullptr;
  EXPECT_EQ(workspace_bytes(inputs), workspace_bytes(this->call_));
}

TYPED_TEST(Arguments, GoodCallFailsOnlyForWantOfADevice) {
  if (is_supported_device(0)) GTEST_SKIP() << "there is a device";
  EXPECT_THROW(start(this->call_, {memory.data(), workspace_bytes(this->call_)}),
               std::runtime_error);
}

template <class Call>
class PackedArguments : public testing::Test {
 protected:
  Call call_ = valid_call<Call>(1);
  const std::int32_t* starts_ = static_cast<const std::int32_t*>(shifted(4));
  PackedSequences& packed_ = call_.options.packed.emplace(
      PackedSequences{.count = 3, .q_starts = starts_, .kv_starts = starts_});
};
TYPED_TEST_SUITE(PackedArguments, Calls);

TYPED_TEST(PackedArguments, BatchMustBeOne) {
  EXPECT_TRUE(is_in_order(this->call_));
  auto call = valid_call<TypeParam>();
  call.options.packed = this->packed_;
  EXPECT_TRUE(is_refused(call, {"batch (2) must be 1", "packed"}));
}

TYPED_TEST(PackedArguments, TakeNoMask) {
  this->call_.options.mask = dense(1, 1, 30, 50);
  EXPECT_TRUE(is_refused(this->call_, {"packed sequences take no mask"}));
}

TYPED_TEST(PackedArguments, SequencesMustBeCountable) {
  for (const std::int64_t count : {0, 1 << 24}) {
    this->packed_.count = count;
    EXPECT_TRUE(is_in_order(this->call_)) << count;
  }
  for (const std::int64_t count :
       {std::int64_t{-1}, std::int64_t{1} << 25, std::numeric_limits<std::int64_t>::max()}) {
    this->packed_.count = count;
    EXPECT_TRUE(
        is_refused(this->call_, {std::to_string(count) + " packed sequences", "from 0 to"}));
  }
}

TYPED_TEST(PackedArguments, StartsMustBeAlignedIntegers) {
  for (const auto& [name, starts] : {std::tuple(": q_starts is 0x", &this->packed_.q_starts),
                                     {": kv_starts is 0x", &this->packed_.kv_starts}}) {
    *starts = nullptr;
    EXPECT_TRUE(is_refused(this->call_, {"need both q_starts and kv_starts"}));
    EXPECT_NO_THROW(workspace_bytes(this->call_));
    *starts = static_cast<const std::int32_t*>(shifted(2));
    EXPECT_TRUE(is_refused(this->call_, {name, "aligned to 4 bytes"}));
    *starts = this->starts_;
  }
}

TYPED_TEST(PackedArguments, TokenStridesMustBeUnder2To34) {
  const auto expect_checked = [&](const std::string& name, TensorView& view) {
    view.strides[2] = std::int64_t{1} << 34;
    EXPECT_TRUE(is_refused(this->call_, {": " + name + " has strides", "under 2^34"}));
    view.strides[2] -= 8;
    EXPECT_TRUE(is_in_order(this->call_));
  };
  expect_checked("q", this->call_.q);
  expect_checked("k", this->call_.k);
  expect_checked("v", this->call_.v);
  if constexpr (std::is_same_v<TypeParam, AttentionBackward>) {
    expect_checked("grad_out", this->call_.grad_out);
  }
}

template <class Call>
void expect_view_checked(const std::string& name, TensorView Call::* member, bool is_result) {
  const auto changed = [member](auto change) {
    Call call = valid_call<Call>();
    change(call.*member);
    return call;
  };
  const std::string subject = ": " + name + " ";
  EXPECT_TRUE(is_refused(changed([](auto& view) { view.data = nullptr; }), {subject, "null"}));
  EXPECT_TRUE(is_refused(changed([](auto& view) { view.data = shifted(2); }),
                         {subject, "address", "16 bytes"}));
  EXPECT_TRUE(is_refused(changed([](auto& view) { view.strides[2] = 68; }),
                         {subject, "68, 1]", "16 bytes"}));
  EXPECT_TRUE(is_refused(changed([](auto& view) { view.strides[3] = 2; }),
                         {subject, "64, 2]", "last stride must be 1"}));
  if (name == "q") return;  // The others are compared with it.
  EXPECT_TRUE(is_refused(changed([](auto& view) { view.dtype = DType::kFloat16; }),
                         {subject, "is float16", "bfloat16"}));
  EXPECT_TRUE(is_refused(changed([](auto& view) { view.sizes[0] = 7; }), {subject, "[7, "}));
  if (!is_result) return;
  EXPECT_TRUE(
      is_refused(changed([](auto& view) { view.strides[0] = 0; }), {subject, "[0, ", "overlap"}));
}

TEST(ForwardArguments, EveryViewIsChecked) {
  expect_view_checked("q", &AttentionForward::q, false);
  expect_view_checked("k", &AttentionForward::k, false);
  expect_view_checked("v", &AttentionForward::v, false);
  expect_view_checked("out", &AttentionForward::out, true);
}

TEST(BackwardArguments, EveryViewIsChecked) {
  expect_view_checked("q", &AttentionBackward::q, false);
  expect_view_checked("k", &AttentionBackward::k, false);
  expect_view_checked("v", &AttentionBackward::v, false);
  expect_view_checked("out", &AttentionBackward::out, false);
  expect_view_checked("grad_out", &AttentionBackward::grad_out, false);
  expect_view_checked("grad_q", &AttentionBackward::grad_q, true);
  expect_view_checked("grad_k", &AttentionBackward::grad_k, true);
  expect_view_checked("grad_v", &AttentionBackward::grad_v, true);
}

TEST(ForwardArguments, DropoutStateMustBeAligned) {
  auto call = valid_call<AttentionForward>();
  call.options.dropout.probability = 0.5;
  call.dropout_state = static_cast<std::uint64_t*>(shifted(4));
  EXPECT_TRUE(is_refused(call, {"dropout_state is 0x", "aligned to 8 bytes"}));
}

TEST(BackwardArguments, GradSinksNeedsSinksAndAlignment) {
  auto call = valid_call<AttentionBackward>();
  call.grad_sinks = memory.data();
  EXPECT_TRUE(is_refused(call, {"grad_sinks needs sinks"}));
  call.options.sinks = memory.data();
  EXPECT_TRUE(is_in_order(call));
  call.grad_sinks = static_cast<float*>(shifted(2));
  EXPECT_TRUE(is_refused(call, {"grad_sinks is 0x", "aligned to 4 bytes"}));
}

TEST(BackwardArguments, GradLseMustBeAligned) {
  auto call = valid_call<AttentionBackward>();
  call.grad_lse = static_cast<const float*>(shifted(4));
  EXPECT_TRUE(is_in_order(call));
  call.grad_lse = static_cast<const float*>(shifted(2));
  EXPECT_TRUE(is_refused(call, {"grad_lse is 0x", "aligned to 4 bytes"}));
}

class GradMaskArguments : public testing::Test {
 protected:
  AttentionBackward call_ = valid_call<AttentionBackward>();
  TensorView& mask_ = call_.options.mask.emplace(dense(2, 1, 30, 50));
  TensorView& grad_mask_ = call_.grad_mask.emplace(typed(dense(2, 1, 30, 50), DType::kFloat32));
};

TEST_F(GradMaskArguments, NeedsAnAdditiveMask) {
  EXPECT_TRUE(is_in_order(call_));
  mask_.dtype = DType::kBool;
  EXPECT_TRUE(is_refused(call_, {"grad_mask needs an additive mask"}));
  call_.options.mask.reset();
  EXPECT_TRUE(is_refused(call_, {"grad_mask needs an additive mask"}));
}

TEST_F(GradMaskArguments, RulesOutASoftcap) {
  call_.options.softcap = 30;
  EXPECT_TRUE(is_refused(call_, {"grad_mask cannot be combined with softcap"}));
  call_.grad_mask.reset();
  EXPECT_TRUE(is_in_order(call_));
}

TEST_F(GradMaskArguments, MustBeFloat32) {
  grad_mask_.dtype = DType::kBFloat16;
  EXPECT_TRUE(is_refused(call_, {"grad_mask is bfloat16", "must be float32"}));
}

TEST_F(GradMaskArguments, MustBroadcastToTheScores) {
  grad_mask_ = typed(dense(2, 4, 30, 50), DType::kFloat32);
  EXPECT_TRUE(is_refused(call_, {"grad_mask has sizes [2, 4, 30, 50]", "scores, [2, 12, 30, 50]"}));
}

TEST_F(GradMaskArguments, MustBeContiguous) {
  grad_mask_.strides = {1500, 7, 50, 1};  // There is one head, so its stride is free.
  EXPECT_TRUE(is_in_order(call_));
  grad_mask_.strides = {1680, 7, 56, 1};
  EXPECT_TRUE(is_refused(call_, {"grad_mask has", "strides [1680, 7, 56, 1]", "contiguous"}));
  grad_mask_.strides = {0, 7, 50, 1};
  EXPECT_TRUE(is_refused(call_, {"grad_mask has", "strides [0, 7, 50, 1]", "contiguous"}));
}

TEST_F(GradMaskArguments, EntriesMustBeCountable) {
  constexpr int kLength = 1 << 21;
  call_.q = dense(2, 12, kLength, 64);
  call_.k = call_.v = dense(2, 4, kLength, 64);
  mask_ = dense(1, 1, 1, kLength);
  grad_mask_ = typed(dense(1, 1, kLength, kLength), DType::kFloat32);
  EXPECT_NO_THROW(workspace_bytes(call_));
  grad_mask_ = typed(dense(2, 1, kLength, kLength), DType::kFloat32);
  EXPECT_TRUE(is_refused(call_, {"grad_mask has sizes [2, 1, 2097152, ", "at most 2^42 entries"}));
}

TEST_F(GradMaskArguments, MustBeAlignedFloats) {
  grad_mask_.data = nullptr;
  EXPECT_TRUE(is_refused(call_, {"grad_mask is null", "not empty"}));
  grad_mask_.data = shifted(2);
  EXPECT_TRUE(is_refused(call_, {"grad_mask has address", "aligned to its elements"}));
}

TEST(SupportsHeadDim, TakesMultiplesOf8UpToTheDtypesLimit) {
  for (int dim = -16; dim <= 300; ++dim) {
    const bool whole = dim > 0 && dim % 8 == 0;
    EXPECT_EQ(attention_supports_head_dim(dim, DType::kFloat16), whole && dim <= 512) << dim;
    EXPECT_EQ(attention_supports_head_dim(dim, DType::kBFloat16), whole && dim <= 512) << dim;
    EXPECT_EQ(attention_supports_head_dim(dim, DType::kFloat32), whole && dim <= 128) << dim;
    EXPECT_FALSE(attention_supports_head_dim(dim, DType::kBool)) << dim;
  }
}

TEST(Device, IndexOutOfRangeIsNotSupported) {
  EXPECT_FALSE(is_supported_device(-1));
  EXPECT_FALSE(is_supported_device(1 << 20));
}

}  // namespace
}  // namespace tilewave
