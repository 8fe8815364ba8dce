#include "tare/temporal.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "core/error.h"
#include "tare/paths.h"

namespace tare {

/// Until the plan's nodes have all been met, the row of update u is written as ~u.
class EventHistory::Planner {
 public:
  Planner(EventHistory& history, const Events& events)
      : history_(history), before_(history.before_), events_(events) {
    plan_.seeds.resize(2 * events.times.size() + events.others.size());
  }

  void embed(int64_t begin, int64_t end) {
    const int64_t count = std::ssize(events_.times);
    const int64_t first_seed = before_.seeds + std::ssize(plan_.seed_rows);
    for (int64_t list = 0; list * count < std::ssize(plan_.seeds); ++list) {
      const auto ids = list == 0   ? events_.sources
                       : list == 1 ? events_.targets
                                   : events_.others.subspan((list - 2) * count);
      for (int64_t event = begin; event < end; ++event) {
        if (history_.nodes_[ids[event]].seed < first_seed) add_seed(ids[event]);
        plan_.seeds[list * count + event] = history_.nodes_[ids[event]].seed - before_.seeds;
      }
    }
  }

  void update(int64_t begin, int64_t end) {
    const int64_t first_event = history_.events_ + begin;
    TemporalPlan::Indices told;
    const auto meet = [&](int64_t id, int64_t other, int64_t event) {
      if (last_contact(id).event < first_event) told.push_back(id);
      ++history_.nodes_[id].contacts;
      last_contact(id) = {other, history_.events_ + event, events_.times[event]};
    };
    for (int64_t event = begin; event < end; ++event) {
      meet(events_.sources[event], events_.targets[event], event);
      meet(events_.targets[event], events_.sources[event], event);
    }
    for (const int64_t id : told) {
      Node& node = history_.nodes_[id];
      node.elapsed = last_contact(id).time - node.time;
      node.time = last_contact(id).time;
      history_.describe_latest(id, plan_.updates);
      plan_.updates.others.back() = row_of(plan_.updates.others.back());
      plan_.updated.push_back(row_of(id));
    }
    for (size_t i = 0; i < told.size(); ++i)
      history_.nodes_[told[i]].update = before_.updates + plan_.step_starts.back() + i;
    plan_.step_starts.push_back(std::ssize(plan_.updated));
  }

  TemporalPlan finish() {
    for (const int64_t id : plan_.nodes) plan_.final_rows.push_back(row_of(id));
    for (auto* rows : {&plan_.updated, &plan_.updates.others, &plan_.final_rows, &plan_.seed_rows,
                       &plan_.pair_rows}) {
      for (int64_t& row : *rows) row = row < 0 ? std::ssize(plan_.nodes) + ~row : row;
    }
    history_.before_ = {
        before_.places + std::ssize(plan_.nodes), before_.seeds + std::ssize(plan_.seed_rows),
        before_.updates + std::ssize(plan_.updated), before_.pairs + std::ssize(plan_.pair_rows)};
    return std::move(plan_);
  }

 private:
  std::span<Contact> ring_of(int64_t id) {
    return std::span(history_.contacts_).subspan(id * history_.neighbours_, history_.neighbours_);
  }

  Contact& last_contact(int64_t id) {
    return ring_of(
        id)[(history_.nodes_[id].contacts + history_.neighbours_ - 1) % history_.neighbours_];
  }

  /// Of its present state.
  int64_t row_of(int64_t id) {
    Node& node = history_.nodes_[id];
    if (node.place < before_.places) {
      node.place = before_.places + std::ssize(plan_.nodes);
      plan_.nodes.push_back(id);
      history_.describe_latest(id, plan_.latest);
    }
    return node.update < before_.updates ? node.place - before_.places
                                         : ~(node.update - before_.updates);
  }

  void add_seed(int64_t id) {
    history_.nodes_[id].seed = before_.seeds + std::ssize(plan_.seed_rows);
    plan_.seed_rows.push_back(row_of(id));
    for (Contact& contact : ring_of(id)) {
      if (contact.event < 0) break;
      const int64_t row = row_of(contact.other);
      if (contact.pair < before_.pairs || plan_.pair_rows[contact.pair - before_.pairs] != row) {
        contact.pair = before_.pairs + std::ssize(plan_.pair_rows);
        const auto [age, is_new] =
            ages_.try_emplace(history_.nodes_[contact.other].time - contact.time, ages_.size());
        if (is_new) plan_.ages.push_back(age->first);
        plan_.pair_rows.push_back(row);
        plan_.pair_events.push_back(contact.event);
        plan_.pair_ages.push_back(age->second);
      }
      plan_.columns.push_back(contact.pair - before_.pairs);
    }
    plan_.starts.push_back(std::ssize(plan_.columns));
  }

  EventHistory& history_;
  Counts before_;
  const Events& events_;
  TemporalPlan plan_;
  std::unordered_map<double, int64_t> ages_;
};

EventHistory::EventHistory(int64_t nodes, int neighbours)
    : neighbours_(neighbours), now_(-INFINITY) {
  if (nodes < 1 || neighbours < 1 || neighbours > 4096) {
    fail("a history has {} nodes of {} neighbours; expected at least 1 of 1 to 4096", nodes,
         neighbours);
  }
  require_host_memory("the history",
                      static_cast<double>(nodes) *
                          static_cast<double>(sizeof(Node) + neighbours * sizeof(Contact)));
  nodes_.resize(nodes);
  contacts_.resize(nodes * neighbours);
}

void EventHistory::describe_latest(int64_t node, TemporalPlan::Messages& into) const {
  const Contact& last =
      contacts_[node * neighbours_ + (nodes_[node].contacts + neighbours_ - 1) % neighbours_];
  into.others.push_back(last.other);
  into.events.push_back(last.event);
  into.elapsed.push_back(nodes_[node].elapsed);
}

TemporalPlan::Messages EventHistory::latest() const {
  TemporalPlan::Messages all;
  for (int64_t node = 0; node < std::ssize(nodes_); ++node) describe_latest(node, all);
  return all;
}

void EventHistory::check(const Events& events) const {
  const int64_t count = std::ssize(events.times);
  if (std::ssize(events.sources) != count || std::ssize(events.targets) != count ||
      (!events.others.empty() && (count == 0 || std::ssize(events.others) % count != 0))) {
    fail("{} times have {} sources, {} targets and {} other nodes", count, events.sources.size(),
         events.targets.size(), events.others.size());
  }
  for (const auto ids : {events.sources, events.targets, events.others}) {
    const auto outside =
        std::ranges::find_if(ids, [&](int64_t id) { return id < 0 || id >= std::ssize(nodes_); });
    if (outside != ids.end())
      fail("event {} names node {}; expected 0 to {}", (outside - ids.begin()) % count, *outside,
           nodes_.size() - 1);
  }
  double now = now_;
  for (int64_t event = 0; event < count; now = events.times[event++]) {
    if (!std::isfinite(events.times[event]) || events.times[event] < now) {
      fail("event {} is at time {}, after one at {}; sort the events by time", event,
           events.times[event], now);
    }
  }
}

TemporalPlan EventHistory::advance(const Events& events, int64_t step_size) {
  check(events);
  if (step_size < 1) fail("a step has {} events; expected at least 1", step_size);
  const int64_t count = std::ssize(events.times);
  Planner planner(*this, events);
  for (int64_t begin = 0, end = 0; begin < count; begin = end) {
    end = begin + std::min(step_size, count - begin);
    planner.embed(begin, end);
    planner.update(begin, end);
  }
  events_ += count;
  if (count > 0) now_ = events.times.back();
  return planner.finish();
}

}  // namespace tare
