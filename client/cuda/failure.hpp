#pragma once

#include <allsum/allsum.h>

#include <stdexcept>
#include <string>

#include "client/lib/boundary.hpp"
#include "common/base/text.hpp"

namespace allsum::cuda {

// What the C API turns into a status and a message. std::invalid_argument stands for ALLSUM_INVALID_ARGUMENT.
class Failure : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Failure(allsum_status status, const Parts&... parts)
      : std::runtime_error(cat(parts...)), status_(status) {}

  allsum_status status() const { return status_; }

 private:
  allsum_status status_;
};

// The exception being handled, as a Failure.
inline Failure current_failure() {
  try {
    throw;
  } catch (const Failure& failure) {
    return failure;
  } catch (const std::exception& error) {
    const auto [status, text] = client::classify(error);
    return Failure(status, text);
  }
}

template <class... Parts>
void require(bool condition, const Parts&... complaint) {
  if (!condition) throw Failure(ALLSUM_INVALID_ARGUMENT, complaint...);
}

}  // namespace allsum::cuda
