// NCCL keeps eight chunks of each channel in flight through CollNet, which with its two channels for a card
// is too little for a fast link. From 2.30 the tuner makes the chunks larger. Before that only more channels
// help, and NCCL fixes their least number when a process makes its first communicator.
#pragma once

#include <cstddef>
#include <cstdint>

namespace allsum::nccl {

// What NCCL gives a communicator over one card, and what the reducers need.
constexpr int kPlainChannels = 2;
constexpr int kRaisedChannels = 8;

// For NCCL before 2.30. Sets NCCL_MIN_NCHANNELS, unless the user has chosen or there is no shared pool.
//
// Nodes with different numbers of channels cannot connect, so this depends only on what must be the same on
// all anyway. That rules out the cards, and also the launcher: a communicator may span two launches.
void add_channels();

// What the environment asks NCCL for, whoever set it; 0 if nothing.
uint8_t least_channels();

// How much of a bucket of 25 MiB NCCL will have in flight through the reducers.
size_t bytes_in_flight();

}  // namespace allsum::nccl
