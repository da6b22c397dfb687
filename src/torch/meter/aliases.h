// `tensor.data` shares a tensor's memory but not its version, so a write through it leaves no
// trace. A count is therefore kept only while its mask has no such alias, and is forgotten as one
// is made.
#pragma once

#include <ATen/core/Tensor.h>

namespace tilewave::binding::meter {

// Whether a tensor with another version may share this one's storage, which it must have.
bool may_have_aliases(const at::TensorBase& tensor);

// From now on, while a meter is open, to get or set `data` forgets the counts of that storage.
void watch_aliases();

}  // namespace tilewave::binding::meter
