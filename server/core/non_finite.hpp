#pragma once

#include <cstddef>
#include <span>

#include "proto/types.hpp"

namespace allsum::server {

// Whether any of these whole elements is NaN or Inf. They need no alignment.
bool has_non_finite(proto::Dtype dtype, std::span<const std::byte> values);

}  // namespace allsum::server
