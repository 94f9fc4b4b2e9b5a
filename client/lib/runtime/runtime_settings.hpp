#pragma once

#include <allsum/allsum.h>

#include <string>

#include "client/lib/core/settings.hpp"
#include "common/config/own_reducer.hpp"
#include "common/net/handshake.hpp"
#include "common/net/socket_tuning.hpp"

namespace allsum::client {

struct RuntimeSettings : CoreSettings {
  // For an own reducer.
  net::Credentials credentials_with(const std::string& secret) const {
    return {secret + config::shared_token(credentials.token), credentials.encrypt};
  }

  net::Credentials credentials;
  net::SocketTuning socket_tuning;
  bool logs_info = false;
};

// The environment fills what the options leave unset. Throws std::invalid_argument, naming the setting.
RuntimeSettings read_runtime_settings(const allsum_options& options);
// The same for allsum_comm_join: the settings of the job in which its party waits.
RuntimeSettings read_joiners_settings(allsum_options options);

// Once in a process for each name. A misspelt ALLSUM_ENCRYPT would otherwise leave the traffic in plain text.
void warn_of_unknown_variables();

}  // namespace allsum::client
