// How blocks hand vectors to each other, with no barrier and no fence.
//
// A word of the exchange is 24 bits of data over an 8-bit tag that says which phase wrote it. A reader polls the data
// itself until the tag is the one that it expects, which takes one trip through L2 where a flag would take two. The
// plan guarantees that a word's tag changes at every write, and that its readers are done before the next write.
//
// Where a step has several tokens, each line of the first is followed by the same line of the others.
#pragma once

#include "megakernel/plan.h"
#include "ptx/address.cuh"
#include "ptx/memory.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

constexpr uint32_t kTagMask = 0xff;

// Loops end on a vote, and a warp finds its task through a shuffle, so that ptxas can prove that warps stay together.
// It then keeps their bookkeeping in uniform registers, and guards no shuffle or barrier against divergence.
NYBBLE_DEVICE bool in_any_lane(bool condition) { return __any_sync(kAllLanes, condition); }

// The float that survives the exchange: 16 significant bits. Cutting, unlike rounding, keeps a NaN a NaN.
NYBBLE_DEVICE float exchangeable(float x) { return __uint_as_float(__float_as_uint(x) & ~kTagMask); }

// N consecutive words on their way from another block. One that is not wanted reads as zeros.
template <int N>
struct TaggedLoad {
  const uint32_t* from;
  uint32_t tag;
  uint32_t words[N];

  NYBBLE_DEVICE bool missing() const {
    uint32_t difference = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) difference |= words[i] ^ tag;
    return difference & kTagMask;
  }
  NYBBLE_DEVICE float operator[](int i) const { return exchangeable(__uint_as_float(words[i])); }
  NYBBLE_DEVICE uint32_t integer(int i) const { return words[i] >> 8; }
};

template <int N>
NYBBLE_DEVICE void poll(TaggedLoad<N>& tagged) {
  if (tagged.missing()) ptx::load_relaxed(tagged.words, tagged.from);
}

template <int N, int M>
NYBBLE_DEVICE void poll(TaggedLoad<N> (&tagged_loads)[M]) {
#pragma unroll
  for (auto& tagged : tagged_loads) poll(tagged);
}

template <int N>
NYBBLE_DEVICE bool missing(const TaggedLoad<N>& tagged) {
  return tagged.missing();
}

template <int N, int M>
NYBBLE_DEVICE bool missing(const TaggedLoad<N> (&tagged_loads)[M]) {
  bool any = false;
#pragma unroll
  for (const auto& tagged : tagged_loads) any |= tagged.missing();
  return any;
}

// The same words of a later token.
template <int N>
NYBBLE_DEVICE TaggedLoad<N> of_later_token(const TaggedLoad<N>& first, int token, bool wanted) {
  TaggedLoad<N> tagged = {first.from + token * kLineWords, first.tag};
#pragma unroll
  for (int i = 0; i < N; ++i) tagged.words[i] = wanted ? first.words[i] : first.tag;
  return tagged;
}

// The place of one float in all copies, worked out before the float is known.
struct TaggedStore {
  uint32_t* to;
  uint32_t stride, tag;
  int copies;

  NYBBLE_DEVICE void publish(float value, int token = 0) const {
    const uint32_t word[] = {(__float_as_uint(value) & ~kTagMask) | tag};
#pragma unroll
    for (int copy = 0; copy < copies; ++copy) ptx::store_relaxed(to + copy * stride + token * kLineWords, word);
  }
};

class Exchange {
 public:
  // Every step runs the same plan, so the top bit of a tag tells this step from the last.
  NYBBLE_DEVICE Exchange(const Launch& launch, unsigned step, int most_tokens, int token)
      : launch_(launch), parity_(step % 2 << 7), most_tokens_(most_tokens), token_(token) {}

  // The polls for several tokens spread out by themselves.
  NYBBLE_DEVICE int copies() const { return most_tokens_ > 1 ? 1 : kCopies; }

  template <int N>
  NYBBLE_DEVICE TaggedLoad<N> expect(const Buffer& buffer, int index, bool wanted = true) const {
    TaggedLoad<N> tagged{at(buffer.offset + blockIdx.x % copies() * buffer.stride() + index), tag(buffer)};
#pragma unroll
    for (uint32_t& word : tagged.words) word = wanted ? 0 : tagged.tag;
    return tagged;
  }

  // A whole warp polls tagged loads, or arrays of them, until all have come. Once any block has run out of patience
  // every wait ends early, and the kernel computes nonsense until it leaves at the end of the next step.
  template <class... TaggedLoads>
  NYBBLE_DEVICE void await(TaggedLoads&... tagged_loads) const {
    for (uint32_t polls = 1;; ++polls) {
      (poll(tagged_loads), ...);
      if (!in_any_lane((missing(tagged_loads) | ...))) return;
      if (polls % 256 == 0 && in_any_lane(give_up(polls))) return;
    }
  }

  NYBBLE_DEVICE bool given_up() const {
    uint32_t flag[1];
    ptx::load_relaxed(flag, launch_.exchange);
    return flag[0];
  }

  // Writes floats, or integers below 2^24, to one copy.
  template <class... Values>
  NYBBLE_DEVICE void publish_copy(const Buffer& buffer, int copy, int index, Values... values) const {
    const uint32_t words[] = {payload(values) | tag(buffer)...};
    ptx::store_relaxed(at(buffer.offset + copy * buffer.stride() + index), words);
  }

  NYBBLE_DEVICE TaggedStore tagged_store(const Buffer& buffer, int index) const {
    const uint32_t stride = copies() > 1 ? ptx::opaque(buffer.stride()) : 0;
    return {ptx::opaque(at(buffer.offset + index)), stride, ptx::opaque(tag(buffer)), copies()};
  }

  // For buffers that are used a varying number of times in a step: consecutive rounds alternate between two halves.
  NYBBLE_DEVICE Buffer round_of(const Buffer& buffer, int round) const {
    return {buffer.offset + round % 2 * kCopies * buffer.stride(), buffer.lines,
            uint16_t((1 + round / 2 % 2) ^ parity_)};
  }

 private:
  NYBBLE_DEVICE uint32_t* at(uint32_t word) const {
    return launch_.exchange + (word + word / kLineWords * kLineWords * (most_tokens_ - 1) + token_ * kLineWords);
  }
  NYBBLE_DEVICE uint32_t tag(const Buffer& buffer) const { return buffer.tag ^ parity_; }
  NYBBLE_DEVICE static uint32_t payload(float value) { return __float_as_uint(value) & ~kTagMask; }
  NYBBLE_DEVICE static uint32_t payload(uint32_t value) { return value << 8; }

  // Patience counts polls, not time, so that it is not spent while the process is preempted or stopped.
  NYBBLE_DEVICE bool give_up(uint32_t polls) const {
    if (polls < launch_.patience) return given_up();
    ptx::store_relaxed(launch_.exchange, {1u});
    ptx::store_to_host(&launch_.host_flags->status, static_cast<int32_t>(Status::kTimedOut));
    return true;
  }

  const Launch& launch_;
  uint32_t parity_;
  int most_tokens_, token_;
};

}  // namespace nybble::megakernel
