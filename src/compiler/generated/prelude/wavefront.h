// One task of a stencil: several time steps within a tile of the grid, whose axes are z, y and x.
// A front moves along z. Each step follows the one before it by the stencil's reach. The steps take
// turns at a few rings of planes, so each writes over planes that have just been read for the last
// time, and are still in the cache. Tiles overlap by a halo, and share nothing.
//
// `Step` is generated. Its sources are its fields and then its coefficients.

/// An array that is read. Along an axis where it repeats, it has the grid's extent and no stride.
struct Source {
  i64 data;
  i64 is_boolean;
  i64 extent[3];
  i64 stride[3];
};

/// In the order in which the host writes them.
template <class Step>
struct Pass {
  i64 tasks;
  i64 extent[3];
  i64 tile[3];
  i64 steps;
  i64 pitch;           ///< The elements from one row of a ring to the next.
  i64 plane;           ///< And from one plane to the next.
  i64 margin;          ///< Before the first plane. Taps whose values are unused may fall there.
  i64 depth;           ///< The planes in a ring.
  i64 streams;         ///< Whether results should go past the caches.
  i64 interior[2][3];  ///< The bounds of the places that no border concerns.
  Source sources[Step::kSources];
  i64 outputs[Step::kFields];
};

template <class Step>
class Wavefront {
 public:
  INLINE Wavefront(const i64* arguments, i64 task, char* scratch)
      : pass_(*reinterpret_cast<const Pass<Step>*>(arguments)),
        step_(arguments),
        steps_(pass_.steps),
        rings_(reinterpret_cast<T*>(scratch) + pass_.margin) {
    for (int axis = 2; axis >= 0; --axis) {
      const i64 tiles = (pass_.extent[axis] + pass_.tile[axis] - 1) / pass_.tile[axis];
      low_[axis] = task % tiles * pass_.tile[axis];
      high_[axis] = least(low_[axis] + pass_.tile[axis], pass_.extent[axis]);
      origin_[axis] = first(axis, 0);
      task /= tiles;
    }
  }

  INLINE void run() {
    for (front_ = origin_[0]; front_ - steps_ * kReach < high_[0]; front_ += kPlanes) {
      slot_ = (front_ - origin_[0]) % static_cast<int>(pass_.depth);
      for (int source = 0; source < Step::kSources; ++source) {
        for (int z = front_; z < least(front_ + kPlanes, last(0, 0)); ++z) fetch(source, z);
      }
      meet();
      ahead_ = {0, origin_[1], 0};
      for (int level = 1; level <= steps_; ++level) {
        const int z = front_ - level * kReach;
        if (z + kPlanes <= first(0, level) || z >= last(0, level)) continue;
        advance(level, z);
        meet();
      }
    }
    finish_streams();
  }

 private:
  using T = typename Step::T;
  static constexpr int kPlanes = Step::kPlanes;
  static constexpr int kReach = Step::reach(0);
  static constexpr int kSpan = kPlanes + 2 * kReach;
  /// A block's warps take rows in turn, or else parts of the only row.
  static constexpr int kRowStep = Step::kHasRows ? kWarps : 1;
  static constexpr int kColumnStep = kWarps / kRowStep * kLanes;

  /// The places that a level has. Level 0 is the input, and the last is the tile alone.
  INLINE int first(int axis, int level) const {
    int halo = Step::reach(axis) * (steps_ - level);
    if (axis == 2 && !kIsGpu) halo = (halo + kLanes - 1) / kLanes * kLanes;
    return Step::wraps(axis) ? low_[axis] - halo : most(low_[axis] - halo, 0);
  }

  INLINE int last(int axis, int level) const {
    const int end = high_[axis] + Step::reach(axis) * (steps_ - level);
    return Step::wraps(axis) ? end : least<int>(end, pass_.extent[axis]);
  }

  INLINE int wrapped(int axis, int place) const {
    const int extent = pass_.extent[axis];
    if (!Step::wraps(axis) || (place >= 0 && place < extent)) return place;
    return (place % extent + extent) % extent;
  }

  INLINE int pitch() const { return Step::kPitch > 0 ? Step::kPitch : pass_.pitch; }

  /// A field that only remembers another is that one's level before, and has no rings of its own.
  /// With only one ring, a row takes the place of the nearest that no later row reads.
  INLINE T* plane(int source, int level, int z) const {
    int ring = Step::kComputed * Step::kTurns + source - Step::kFields;
    int slot = slot_ + z - front_;
    int row = 0;
    if (source < Step::kFields) {
      const int other = Step::remembers(source);
      const unsigned turn = other < 0 ? level : level + Step::kTurns - 1;
      ring = Step::rank(other < 0 ? source : other) * Step::kTurns + turn % Step::kTurns;
      if constexpr (Step::kTurns == 1) {
        slot -= level * kReach;
        row = (steps_ - level) * (Step::reach(1) + 1);
      }
    }
    const int depth = pass_.depth;
    slot += slot < 0 ? depth : slot >= depth ? -depth : 0;
    return rings_ + (ring * depth + slot) * pass_.plane + row * pitch();
  }

  /// Copies a plane of an input into its ring. What the input lacks is never used.
  INLINE void fetch(int number, int z) const {
    const Source source = pass_.sources[number];
    if (wrapped(0, z) >= source.extent[0]) return;
    const i64 stride = source.stride[2];
    const int end = last(2, 0);
    T* const ring = plane(number, 0, z);
    for (int y = origin_[1] + warp_number() % kRowStep; y < last(1, 0); y += kRowStep) {
      if (wrapped(1, y) >= source.extent[1]) continue;
      const i64 row = wrapped(0, z) * source.stride[0] + wrapped(1, y) * source.stride[1];
      T* to = ring + (y - origin_[1]) * pitch() - origin_[2];
      for (int start = origin_[2]; start < end;) {
        const int from = wrapped(2, start);
        const int count = least<i64>(end - start, source.extent[2] - from);
        i64 x = warp_number() / kRowStep * kLanes;
        if (stride == 1 && !source.is_boolean) {
          const T* values = reinterpret_cast<const T*>(source.data) + row + from;
          for (; x + kLanes <= count; x += kColumnStep) store(to + start + x, load(values + x));
        }
        for (; x < count; x += kColumnStep) {
          const Mask mask = first_lanes(count - x);
          const i64 at = row + (from + x) * stride;
          const T* values = reinterpret_cast<const T*>(source.data) + at;
          const u8* booleans = reinterpret_cast<const u8*>(source.data) + at;
          store(to + start + x,
                Step::kHasBooleans && source.is_boolean
                    ? convert<T>(convert<int>(load_strided(booleans, stride, mask)))
                : stride == 1 ? load(values, mask)
                : stride == 0 ? splat(*values)
                              : load_strided(values, stride, mask),
                mask);
        }
        start += pass_.extent[2] - from;
      }
    }
  }

  /// While a row is computed, its share of the next front's rows is on its way from memory.
  INLINE void fetch_ahead() {
    constexpr int kLine = 64 / sizeof(T);
    for (ahead_.credit += Step::kSources * kPlanes; ahead_.credit >= steps_;
         ahead_.credit -= steps_) {
      if (ahead_.plane == Step::kSources * kPlanes) return;
      const Source& source = pass_.sources[ahead_.plane / kPlanes];
      const T* row = reinterpret_cast<const T*>(source.data) + ahead_.y * source.stride[1] +
                     (front_ + kPlanes + ahead_.plane % kPlanes) * source.stride[0];
      const int end = source.stride[2] == 1 ? least<int>(last(2, 0), pass_.extent[2]) : 0;
      for (i64 x = most(origin_[2], 0); x < end; x += kLine) prefetch(row + x);
      if (++ahead_.y == last(1, 0)) ahead_ = {ahead_.plane + 1, origin_[1], ahead_.credit};
    }
  }

  /// What a level reads and writes, for kPlanes planes. Results are null outside the tile.
  struct Front {
    const T* planes[Step::kSources][kSpan];
    T* results[kPlanes][Step::kFields];
    int depths[kPlanes];
    bool is_last;
    bool streams;
  };

  /// One vector of each plane. In the interior it is whole, and far from every border.
  template <bool IsInterior>
  INLINE void compute(const Step& step, const Front& front, i64 from, i64 to, int y, i64 x,
                      int end) const {
    V<int> columns = static_cast<int>(x) + lane_numbers<int>();
    if (const int extent = pass_.extent[2]; Step::wraps(2))
      columns = (columns % extent + extent) % extent;
    V<T> values[kPlanes][Step::kFields];
    unrolled<kPlanes>([&](int k) INLINED {
      step.template update<IsInterior>(front.planes, k + kReach, from + x, pitch(), front.depths[k],
                                       y, columns, values[k]);
    });
    const auto each_result = [&](const auto& write) INLINED {
      unrolled<kPlanes>([&](int k) INLINED {
        unrolled<Step::kFields>([&](int field) INLINED {
          T* const result = front.results[k][field];
          if ((IsInterior && Step::remembers(field) < 0) || result != nullptr)
            write(result + to + x, values[k][field]);
        });
      });
    };
    if (front.streams)
      return each_result([](T* place, V<T> value) INLINED { stream(place, value); });
    // On a CPU, a ring's rows have room for whole vectors.
    const bool is_whole = IsInterior || (!kIsGpu && !front.is_last);
    each_result([&](T* place, V<T> value)
                    INLINED { store(place, value, first_lanes(is_whole ? kLanes : end - x)); });
  }

  INLINE void advance(int level, int z) {
    const Step step = step_;
    Front front;
    front.is_last = level == steps_;
    front.streams = front.is_last && pass_.streams != 0;
    unrolled<Step::kSources>([&](int source) INLINED {
      unrolled<kSpan>([&](int k) INLINED {
        front.planes[source][k] = plane(source, level - 1, z - kReach + k);
      });
    });
    const auto is_in_tile = [&](int depth) { return depth >= low_[0] && depth < high_[0]; };
    unrolled<kPlanes>([&](int k) INLINED {
      front.depths[k] = wrapped(0, z + k);
      unrolled<Step::kFields>([&](int field) INLINED {
        T* const output = reinterpret_cast<T*>(pass_.outputs[field]) +
                          (z + k) * pass_.extent[1] * pass_.extent[2];
        front.results[k][field] = front.is_last ? (is_in_tile(z + k) ? output : nullptr)
                                  : Step::remembers(field) < 0 ? plane(field, level, z + k)
                                                               : nullptr;
      });
    });
    const auto& [inner_low, inner_high] = pass_.interior;
    const bool is_deep = z >= inner_low[0] && z + kPlanes <= inner_high[0] &&
                         (!front.is_last || (is_in_tile(z) && is_in_tile(z + kPlanes - 1)));
    const int begin = first(2, level) + warp_number() / kRowStep * kLanes;
    const int end = last(2, level);
    const int inner_begin = inner_low[2];
    const int inner_end = least<int>(inner_high[2], end) - kLanes + 1;
    for (int y = first(1, level) + warp_number() % kRowStep, rows = last(1, level); y < rows;
         y += kRowStep) {
      if (!kIsGpu) fetch_ahead();
      const i64 from = (y - origin_[1]) * pitch() - origin_[2];
      const i64 to = front.is_last ? y * pass_.extent[2] : from;
      const i64 stop = is_deep && y >= inner_low[1] && y < inner_high[1] ? inner_end : begin;
      for (i64 x = begin; x < end; x += kColumnStep) {
        if (x >= inner_begin) {
          for (; x < stop; x += kColumnStep) compute<true>(step, front, from, to, y, x, end);
        }
        if (x < end) compute<false>(step, front, from, to, wrapped(1, y), x, end);
      }
    }
  }

  template <int Count, class Body>
  static INLINE void unrolled(const Body& body) {
    if constexpr (Count > 0) {
      unrolled<Count - 1>(body);
      body(Count - 1);
    }
  }

  const Pass<Step>& pass_;
  const Step step_;
  const int steps_;
  T* const rings_;
  int low_[3];
  int high_[3];
  int origin_[3];  ///< The place that a ring's first element has.
  int front_;      ///< The first of the planes that were fetched last.
  int slot_;       ///< Where that plane is in each ring.
  struct {
    int plane;  ///< Among those of all sources.
    int y;
    int credit;
  } ahead_;  ///< The next row to prefetch.
};
