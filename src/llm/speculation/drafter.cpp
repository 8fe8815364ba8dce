#include "llm/speculation/drafter.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/timing.h"

namespace tare {
namespace {

constexpr int kMaxDrafts = 15;  ///< For one sequence in one step.
constexpr double kLeastChance = 0.1;
/// Drafts must promise this much, since neither chances nor times are known exactly.
constexpr double kLeastGain = 1.04;
/// Draft::kNgram always tries one token after a match of this length.
constexpr int kOwedMatch = 2;

}  // namespace

void Drafter::extend(std::span<Chunk> chunks, int room) {
  make_offers(chunks, room);
  for (Offer& offer : offers_) {
    offer.length = offer.chunk->sequence->take_draft_pages(offer.length, pool_);
    if (mode_ != Draft::kSelf) draft_from_text(offer);
  }
  if (mode_ == Draft::kSelf) draft_from_model();
  for (Offer& offer : offers_) {
    offer.chunk->tokens = offer.chunk->sequence->with_drafts();
    offer.length = static_cast<int>(offer.chunk->tokens.size()) - 1;
    rows_ += offer.length;
  }
}

bool Drafter::wants_to_draft(std::span<Chunk> chunks, int room) {
  if (mode_ == Draft::kSelf) return true;
  make_offers(chunks, room);
  return std::ranges::any_of(offers_, [](const Offer& offer) { return offer.length > 0; });
}

void Drafter::observe(std::optional<double> seconds) {
  if (rows_ > 0 && seconds) times_.record(rows_, *seconds);
  if (mode_ != Draft::kSelf) return;
  for (const Offer& offer : offers_) {
    const int hits = offer.chunk->sequence->pending().usage.accepted_tokens - offer.accepted_before;
    for (int i = 0; i < std::min(hits + 1, offer.length); ++i) {
      offer.track->acceptance.record(0, i < hits);
    }
  }
}

void Drafter::catch_up(Track& track, Sequence& sequence) {
  const auto text = sequence.tokens();
  for (NgramIndex& index = track.index; index.size() < std::ssize(text); index.add_next(text)) {
    const auto [next, length] = index.match();
    if (length > 0 && index.size() >= sequence.pending().usage.prompt_tokens) {
      track.acceptance.record(length, text[next] == text[index.size()]);
    }
  }
}

void Drafter::make_offers(std::span<Chunk> chunks, int room) {
  rows_ = 0;
  offers_.clear();
  candidates_.clear();
  const auto only_decodes = [](const Chunk& chunk) { return chunk.sequence->is_decoding(); };
  if (mode_ == Draft::kNone || !std::ranges::all_of(chunks, only_decodes)) return;

  rows_ = static_cast<int>(chunks.size());
  for (Chunk& chunk : chunks) {
    Sequence& sequence = *chunk.sequence;
    if (sequence.draft_room() == 0) continue;
    Track& track = tracks_[sequence.id()];
    if (mode_ != Draft::kSelf) catch_up(track, sequence);
    offers_.push_back({&chunk, &track, sequence.pending().usage.accepted_tokens});
  }
  for (Offer& offer : offers_) add_candidates(offer);
  choose_lengths(room);
}

void Drafter::add_candidates(Offer& offer) {
  const bool is_self = mode_ == Draft::kSelf;
  const int matched = offer.track->index.match().length;
  if (!is_self && matched == 0) return;
  const bool owes_one = is_self || (mode_ == Draft::kNgram && matched >= kOwedMatch);
  const int most = pool_.states().is_needed() ? kMaxTentative : kMaxDrafts;
  double chance = 1;
  for (int i = 0; i < std::min(most, offer.chunk->sequence->draft_room()); ++i) {
    chance *= offer.track->acceptance.chance(is_self ? 0 : matched + i);
    const bool is_owed = owes_one && i == 0;
    if (chance < kLeastChance && !is_owed) break;
    candidates_.push_back({&offer, chance, is_owed});
  }
}

void Drafter::choose_lengths(int room) {
  // An offer's chances fall, so any first few candidates are the first few drafts of some offers.
  std::ranges::stable_sort(candidates_, std::greater(), [](const Candidate& candidate) {
    return std::pair(candidate.is_owed, candidate.chance);
  });
  const int most = std::min(room, static_cast<int>(candidates_.size()));
  const int owed =
      std::min(most, static_cast<int>(std::ranges::count(candidates_, true, &Candidate::is_owed)));
  const std::vector<double> seconds = times_.from(rows_ + owed, most - owed);

  int best = owed;
  double best_rate = 0;
  double tokens = rows_;
  int longest = 0;
  for (int count = 0; count < owed + std::ssize(seconds); ++count) {
    if (count > 0) {
      tokens += candidates_[count - 1].chance;
      longest = std::max(longest, ++candidates_[count - 1].offer->length);
    }
    if (count < owed) continue;
    const double rate = tokens / (seconds[count - owed] + longest * draft_seconds_);
    if (rate <= best_rate) continue;
    best = count;
    best_rate = count == owed ? rate * kLeastGain : rate;
  }
  for (Offer& offer : offers_) offer.length = 0;
  for (const Candidate& candidate : std::span(candidates_).first(best)) ++candidate.offer->length;
}

void Drafter::draft_from_text(const Offer& offer) {
  Sequence& sequence = *offer.chunk->sequence;
  const int next = offer.track->index.match().next;
  // A match that runs into the end of the text repeats itself.
  const int period = offer.track->index.size() - next;
  for (int i = 0; i < offer.length; ++i) {
    if (!sequence.add_draft(sequence.tokens()[next + i % period])) return;
  }
}

void Drafter::draft_from_model() {
  std::vector<Sequence*> sequences;
  std::vector<Segment> segments;
  std::vector<SamplingParams> sampling(offers_.size());
  for (int round = 0;; ++round) {
    sequences.clear();
    segments.clear();
    for (const Offer& offer : offers_) {
      Sequence& sequence = *offer.chunk->sequence;
      const auto tokens = sequence.with_drafts();
      if (round >= offer.length || std::ssize(tokens) <= round) continue;
      const int position = sequence.computed() + round;
      // The parameters are those that will check the draft, noise included.
      const SamplingParams& params = sampling[segments.size()] = sequence.draw_after(position);
      Segment& segment = segments.emplace_back(sequence.segment(tokens.last(1), position));
      segment.sampling = {&params, 1};
      segment.state = sequence.state_for_draft(position, pool_);
      sampling[sequences.size()].alternatives = -1;
      sequences.push_back(&sequence);
    }
    if (segments.empty()) return;

    std::span<const SampledToken> sampled;
    const double seconds = seconds_of([&] { sampled = stepper_.draft(segments); });
    draft_seconds_ = draft_seconds_ == 0
                         ? seconds
                         : (3 * draft_seconds_ + std::min(seconds, 2 * draft_seconds_)) / 4;
    for (size_t i = 0; i < sampled.size(); ++i) sequences[i]->add_draft(sampled[i].token);
  }
}

}  // namespace tare
