// Lets the projections of one input add their gradients of it in their products' epilogues.
//
// They read the input through an alias that nothing else has. The first of their nodes to run gives
// the alias its gradient, which autograd holds until all have run. The others add to that tensor,
// and give nothing.
//
// A single product over all their weights would have to wait for the last node. By then a hook may
// have updated the first one's weight, as an optimizer that runs in the backward pass does.
#pragma once

#include <ATen/core/Tensor.h>

namespace tilewave::binding::shared_gradient {

// Both are for the node that is running, whose first input is such an alias.

// The sum so far, if the node may add to it. Otherwise it is undefined.
at::Tensor find();

// The node must give this very tensor to the alias, and keep no reference to it.
void begin(const at::Tensor& sum);

}  // namespace tilewave::binding::shared_gradient
