// Chunk frames: their checksums, their reader and their masks of zero blocks.
#include <cstring>

#include "proto/checksum.hpp"
#include "proto/chunk_reader.hpp"
#include "proto/limits.hpp"
#include "tests/proto/trickle.hpp"
#include "tests/support/catch.hpp"

using namespace allsum::proto;

namespace {

void randomize(Bytes& bytes, Random& random) {
  std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
}

}  // namespace

TEST_CASE("the checksum is the same with and without this processor's wide instructions") {
  Random random(7);
  std::string bytes(40'000, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  for (int run = 0; run < 200; ++run) {
    const std::string_view part =
        std::string_view(bytes).substr(random() % 64, random() % (run < 100 ? 2000 : 39'000));
    CHECK(checksum(part.data(), part.size()) == static_cast<uint32_t>(digest(part)));
  }
}

TEST_CASE("chunks survive a lane however it is cut, and show only when whole") {
  Random random(3);
  for (int run = 0; run < 200; ++run) {
    const size_t chunk_bytes = 8 * (1 + random() % 600);
    std::vector<std::pair<ChunkHeader, Bytes>> sent(30);
    Bytes wire;
    for (auto& [header, payload] : sent) {
      header = {.chunk = random(),
                .bytes = static_cast<uint32_t>(random() % (chunk_bytes + 1)),
                .form = Form::kInput};
      header.blocks = blocks_of(header).all() & (random() % 2 == 0 ? ~0U : random());
      payload.resize(payload_bytes(header));
      randomize(payload, random);
      seal(header, payload.data());
      std::ranges::copy(std::as_bytes(std::span(&header, 1)), std::back_inserter(wire));
      wire.insert(wire.end(), payload.begin(), payload.end());
    }
    ChunkReader reader(2, chunk_bytes, random() % 20000);
    std::vector<std::pair<ChunkHeader, Bytes>> read;
    for (std::span<const std::byte> rest = wire; read.size() < sent.size();) {
      const bool ready = reader.state() == ChunkReader::State::kReady;
      if (!ready && (rest.empty() || reader.room().empty())) FAIL("the reader is stuck");
      if (ready && random() % 2 == 0) {
        read.emplace_back(reader.header(),
                          Bytes(reader.payload(), reader.payload() + payload_bytes(reader.header())));
        reader.pop();
      } else {
        reader.filled(trickle(rest, reader.room(), random));
      }
    }
    REQUIRE((read == sent));
  }
}

TEST_CASE("no flipped bit in a chunk goes unnoticed, or leaves the reader waiting") {
  Random random(5);
  ChunkHeader header{1, {1, 300}, 300, Form::kInput, 0b1000000101};
  Bytes wire(kHeaderBytes + payload_bytes(header));
  randomize(wire, random);
  seal(header, &wire[kHeaderBytes]);
  std::memcpy(wire.data(), &header, sizeof header);
  const auto state_of = [](const Bytes& bytes) {
    ChunkReader reader(1, 1024, 0);
    std::ranges::copy(bytes, reader.room().begin());
    reader.filled(bytes.size());
    return reader.state();
  };
  REQUIRE(state_of(wire) == ChunkReader::State::kReady);
  for (size_t bit = 0; bit < 8 * wire.size(); ++bit) {
    Bytes damaged = wire;
    damaged[bit / 8] ^= std::byte{1} << bit % 8;
    REQUIRE(state_of(damaged) == ChunkReader::State::kDamaged);
  }
}

TEST_CASE("a header that could lead a reader astray is malformed") {
  const ChunkHeader good{1, {1, 100, 1, Kind::kReduce, Dtype::kFloat32}, 400, Form::kInput, 1};
  REQUIRE(is_well_formed(good, 2, 400));
  const std::vector<void (*)(ChunkHeader&)> spoilers = {
      [](ChunkHeader& h) { h.bytes = 404; },
      [](ChunkHeader& h) { h.bytes = 399; },
      [](ChunkHeader& h) { h.blocks = 1U << 13; },
      [](ChunkHeader& h) { h.form = Form::kNone; },
      [](ChunkHeader& h) { h.form = Form{5}; },
      [](ChunkHeader& h) { h.call.root = 2; },
      [](ChunkHeader& h) { h.call.kind = Kind{6}; },
      [](ChunkHeader& h) { h.call.dtype = Dtype{12}; },
      [](ChunkHeader& h) { h.call.wire = Wire{4}; },
      [](ChunkHeader& h) { h.call.wire = Wire::kInt8; },  // 400 bytes are not whole groups
      [](ChunkHeader& h) { h.call = {.dtype = Dtype::kInt8, .wire = Wire::kFp16}; },
      [](ChunkHeader& h) { h.call = {.dtype = Dtype::kFloat32, .wire = Wire::kFp16, .op = Op::kMax}; },
      [](ChunkHeader& h) { h.call.op = Op{5}; },
      [](ChunkHeader& h) { h = {.bytes = kMaxText + 1, .form = Form::kFault}; },
  };
  for (size_t i = 0; i < spoilers.size(); ++i) {
    ChunkHeader header = good;
    spoilers[i](header);
    CAPTURE(i);
    CHECK_FALSE(is_well_formed(header, 2, 400));
  }
}

TEST_CASE("a mask names exactly the blocks with a set bit, and its runs cover the chunk") {
  Random random(4);
  for (int run = 0; run < 2000; ++run) {
    const WireFormat format = run % 2 == 0 ? WireFormat{} : WireFormat{Wire::kInt8, Dtype::kFloat32};
    Bytes chunk(format.bytes_for(1 + random() % 5000));
    const Blocks blocks(format, chunk.size());
    const size_t block = blocks.block_bytes();
    REQUIRE((block % format.group_bytes() == 0 && 32 * block >= chunk.size()));
    uint32_t mask = 0;
    for (size_t marks = random() % 40; marks > 0; --marks) {
      const size_t at = random() % chunk.size();
      chunk[at] = std::byte{0x80};
      mask |= 1U << at / block;
    }
    REQUIRE(blocks.nonzero(chunk.data()) == mask);

    std::vector<bool> present;
    blocks.for_each_run(edges_of(mask), [&](uint32_t bit, size_t offset, size_t bytes) {
      present.resize(offset);
      present.resize(offset + bytes, (mask & bit) != 0);
    });
    std::vector<bool> expected(chunk.size());
    for (size_t at = 0; at < chunk.size(); ++at) expected[at] = (mask >> at / block & 1) != 0;
    REQUIRE((present == expected));
    REQUIRE(blocks.packed_bytes(mask) ==
            static_cast<size_t>(std::count(expected.begin(), expected.end(), true)));
  }
}
