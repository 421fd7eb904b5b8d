// The ring in shared memory through which weights and cached keys and values reach the consumers.
//
// None of that data depends on the current token, so the producer keeps memory busy while the consumers wait for other
// blocks. The ring is deep, to last through a hand-off, but the queue of copies in flight is short: polls wait behind
// it, and take twice as long with 40 KB in flight as with 16.
#pragma once

#include "megakernel/shared.cuh"
#include "ptx/copy.cuh"

namespace nybble::megakernel {

struct Slot {
  int index = 0, lap = 0;
};

// The arrivals that free a slot. Where one instruction can count for several, every thread that has read the slot
// arrives for itself, as racecheck needs to follow the ring. Elsewhere one thread arrives for the others.
constexpr bool kAllArrive = Arch::kVersion >= 90;
constexpr int kSlotArrivals = kAllArrive ? kConsumers : kMaxSlotChunks;

struct Source {
  const uint8_t* from;
  int bytes;
};

class Ring {
 public:
  NYBBLE_DEVICE explicit Ring(const Launch& launch) : launch_(launch) {}

  NYBBLE_DEVICE int slots() const { return launch_.slots; }

  NYBBLE_DEVICE uint8_t* data(Slot slot) const {
    return input_memory() + launch_.input_bytes + slot.index * kSlotBytes;
  }

  // `count` is at most one lap.
  NYBBLE_DEVICE Slot after(Slot slot, int count) const {
    slot.index += count;
    if (slot.index >= slots()) slot.index -= slots(), ++slot.lap;
    return slot;
  }

  NYBBLE_DEVICE void wait_until_free(Slot slot) const { control().empty[slot.index].wait(~slot.lap & 1); }

  // Parity cannot tell this lap from the one before last: the slot's previous chunk must be known to have landed.
  NYBBLE_DEVICE void wait_until_full(Slot slot) const { control().full[slot.index].wait(slot.lap & 1); }

 protected:
  const Launch& launch_;
};

class RingReader : public Ring {
 public:
  using Ring::Ring;

  // The slot that comes `count` after the oldest unfinished one.
  NYBBLE_DEVICE Slot peek(int count) const {
    const int place = ptx::opaque(head_) + count, lap = place * launch_.laps_per_slot >> 16;
    return {place - lap * slots(), lap};
  }

  // For a whole warp, which is done with `parts` of the slot's kMaxSlotChunks.
  NYBBLE_DEVICE void release(Slot slot, int parts, int lane) const {
    if constexpr (kAllArrive) return control().empty[slot.index].arrive(parts * (kWarps / kMaxSlotChunks));
    __syncwarp();
    if (lane == 0) control().empty[slot.index].arrive(parts);
  }

  // For all consumers, after a barrier: frees the `count` oldest slots.
  NYBBLE_DEVICE void release_together(int count, int thread) const {
    if constexpr (kAllArrive) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) control().empty[peek(i).index].arrive();
    } else if (thread < count) {
      control().empty[peek(thread).index].arrive(kSlotArrivals);
    }
  }

  NYBBLE_DEVICE void advance(int count) {
    const Slot slot = peek(count);
    head_ = slot.index + (slot.lap & 1) * slots();
  }

 private:
  int head_ = 0;  // within two laps
};

// A warp takes some 700 clocks to start a copy, in which memory delivers more than a slot. So producers take turns, and
// since the number of slots is a multiple of theirs, each has its own.
class RingWriter : Ring {
 public:
  NYBBLE_DEVICE RingWriter(const Launch& launch, int producer)
      : Ring(launch), ahead_(producer), next_{producer}, oldest_{producer} {}

  // Fills this producer's part of the next `count` slots. source(i) gives an address and a number of bytes.
  NYBBLE_DEVICE void push(int count, int queue, auto source) {
    for_own(count, [&](int slot) {
      const Source run = source(slot);
      make_room(queue), copy(0, run, true);
    });
  }

  // The same in parts: for each slot, visit(i) must call make_room once, and then copy.
  NYBBLE_DEVICE void for_own(int count, auto visit) {
#pragma unroll 1
    for (; ahead_ < count; ahead_ += kProducers) visit(ahead_), ++in_flight_, next_ = after(next_, kProducers);
    ahead_ -= count;
  }

  NYBBLE_DEVICE void make_room(int queue) {
#pragma unroll 1
    for (; in_flight_ >= queue; --in_flight_, oldest_ = after(oldest_, kProducers)) wait_until_full(oldest_);
    wait_until_free(next_);
  }

  // For a copy that the caller starts.
  NYBBLE_DEVICE uint8_t* target() const { return data(next_); }
  NYBBLE_DEVICE ptx::Mbarrier& landed() const { return control().full[next_.index]; }

  NYBBLE_DEVICE void copy(int at, Source run, bool is_last) const {
    ptx::copy_async(target() + at, run.from, run.bytes, landed(), ptx::evict_first(), threadIdx.x % 32, is_last);
  }

 private:
  int ahead_, in_flight_ = 0;
  Slot next_, oldest_;
};

}  // namespace nybble::megakernel
