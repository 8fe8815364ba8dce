#include "comm/header.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace tare::comm {
namespace {

static_assert(sizeof(Header) == 72, "a header has no padding, and is the same everywhere");

std::string describe(const Header::Terms& terms) {
  if (terms.operation == Operation::kBarrier) return "barrier";
  std::string text = fmt::format(
      "{} of {} {} values with codec {}", name_of(terms.operation),
      terms.is_uneven && terms.count == 0 ? "uneven shares of" : std::to_string(terms.count),
      name_of(terms.dtype),
      std::string_view(terms.codec.data(), strnlen(terms.codec.data(), terms.codec.size())));
  if (terms.operation == Operation::kBroadcast || terms.operation == Operation::kSend) {
    text += fmt::format(", from rank {}", terms.root);
  }
  if (terms.recipe != Recipe::kAuto) text += fmt::format(", recipe {}", name_of(terms.recipe));
  if (terms.scale != 1) text += fmt::format(", scale {}", terms.scale);
  if (terms.shares_hash != 0) text += fmt::format(", counts with hash {:08x}", terms.shares_hash);
  return text;
}

}  // namespace

std::string_view name_of(Operation operation) {
  constexpr std::array kNames = {"all_reduce", "reduce_scatter", "all_gather", "all_to_all",
                                 "broadcast",  "send",           "receive",    "barrier"};
  return kNames.at(static_cast<size_t>(operation));
}

std::string_view name_of(Recipe recipe) {
  constexpr std::array kNames = {"auto", "one-shot", "two-shot", "two-level", "native"};
  return kNames.at(static_cast<size_t>(recipe));
}

void require_agreement(std::span<const Header> headers, std::span<const int> ranks) {
  const auto rank_of = [&](auto header) { return ranks[header - headers.begin()]; };
  const auto unlike = [&](const Header& model) {
    return std::ranges::find_if(headers, [&](const Header& h) { return h.terms != model.terms; });
  };
  if (const auto bad = std::ranges::find(headers, 1, &Header::refusing); bad != headers.end()) {
    throw Disagreement(fmt::format("rank {} called {} with wrong arguments", rank_of(bad),
                                   name_of(bad->terms.operation)));
  }
  if (unlike(headers[0]) != headers.end()) {
    const auto usual = std::ranges::max_element(headers, {}, [&](const Header& header) {
      return std::ranges::count(headers, header.terms, &Header::terms);
    });
    const auto odd = unlike(*usual);
    throw Disagreement(fmt::format("ranks disagree: rank {} is in {}, but rank {} is in {}",
                                   rank_of(odd), describe(odd->terms), rank_of(usual),
                                   describe(usual->terms)));
  }
  uint32_t balance = 0;
  for (const Header& header : headers) balance += header.balance;
  if (balance != 0) {
    throw Disagreement(
        "ranks disagree: in all_to_all, one sends another more or fewer values than that expects");
  }
}

}  // namespace tare::comm
