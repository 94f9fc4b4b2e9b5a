#pragma once

#include <allsum/allsum.h>

#include "client/lib/core/settings.hpp"
#include "proto/chunk.hpp"

namespace allsum::client {

// A collective as the user gave it. Types and operators are plain numbers, since C may pass any.
struct CallArguments {
  proto::Kind kind;
  const void* in = nullptr;
  void* out = nullptr;
  size_t count = 0;
  int dtype = ALLSUM_UINT8;
  int op = ALLSUM_SUM;
  int root = 0;
};

// Throws std::invalid_argument, naming the argument.
proto::Call to_call(const CallArguments& arguments, const CoreSettings& settings);

}  // namespace allsum::client
