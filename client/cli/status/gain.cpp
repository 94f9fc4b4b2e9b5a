#include "client/cli/status/gain.hpp"

#include <fmt/core.h>

#include "common/base/text.hpp"

namespace allsum::cli {
namespace {

using proto::Pace;

struct PaceWords {
  const char* name;
  const char* text;  // may name the reducer
  bool fills_links;
};

constexpr std::array<PaceWords, proto::kPaces> kPaceWords = {{
    {"links", "the workers' links", true},
    {"pool", "the pool", true},
    {"links_or_pool", "the workers' links or the pool", false},
    {"reducer", "reducer {}", false},
    {"reducer_cpu", "the CPU of reducer {}", false},
    {"worker_cpu", "the workers' CPU", false},
    {"latency", "the waits for small calls' answers", false},
}};

const PaceWords& words_for(Pace pace) { return kPaceWords[static_cast<size_t>(pace)]; }

// Waiting for a rank sets the pace once it takes this share of the time in calls.
constexpr double kLeastLateShare = 1.0 / 3;

std::string show_rate(double bytes_per_second) {
  const double megabits = bytes_per_second * 8e-6;
  return megabits < 999.5 ? fmt::format("{:.3g} Mbit/s", megabits)
                          : fmt::format("{:.1f} Gbit/s", megabits / 1e3);
}

}  // namespace

const char* Gain::pace_name() const { return has_straggler ? "straggler" : words_for(pace).name; }

proto::Usage usage_of_host(std::span<const proto::Usage> processes) {
  proto::Usage host;
  for (const proto::Usage& process : processes) {
    const uint64_t moving_us = std::max(host.moving_us, process.moving_us);
    const uint64_t late_us = std::max(host.late_us, process.late_us);
    host.add(process);
    host.moving_us = moving_us;
    host.late_us = late_us;
  }
  return host;
}

std::optional<Gain> estimate_gain(const proto::Usage& of_hosts) {
  if (of_hosts.bytes == 0 || of_hosts.moving_us == 0) return std::nullopt;
  const auto moving = static_cast<double>(of_hosts.moving_us);
  const auto late = static_cast<double>(of_hosts.late_us);
  Gain gain{.bytes_per_second = 1e6 * static_cast<double>(of_hosts.bytes) / (moving + late),
            .pace = of_hosts.pace(),
            .has_straggler = late > kLeastLateShare * (moving + late),
            .is_upper_bound = !words_for(of_hosts.pace()).fills_links};
  if (gain.pace == Pace::kReducer || gain.pace == Pace::kReducersCpu)
    gain.reducer = printable(of_hosts.reducer_name());
  if (of_hosts.ring_bytes == 0 || of_hosts.link_bytes == 0 || gain.pace == Pace::kFirstAnswers) return gain;
  // A ring would wait for a late rank just as long.
  const double ring =
      moving * static_cast<double>(of_hosts.ring_bytes) / static_cast<double>(of_hosts.link_bytes);
  gain.over_ring = (ring + late) / (moving + late);
  return gain;
}

std::string describe(const Gain& gain) {
  const std::string pace =
      gain.has_straggler ? "a straggler" : fmt::format(fmt::runtime(words_for(gain.pace).text), gain.reducer);
  const std::string text = cat("calls reached ", show_rate(gain.bytes_per_second), ", paced by ", pace, "; ");
  if (!gain.over_ring)
    return cat(text, "no estimate against a ring",
               gain.pace == Pace::kFirstAnswers ? "" : ", since the ranks share one host");
  return fmt::format("{}{} {:.2f} times as fast as the best ring on such links (an estimate)", text,
                     gain.is_upper_bound ? "at most" : "about", *gain.over_ring);
}

}  // namespace allsum::cli
