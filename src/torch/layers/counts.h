// stats()["layers"], which a build without the kernels has too.
#pragma once

#include "common/stats.h"

namespace tilewave::binding {

inline Counter layers_served("layers.served"), layers_handed_back("layers.handed_back");

}  // namespace tilewave::binding
