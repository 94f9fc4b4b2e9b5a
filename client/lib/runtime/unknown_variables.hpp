#pragma once

namespace allsum::client {

// A misspelt ALLSUM_ENCRYPT would otherwise leave the traffic plain without a word.
// Each name is told once in a process.
void warn_of_unknown_variables();

}  // namespace allsum::client
