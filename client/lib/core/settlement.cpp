#include "client/lib/core/settlement.hpp"

#include <algorithm>

#include "common/base/text.hpp"

namespace allsum::client {

using proto::Failure;
using proto::Ranks;
using proto::Status;

void leave_out(const Ranks& ranks, proto::Report& report) {
  if (ranks.empty()) return;
  for (Ranks* list : {&report.behind, &report.absent, &report.closed, &report.silent, &report.unreachable,
                      &report.stalled, &report.left})
    *list = without(*list, ranks);
}

Failure given_up(const CoreSettings& settings) {
  return {.status = Status::kPeerLost,
          .text = cat("the other ranks have given rank ", settings.labels.of(settings.rank), " up"),
          .ranks = {settings.rank}};
}

Failure excluded(const Ranks& ranks, const CoreSettings& settings) {
  return {.status = Status::kPeerLost,
          .text = "the program has excluded " + settings.labels.format(ranks),
          .ranks = ranks};
}

std::optional<Failure> objection_to(const proto::View& view, const CoreSettings& settings) {
  if (view.departed.contains(settings.rank)) return given_up(settings);
  if (view.has_quorum(settings.world_size)) return std::nullopt;
  const Ranks elsewhere = without(view.departed, view.ended);
  return Failure{.status = Status::kPeerLost,
                 .text = cat("this side cannot go on, since ", settings.labels.format(elsewhere),
                             " may do so without it"),
                 .ranks = elsewhere};
}

void Settlement::note_cause(const proto::Cause& cause, const Ranks& departed) {
  if (!cause_.text.empty()) return;
  cause_ = {printable(cause.text), cause.ranks, cause.is_close};
  if (cause_.text.empty()) cause_ = {"lost " + settings_.labels.format(departed), departed};
}

Failure Settlement::failure() const {
  return {
      .status = Status::kPeerLost, .text = cause_.text, .ranks = cause_.ranks, .is_close = cause_.is_close};
}

Failure Settlement::failure_after(const Failure& why) const {
  if (cause_.text.empty() || is_local(why.status) || why.text.starts_with(cause_.text)) return why;
  Failure both = failure();
  both.text += "; " + why.text;
  if (why.status == Status::kPeerLost) both.ranks = union_of(both.ranks, why.ranks);
  return both;
}

bool Settlement::is_legal(const proto::View& view) const {
  return without(view.ended, view.departed).empty() &&
         (view.departed.empty() || view.departed.back() < settings_.world_size);
}

void Settlement::count_ended(proto::View& view) const {
  if (view.has_quorum(settings_.world_size)) return;
  const Ranks ended = diagnosis_.reported(&proto::Report::ended);
  view.ended = union_of(view.ended, without(view.departed, without(view.departed, ended)));
}

std::optional<Failure> Settlement::check_pool(Time now) {
  const auto is_heard = [](const ReducerPeer& peer) { return peer.report.has_value(); };
  if (view_.departed.empty()) return std::nullopt;
  if (!pool_heard_at_ || std::ranges::any_of(diagnosis_.peers, is_heard)) pool_heard_at_ = now;
  if (now - *pool_heard_at_ <= settings_.silence) return std::nullopt;
  return Failure{.status = Status::kPeerLost,
                 .text = "no reducer is left through which the others could settle"};
}

}  // namespace allsum::client
