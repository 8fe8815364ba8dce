#include "tare/generation.h"

#include <utility>

#include "engine/channel.h"

namespace tare {

Generation::Generation(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}

Generation& Generation::operator=(Generation&& other) noexcept {
  const Generation replaced(std::exchange(channel_, std::exchange(other.channel_, nullptr)));
  return *this;
}

Generation::~Generation() {
  if (channel_) channel_->cancel();
}

uint64_t Generation::id() const { return channel_->id(); }

Output Generation::next() { return channel_->next(); }

std::optional<Output> Generation::next(std::chrono::duration<double> timeout) {
  return channel_->next(timeout);
}

std::optional<Output> Generation::poll() { return channel_->next({}); }

Output Generation::wait() { return channel_->wait(); }

void Generation::cancel() { channel_->cancel(); }

void Generation::append(std::span<const Token> tokens) { channel_->append(tokens); }

void Generation::close_prompt() { channel_->close_prompt(); }

void Generation::supply_mask(std::span<const uint32_t> words) { channel_->supply_mask(words); }

}  // namespace tare
