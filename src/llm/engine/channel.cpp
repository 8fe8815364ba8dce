#include "llm/engine/channel.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <utility>
#include <vector>

#include "core/error.h"
#include "tare/notifier.h"

namespace tare {
namespace {

/// Unique across engines, since they may share a notifier.
uint64_t next_id() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

template <class T>
void move_all(std::vector<T>& from, std::vector<T>& to) {
  std::ranges::move(from, std::back_inserter(to));
  from.clear();
}

}  // namespace

Channel::Channel(const Request& request, std::shared_ptr<const Terms> terms,
                 std::shared_ptr<Inbox> inbox)
    : id_(next_id()),
      terms_(std::move(terms)),
      inbox_(std::move(inbox)),
      notifier_(request.notifier),
      // The caller of a masked request has to see each token before there can be another.
      notify_period_(request.masked ? 0 : request.notify_seconds),
      answered_(request.max_tokens != 0),
      masked_(request.masked),
      open_(request.open_prompt),
      prompt_length_(static_cast<int>(request.prompt.size())) {}

void Channel::deliver(Output& pending) {
  const bool is_last = pending.finish_reason != FinishReason::kNone;
  if (!is_last && pending.tokens.empty() && pending.prompt_logprobs.empty()) return;
  bool had_pending = false;
  bool notifies = false;
  {
    const std::scoped_lock lock(mutex_);
    move_all(pending.tokens, unread_.tokens);
    move_all(pending.logprobs, unread_.logprobs);
    move_all(pending.prompt_logprobs, unread_.prompt_logprobs);
    move_all(pending.embedding, unread_.embedding);
    unread_.finish_reason = pending.finish_reason;
    unread_.error = pending.error;
    unread_.error_kind = pending.error_kind;
    unread_.usage = pending.usage;
    had_pending = std::exchange(has_pending_, true);
    notifies = notifier_ && is_due() && !std::exchange(notified_, true);
  }
  if (is_last) on_finish_.notify_all();
  if (!had_pending) on_pending_.notify_all();
  if (notifies) notifier_->post(id_);
}

Output Channel::next() {
  std::unique_lock lock(mutex_);
  on_pending_.wait(lock, [&] { return has_pending_; });
  return take();
}

std::optional<Output> Channel::next(std::chrono::duration<double> timeout) {
  // A longer wait would overflow the clock.
  constexpr std::chrono::duration<double> kLongest = std::chrono::years(10);
  std::unique_lock lock(mutex_);
  if (timeout.count() > 0) {
    on_pending_.wait_for(lock, std::min(timeout, kLongest), [&] { return has_pending_; });
  }
  if (!has_pending_) return std::nullopt;
  return take();
}

Output Channel::wait() {
  std::unique_lock lock(mutex_);
  on_finish_.wait(lock, [&] { return finished(); });
  if (unread_.finish_reason == FinishReason::kFailed)
    throw Error(unread_.error, unread_.error_kind);
  return take();
}

void Channel::cancel() {
  const std::scoped_lock lock(mutex_);
  if (finished()) return;
  inbox_->post({id_, [](Sequence& sequence) { sequence.finish(FinishReason::kCancelled); }});
}

void Channel::append(std::span<const Token> tokens) {
  const std::scoped_lock lock(mutex_);
  if (!open_) fail("cannot append to a prompt that is not open");
  check_prompt(tokens, prompt_length_, answered_, *terms_);
  inbox_->post({id_, [more = std::vector(tokens.begin(), tokens.end())](Sequence& sequence) {
                  sequence.append(more);
                }});
  prompt_length_ += static_cast<int>(tokens.size());
}

void Channel::close_prompt() {
  const std::scoped_lock lock(mutex_);
  if (!open_) fail("cannot close a prompt that is not open");
  if (prompt_length_ == 0) fail("the prompt is empty");
  inbox_->post({id_, &Sequence::close_prompt});
  open_ = false;
}

void Channel::supply_mask(std::span<const uint32_t> words) {
  std::vector<uint32_t> mask((terms_->vocabulary + 31) / 32);
  std::ranges::copy(words.first(std::min(words.size(), mask.size())), mask.begin());

  const std::scoped_lock lock(mutex_);
  if (!masked_) fail("cannot give a mask to a request that was not submitted as masked");
  if (finished()) return;
  if (masks_ > unread_.usage.generated_tokens) fail("the next token has a mask already");
  inbox_->post({id_, [mask = std::move(mask)](Sequence& sequence) mutable {
                  sequence.set_mask(std::move(mask));
                }});
  ++masks_;
}

bool Channel::is_due() {
  if (notify_period_ < std::chrono::microseconds(1) || finished()) return true;
  const auto period = static_cast<int64_t>(Inbox::Clock::now().time_since_epoch() / notify_period_);
  return std::exchange(last_period_, period) != period || unread_.usage.generated_tokens == 1;
}

Output Channel::take() {
  notified_ = false;
  has_pending_ = finished();
  return std::exchange(unread_, {.finish_reason = unread_.finish_reason,
                                 .error = unread_.error,
                                 .error_kind = unread_.error_kind,
                                 .usage = unread_.usage});
}

}  // namespace tare
