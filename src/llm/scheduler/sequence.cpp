#include "llm/scheduler/sequence.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace tare {
namespace {

Logprobs logprobs_of(const SampledToken& pick, int alternatives) {
  Logprobs logprobs{.chosen = {pick.token, pick.logprob}};
  for (int i = 0; i < alternatives && pick.top_tokens[i] >= 0; ++i) {
    logprobs.alternatives.push_back({pick.top_tokens[i], pick.top_logprobs[i]});
  }
  return logprobs;
}

Error explain_failed(const SampledToken& pick, int position) {
  if (pick.token == SampledToken::kNoneAllowed) {
    return Error(fmt::format("the mask, logit_bias and min_tokens leave no token for position {}",
                             position + 1));
  }
  return Error(fmt::format("the model's logits at position {} are not finite", position),
               ErrorKind::kDevice);
}

}  // namespace

Sequence::Sequence(uint64_t id, Request request, int context, const Setting& setting,
                   const GenerationDefaults& model)
    : id_(id),
      group_(request.group),
      priority_(request.priority),
      adapter_(setting.adapter),
      embedding_width_(setting.embedding_width),
      parts_{request.instruction_tokens, request.pair_start},
      sampler_(request, model),
      salt_(std::move(request.cache_salt)),
      context_(context),
      max_tokens_(std::min(request.max_tokens.value_or(context), context)),
      prompt_alternatives_(request.prompt_logprobs.value_or(-1)),
      alternatives_(request.logprobs.value_or(-1)),
      masked_(request.masked),
      open_(request.open_prompt),
      logits_(setting.logits),
      first_logit_(setting.first_logit),
      scored_(setting.first_logit) {
  append(request.prompt);
  finish_if_only_reading();
}

void Sequence::append(std::span<const Token> tokens) {
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  sampler_.note_given(tokens);
  pending_.usage.prompt_tokens = size();
}

void Sequence::close_prompt() {
  open_ = false;
  started_ = Clock::now();
  finish_if_only_reading();
}

void Sequence::finish(FinishReason reason) {
  if (!finished()) pending_.finish_reason = reason;
}

void Sequence::finish(const Error& failure) {
  if (finished()) return;
  pending_.finish_reason = FinishReason::kFailed;
  pending_.error = failure.what();
  pending_.error_kind = failure.kind();
}

int Sequence::least_chunk() const {
  if (pools()) return size();
  const PlacedImages next = images_in(1);
  return !next.empty() && next[0].is_span ? next[0].end() - computed_ : 1;
}

int Sequence::before_cut_span(int count) const {
  const PlacedImages images = images_in(count);
  const bool cuts =
      !images.empty() && images.back().is_span && images.back().end() > computed_ + count;
  return cuts ? images.back().first - computed_ : count;
}

int Sequence::uncached_backlog(const PagePool& pool) {
  if (pages_.size() > 0) return backlog();
  pool.extend_match(match_, pages_, adoptable());
  return goal() - match_.blocks * kPageTokens;
}

bool Sequence::follows(const Sequence& other) const {
  const int start = other.computed_ / kPageTokens * kPageTokens;
  const int end = start + kPageTokens;
  const auto agree = [&](int from, int to) {
    return std::equal(tokens_.begin() + from, tokens_.begin() + to, other.tokens_.begin() + from);
  };
  return computed_ < end && end <= std::ssize(adoptable().tokens) && end <= other.goal() &&
         pages_.rope_length == other.pages_.rope_length && salt_ == other.salt_ &&
         agree(start, end) && agree(0, start) &&
         std::ranges::equal(images_between(images_, 0, end), images_between(other.images_, 0, end),
                            {}, &PlacedImage::serial, &PlacedImage::serial);
}

bool Sequence::may_grow() const {
  const int answer = std::min(max_tokens_, context_ - pending_.usage.prompt_tokens);
  return open_ || pages_.size() < pages_for(pending_.usage.prompt_tokens + answer - 1);
}

bool Sequence::fit_length(PagePool& pool) {
  const bool kept = pool.fit_length(pages_, size(), pending_.usage.prompt_tokens);
  if (!kept) release_pages(pool);
  return kept;
}

void Sequence::adopt_cached(PagePool& pool) {
  pool.adopt(pages_, adoptable(), tap_ ? tap_->next_block() : PagePool::kNoBlock);
  computed_ = std::max(computed_, pages_.shared * kPageTokens);
  slide_window(pool);
}

int Sequence::open_pages(int count, PagePool& pool) {
  if (tap_ && tap_->pause_at() > computed_) count = std::min(count, tap_->pause_at() - computed_);
  const int end = pool.states().chunk_end(pages_.state, computed_, computed_ + count, landmark());
  return before_cut_span(pool.open(pages_, end) - computed_);
}

StateUse Sequence::state_for(int count, PagePool& pool) {
  const int end = computed_ + count;
  StateUse use = pool.states().use(pages_.state, computed_, end, end - drafts_);
  if (in_prompt() || pool.caches_answers()) {
    pool.states().add_snapshot(pages_.state, computed_, end, landmark(), use);
  }
  return use;
}

void Sequence::release_pages(PagePool& pool) {
  pool.release(pages_);
  computed_ = 0;
}

int Sequence::draft_room() const {
  if (masked_ || !is_decoding()) return 0;
  return std::min(max_tokens_ - pending_.usage.generated_tokens, context_ - size()) - 1;
}

int Sequence::take_draft_pages(int count, PagePool& pool) {
  count = std::min(count, pool.room_after(size()));
  const int most = pages_.size() + pool.available() / pool.layout().tables();
  pool.grow(pages_, std::min(pages_for(size() + count), most));
  return open_pages(1 + std::min(count, pages_.size() * kPageTokens - size()), pool) - 1;
}

bool Sequence::add_draft(Token token) {
  if (token < 0 || sampler_.is_stop(token)) return false;
  tokens_.push_back(token);
  ++drafts_;
  return true;
}

SamplingParams Sequence::draw_after(int position) {
  SamplingParams params =
      sampler_.draw(position + 1, std::span(tokens_).subspan(size(), position + 1 - size()));
  if (masked_) params.mask = mask_.data();
  return params;
}

bool Sequence::prepare_ahead(PagePool& pool) {
  // A snapshot may push out another, which a token that is discarded must not do.
  const bool takes_snapshot = pool.states().is_needed() && (size() + 1) % kPageTokens == 0;
  return draft_room() > 0 && !sampler_.depends_on_tokens() && !takes_snapshot &&
         take_draft_pages(1, pool) == 1;
}

Segment Sequence::run_ahead(const Token& token, SamplingParams& params, PagePool& pool) {
  ahead_ = 1;
  // Any token will do in place of the one that is not known yet.
  params = sampler_.draw(size() + 1, tokens().last(1));
  Segment ahead = segment({&token, 1}, size());
  ahead.sampling = {&params, 1};
  ahead.state = pool.states().use(pages_.state, size(), size() + 1, size() + 1);
  return ahead;
}

Segment Sequence::segment(std::span<const Token> tokens, int position) const {
  const int end = position + static_cast<int>(tokens.size());
  return {
      .tokens = tokens,
      .position = position,
      .pages = std::span(pages_.pages).first(pages_.pages.size() / pages_.size() * pages_for(end)),
      .is_prompt = in_prompt(),
      .copies = std::span(pages_.copies).first(pages_.copies.empty() ? 0 : pages_for(end)),
      .rope_length = pages_.rope_length,
      .hidden_states = pools() ? 1 : 0,
      .adapter = adapter_,
      .parts = parts_,
      .images = images_};
}

std::span<const Token> Sequence::chunk(Budget budget) const {
  int count = std::min(backlog(), std::max(budget.tokens, least_chunk()));
  if (in_prompt()) count = std::min(count, pending_.usage.prompt_tokens - computed_);
  if (scored_ < score_end()) count = std::min(count, scored_ - computed_ + budget.scores);
  // The tower is slow beside a step, so others wait for it to read only one new image of each.
  for (int unread = 0; const PlacedImage& image : images_in(count)) {
    if (image.features->empty() && ++unread == 2) count = image.first - computed_;
  }
  return std::span(tokens_).subspan(computed_, count);
}

int Sequence::draw_count(int count) const {
  if (pools()) return 0;
  const int end = computed_ + count;
  if (scored_ < score_end()) return std::max(end - scored_, 0);
  return std::max(end + 1 - size(), 0);
}

void Sequence::add_draws(int count, std::vector<SamplingParams>& sampling) {
  const int end = computed_ + count;
  for (int position = end - draw_count(count); position < end; ++position) {
    if (position < score_end()) {
      sampling.push_back({.forced = logits_.empty() ? tokens_[position + 1] : 0,
                          .alternatives = prompt_alternatives_});
    } else {
      sampling.push_back(draw_after(position));
    }
  }
}

std::span<float> Sequence::outputs_for(int count) {
  pending_.embedding.resize(embedding_width_);
  if (logits_.empty()) return pending_.embedding;
  const size_t row = logits_.size() / (size() - first_logit_);
  return logits_.subspan(row * (scored_ - first_logit_), row * draw_count(count));
}

void Sequence::advance(int count, std::span<const SampledToken> sampled, PagePool& pool,
                       EngineStats& totals) {
  const int skipped = std::max(computed_ - furthest_, 0);
  pending_.usage.cached_tokens += skipped;
  totals.cached_tokens += skipped;

  const bool was_decoding = is_decoding();
  computed_ += count;
  if (was_decoding) {
    const int wasted = settle_drafts(sampled, totals);
    roll_back(computed_ - wasted, pool);
    sampled = sampled.first(sampled.size() - wasted);
  }
  take_picks(sampled, totals);
  commit(pool, totals);
  if (!std::ranges::all_of(pending_.embedding, [](float value) { return std::isfinite(value); })) {
    finish(Error("the model's result for the text is not finite", ErrorKind::kDevice));
  }
  finish_if_only_reading();
}

int Sequence::settle_drafts(std::span<const SampledToken> sampled, EngineStats& totals) {
  const auto drafts = std::span(tokens_).last(drafts_);
  const auto wrong = std::ranges::mismatch(drafts, sampled, {}, {}, &SampledToken::token).in1;
  const auto accepted = static_cast<int>(wrong - drafts.begin());
  pending_.usage.drafted_tokens += drafts_;
  pending_.usage.accepted_tokens += accepted;
  totals.drafted_tokens += drafts_;
  totals.accepted_tokens += accepted;
  tokens_.resize(size());
  return std::exchange(drafts_, 0) - accepted;
}

void Sequence::roll_back(int count, PagePool& pool) {
  computed_ = count;
  pool.shrink(pages_, pages_for(count + std::exchange(ahead_, 0)));
}

void Sequence::commit(PagePool& pool, EngineStats& totals) {
  totals.prompt_tokens +=
      std::max(std::min(computed_, pending_.usage.prompt_tokens) - furthest_, 0);
  furthest_ = std::max(furthest_, computed_);
  pool.publish(pages_, prefix(computed_));
  slide_window(pool);
}

void Sequence::slide_window(PagePool& pool) {
  if (tap_) tap_->see(pages_);
  pool.slide(pages_, computed_ / kPageTokens, landmark() / kPageTokens);
}

void Sequence::take_picks(std::span<const SampledToken> sampled, EngineStats& totals) {
  int position = computed_ - static_cast<int>(sampled.size());
  for (const SampledToken& pick : sampled) {
    if (pick.token < 0) return finish(explain_failed(pick, position));
    if (position++ < score_end()) {
      ++scored_;
      if (logits_.empty())
        pending_.prompt_logprobs.push_back(logprobs_of(pick, prompt_alternatives_));
    } else {
      accept(pick);
      ++totals.generated_tokens;
    }
  }
}

int Sequence::goal() const {
  const bool can_pick = !open_ && max_tokens_ > 0 && (!masked_ || !mask_.empty());
  return can_pick || !logits_.empty() || pools() ? size() : size() - 1;
}

int Sequence::score_end() const {
  if (!logits_.empty()) return size();
  return prompt_alternatives_ >= 0 ? pending_.usage.prompt_tokens - 1 : 0;
}

Prefix Sequence::prefix(int count) const {
  return {std::span(tokens_).first(count), salt_, pending_.usage.prompt_tokens, images_};
}

Prefix Sequence::adoptable() const {
  // A page holds no logits, so tokens that are still to be scored must run.
  return prefix(scored_ < score_end() ? scored_ : goal() - 1);
}

int Sequence::landmark() const {
  return open_ ? 0 : (pending_.usage.prompt_tokens - 1) / kPageTokens * kPageTokens;
}

void Sequence::accept(const SampledToken& pick) {
  tokens_.push_back(pick.token);
  sampler_.note_generated(pick.token);
  mask_.clear();
  pending_.tokens.push_back(pick.token);
  if (alternatives_ >= 0) pending_.logprobs.push_back(logprobs_of(pick, alternatives_));

  Usage& usage = pending_.usage;
  const double seconds = std::chrono::duration<double>(Clock::now() - started_).count();
  if (usage.generated_tokens++ == 0) usage.first_token_seconds = seconds;
  usage.decode_seconds = seconds - usage.first_token_seconds;

  if (sampler_.is_stop(pick.token)) {
    finish(FinishReason::kStop);
  } else if (usage.generated_tokens == max_tokens_ || size() == context_) {
    finish(FinishReason::kLength);
  }
}

void Sequence::finish_if_only_reading() {
  if (max_tokens_ == 0 && !open_ && goal() <= furthest_) finish(FinishReason::kLength);
}

}  // namespace tare
