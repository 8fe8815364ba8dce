// Who holds which KV page, and the prefix cache over whole blocks.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <list>
#include <map>
#include <queue>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/rows/rows.h"
#include "llm/kv/page_layout.h"
#include "llm/kv/state_pool.h"
#include "llm/vision/placed_image.h"
#include "tare/request.h"

namespace tare {

/// The blocks of one sequence, in order, and their pages. See PageLayout.
struct PageList {
  std::vector<int32_t> blocks;
  std::vector<int32_t> pages;  ///< [block][table]. Negative where it holds none.
  int shared = 0;  ///< This many of the first blocks are full, and cached. Nobody writes to them.
  /// It holds the window pages of the blocks from the first of these up to the second.
  int window_from = 0;
  int window_to = 0;
  /// With a lossy cache, the exact copy of each block that has been opened. Those after the first
  /// and before number `open_from` are full, and have given theirs up.
  std::vector<int32_t> copies = {};
  int open_from = 1;
  StateHold state = {};  ///< For recurrent layers.
  int rope_length = 0;   ///< As in Segment. Lists share blocks only if they agree on it.

  [[nodiscard]] int size() const { return static_cast<int>(blocks.size()); }
};

/// The first tokens of a sequence.
struct Prefix {
  std::span<const Token> tokens;
  std::string_view salt;
  int prompt_tokens = std::numeric_limits<int>::max();  ///< Any after these were generated.
  PlacedImages images = {};
};

/// How far a prefix has been found in the cache. Its blocks are not held, and may have gone.
struct CacheMatch {
  int blocks = 0;
  uint64_t serial = 0;  ///< Of the last of them.
};

struct PoolOptions {
  int pages = 0;
  /// A page that was never used is taken only while fewer than this many lie idle in the cache:
  /// that bounds the memory that is committed for the cache's sake. Zero turns the cache off.
  int cached_pages = 0;
  /// With a lossy cache, only so many lists may hold pages. Each is sure of two exact copies: one
  /// for its first block, and one for the block that it is filling.
  int sequence_slots = 0;
  int spare_copies = 0;   ///< For steps that write to several pages of a list.
  RopeScaling rope = {};  ///< TokenGraph::changing_rope.
  /// With recurrent layers too, only so many lists may hold pages.
  StateOptions states = {};
  PageLayout layout = {};
  /// Whether blocks with generated tokens are cached too. A later prompt that held those tokens
  /// would then depend on the cache, unless prefill gives the bits that decoding does.
  bool caches_answers = true;

  [[nodiscard]] int copies() const { return 2 * sequence_slots + spare_copies; }
  /// Whether so many lists may hold pages at once.
  [[nodiscard]] bool can_seat(int lists) const {
    return (sequence_slots == 0 || lists <= sequence_slots) &&
           (states.sequence_slots == 0 || lists <= states.sequence_slots);
  }
};

/// The cache is a tree of blocks. A cached block keeps the pages of its full tables, but may lose
/// those of its window tables, so a prefix is of use only up to where its last window is whole.
/// Window pages that a sequence has merely passed go first, once they are a quarter of the cache.
class PagePool {
 public:
  static constexpr int kNoBlock = std::numeric_limits<int>::max();

  explicit PagePool(PoolOptions options) : options_(options), states_(options.states) {}

  [[nodiscard]] const PageLayout& layout() const { return options_.layout; }
  [[nodiscard]] int total() const { return options_.pages; }
  [[nodiscard]] int used() const { return used_; }
  [[nodiscard]] int cached() const { return cached_; }
  [[nodiscard]] int available() const { return total() - used_; }
  /// Whether the list may keep its pages, or take its first.
  [[nodiscard]] bool has_slot(const PageList& list) const {
    return options_.can_seat(lists_ + (list.size() == 0 ? 1 : 0));
  }
  /// Whether a list can ever adopt what another has computed.
  [[nodiscard]] bool shares_prefixes() const {
    return options_.cached_pages > 0 && (!states_.is_needed() || options_.states.snapshots > 0);
  }
  [[nodiscard]] bool caches_answers() const { return options_.caches_answers; }
  [[nodiscard]] StatePool& states() { return states_; }

  /// Makes the list one for a sequence of `length` tokens, of which `prompt` were given. Returns
  /// false if it had to be emptied.
  bool fit_length(PageList& list, int length, int prompt);
  bool fit_length(PageList& list, int prompt) { return fit_length(list, prompt, prompt); }
  /// How many more tokens a sequence of that length may get, and keep its pages.
  [[nodiscard]] int room_after(int length) const;

  /// The pages that `grow` would take.
  [[nodiscard]] int missing(const PageList& list, int size) const;
  /// Extends the list to `size` blocks, with the window pages of one window. The missing pages must
  /// be available, and it must have a slot.
  void grow(PageList& list, int size);
  /// Readies its blocks for writing, up to token `end`. Returns how far it could: at least to the
  /// end of the first block that is not full.
  int open(PageList& list, int end);
  /// Gives back its blocks after the first `size`, none of which is shared.
  void shrink(PageList& list, int size);
  /// Gives back the window pages that no token from block `index` on reads. Those that a prompt of
  /// `landmark` blocks would go on from are kept longer in the cache.
  void slide(PageList& list, int index, int landmark = 0);
  /// Takes empty window pages for the unshared blocks before its window, as many as are available.
  void widen(PageList& list);

  /// Looks for more of `prefix`, which is that of an empty list, and takes nothing.
  void extend_match(CacheMatch& match, const PageList& list, Prefix prefix) const;
  /// Extends the list's shared blocks by those of `prefix` that are cached, up to the last from
  /// which it can go on: that takes a window, and with recurrent layers a snapshot. The blocks from
  /// number `whole_from` on come with all of their pages.
  void adopt(PageList& list, Prefix prefix, int whole_from = kNoBlock);
  /// Caches the full blocks of `prefix`, all of which has been computed. Where an equal block is
  /// cached already, the list takes that one instead. From now on they are read only encoded.
  void publish(PageList& list, Prefix prefix);
  /// Empties the list. Its shared blocks stay cached until their room is needed.
  void release(PageList& list);

 private:
  /// Keys are compared whole and never hashed, so no two prefixes can collide.
  struct Key {
    uint64_t parent = 0;  ///< The serial of the block before. Zero for a first block.
    std::array<Token, kPageTokens> tokens = {};
    std::string salt;  ///< Only in a first block.
    int rope_length = 0;
    std::vector<uint64_t> images = {};  ///< The serials of those that have tokens in it.

    auto operator<=>(const Key&) const = default;
  };
  using Cache = std::map<Key, int32_t>;
  using LowestFirst = std::priority_queue<int32_t, std::vector<int32_t>, std::greater<>>;

  /// A block's pages in the full tables are held as one, and so are those in the window tables.
  /// Whoever holds the second holds the first.
  enum Part : uint8_t { kFull, kWindow };
  using IdleList = std::list<std::pair<int32_t, Part>>;  ///< Least recently used first.

  struct Holding {
    int holders = 0;
    IdleList* idle_in = nullptr;  ///< Set while it is cached and has no holder.
    IdleList::iterator idle_place;

    [[nodiscard]] bool exists() const { return holders > 0 || idle_in != nullptr; }
  };

  struct Block {
    std::array<Holding, 2> parts;
    uint64_t serial = 0;    ///< Names its contents, and is never used twice. Zero if not cached.
    Cache::iterator entry;  ///< Valid while it is cached.
    int32_t copy = -1;      ///< A first block keeps its exact copy for as long as its contents.
    bool lasts = false;     ///< Whether a later prompt is likely to need its window pages.
  };

  /// The whole blocks of `prefix` that the cache may hold.
  [[nodiscard]] int cacheable_blocks(Prefix prefix) const;
  /// Whether `prefix` fills the block after the list's shared ones, and that block's key.
  [[nodiscard]] bool fills_next(const PageList& list, Prefix prefix) const;
  [[nodiscard]] Key next_key(const PageList& list, Prefix prefix) const;
  [[nodiscard]] static Key key_of(const PageList& list, Prefix prefix, int index, uint64_t parent);

  [[nodiscard]] int width(Part part) const {
    return part == kFull ? layout().full_tables : layout().window_tables;
  }
  /// A part's entries in row `index` of [block][table].
  [[nodiscard]] std::span<int32_t> entries(std::vector<int32_t>& all, int index, Part part) const;
  /// Up to where `grow` gives the list window pages.
  [[nodiscard]] int window_end(const PageList& list, int size) const;
  void append(PageList& list, int32_t block);
  /// Makes a cached block the list's next shared one.
  void share(PageList& list, int32_t block, bool with_window);
  /// Has the list hold a part of its block number `index`, which gets pages if it has none.
  void hold(PageList& list, int index, Part part);
  /// The reverse, if it holds that part.
  void drop(PageList& list, int index, Part part);
  /// Drops the window pages before block `first`.
  void move_window(PageList& list, int first);
  int32_t take_page();
  void make_idle(int32_t block, Part part);
  void leave_idle(int32_t block, Part part);
  /// Frees a part that nobody holds. With the full part, the whole block goes.
  void evict(int32_t block, Part part);

  /// Keeps only the copies that the list needs once its first `full` blocks are full.
  void close(PageList& list, int full);
  int32_t take_copy();
  void drop_copy(int32_t& copy);

  PoolOptions options_;
  StatePool states_;
  std::vector<Block> blocks_;
  std::vector<int32_t> pages_;  ///< [block][table]
  std::vector<int32_t> free_blocks_;
  LowestFirst free_;
  int fresh_page_ = 0;  ///< The first that has never been used.
  IdleList idle_;
  IdleList passed_;  ///< The idle window parts that do not last.
  Cache cache_;
  uint64_t last_serial_ = 0;
  int used_ = 0;
  int cached_ = 0;
  int lists_ = 0;  ///< Those that hold blocks.
  LowestFirst free_copies_;
  int fresh_copy_ = 0;   ///< The first that has never been used.
  int lent_copies_ = 0;  ///< Of the spare ones.
};

}  // namespace tare
