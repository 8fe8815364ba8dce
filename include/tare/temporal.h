// What a temporal graph network needs of a stream of events, with each distinct input named once.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tare/error.h"

namespace tare {

/// Events between two nodes each, in the order of their times.
struct Events {
  std::span<const std::int64_t> sources;
  std::span<const std::int64_t> targets;
  std::span<const double> times;
  /// Further nodes to embed along with each event, such as negative samples: [any, events].
  std::span<const std::int64_t> others;
};

/// The work of some steps. A step embeds its events' nodes from the events of earlier steps alone,
/// and then gives each of those nodes a new state, from the last event that it had in the step.
///
/// States are rows of one table, after APERTURE: first those that `nodes` had at the start, and
/// then one for each update. Only the updates need to be computed step by step.
struct TemporalPlan {
  using Indices = std::vector<std::int64_t>;

  /// Each tells one node of an event. Events are numbered from the start of the history.
  struct Messages {
    Indices others;               ///< The event's other node.
    Indices events;               ///< Or -1, if there is none.
    std::vector<double> elapsed;  ///< Since the node's state before.
  };

  Indices nodes;
  /// The messages that made those first states. Training computes them again, for their gradients.
  Messages latest;

  Indices step_starts = {0};  ///< Of each step's updates, and their end.
  Indices updated;            ///< The row that each update begins from.
  Messages updates;           ///< Its `others` are rows too.
  Indices final_rows;         ///< Of each of `nodes`.

  /// A seed is a distinct node of a step. It attends to its recent events, as a matrix of
  /// compressed rows whose columns are the distinct pairs of a neighbour's state and an event,
  /// after PULSE.
  Indices seed_rows;
  Indices seeds;  ///< Of each source, then each target, and then each of the others.
  Indices starts = {0};
  Indices columns;
  Indices pair_rows;
  Indices pair_events;
  Indices pair_ages;         ///< Indices of `ages`,
  std::vector<double> ages;  ///< which are the distinct times from an event to a neighbour's state.
};

/// Each node's most recent events. Its size does not grow with the stream.
class TARE_API EventHistory {
 public:
  /// `neighbours`, at most 4,096, is how many events a node attends to.
  EventHistory(std::int64_t nodes, int neighbours);

  /// Throws if a node does not exist, or if an event is earlier than the one before it.
  void check(const Events& events) const;
  /// Checks the events, plans steps of `step_size` of them, and takes them into the history.
  TemporalPlan advance(const Events& events, std::int64_t step_size);
  /// The last message of every node.
  [[nodiscard]] TemporalPlan::Messages latest() const;
  [[nodiscard]] std::int64_t events() const { return events_; }

 private:
  class Planner;

  struct Node {
    std::int64_t contacts = 0;  ///< So far. The next one goes into the ring at this place.
    double time = 0;            ///< Of its state.
    double elapsed = 0;
    // These three count from the start of the history, so a value from an earlier plan or step is
    // known by being too low, and nothing needs clearing.
    std::int64_t place = -1;  ///< Among the plan's nodes.
    std::int64_t seed = -1;
    std::int64_t update = -1;  ///< The latest.
  };

  struct Contact {
    std::int64_t other = 0;
    std::int64_t event = -1;
    double time = 0;
    std::int64_t pair = -1;  ///< The last that was made of it. It too counts from the start.
  };

  struct Counts {
    std::int64_t places = 0;
    std::int64_t seeds = 0;
    std::int64_t updates = 0;
    std::int64_t pairs = 0;
  };

  void describe_latest(std::int64_t node, TemporalPlan::Messages& into) const;

  int neighbours_;
  std::vector<Node> nodes_;
  std::vector<Contact> contacts_;  ///< A ring for each node.
  std::int64_t events_ = 0;
  double now_;
  Counts before_;  ///< In all earlier plans.
};

}  // namespace tare
