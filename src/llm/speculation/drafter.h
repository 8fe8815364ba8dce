// Drafts the next tokens of a step's sequences, as far ahead as is expected to pay.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "llm/runtime/stepper.h"
#include "llm/scheduler/scheduler.h"
#include "llm/speculation/acceptance.h"
#include "llm/speculation/ngram_index.h"
#include "llm/speculation/step_times.h"
#include "tare/engine.h"

namespace tare {

/// It decides only how fast an answer comes: Sequence keeps a draft if it is the model's own pick.
class Drafter {
 public:
  Drafter(Draft mode, Stepper& stepper, PagePool& pool)
      : mode_(mode), stepper_(stepper), pool_(pool) {}

  /// Lengthens the chunks by at most `room` drafts in all, if the step does nothing but decode.
  void extend(std::span<Chunk> chunks, int room);
  /// Whether drafts look worth waiting for the tokens of a step of decoding that has none.
  bool wants_to_draft(std::span<Chunk> chunks, int room);
  /// Learns from that step, once its sequences have advanced. It has no time of its own if it held
  /// other chunks too.
  void observe(std::optional<double> seconds);
  void forget(const Sequence& sequence) { tracks_.erase(sequence.id()); }

 private:
  /// What is known of one sequence.
  struct Track {
    NgramIndex index;
    Acceptance acceptance;
  };

  /// A sequence that may have drafts in this step.
  struct Offer {
    Chunk* chunk;
    Track* track;
    int accepted_before;
    int length = 0;
  };

  /// One more draft for an offer.
  struct Candidate {
    Offer* offer;
    double chance;  ///< That it is accepted, and so all before it are.
    bool is_owed;   ///< Whether it is made even if it does not pay.
  };

  /// Indexes the new tokens, and notes for each generated one whether it would have been guessed.
  /// So acceptance is measured even while nothing is drafted.
  static void catch_up(Track& track, Sequence& sequence);
  /// Fills `offers_`, and sets their lengths.
  void make_offers(std::span<Chunk> chunks, int room);
  void add_candidates(Offer& offer);
  /// Sets the offers' lengths for the most tokens a second.
  void choose_lengths(int room);
  void draft_from_text(const Offer& offer);
  void draft_from_model();

  Draft mode_;
  Stepper& stepper_;
  PagePool& pool_;
  std::unordered_map<uint64_t, Track> tracks_;
  StepTimes times_;
  double draft_seconds_ = 0;  ///< Of one step of the low-precision model.

  // Of the present step.
  int rows_ = 0;  ///< Zero if it is not one to draft in.
  std::vector<Offer> offers_;
  std::vector<Candidate> candidates_;
};

}  // namespace tare
