// Which operators without a formula the meter must see.
#pragma once

#include <string_view>

namespace tilewave::binding::meter {

// For a name such as "aten::linalg_qr". False if the operator contracts nothing, or does so only
// through other operators, which are counted in its place.
bool may_hold_work(std::string_view op);

// A collective writes to a tensor, which may be a mask, and leaves its version as it was.
bool is_collective(std::string_view op);

}  // namespace tilewave::binding::meter
