// What the ops over sequences of tokens share: their checks, and the copies that give a kernel the rows that it needs.
#pragma once

#include "op.h"

namespace nybble {

// An array with the names that an error gives it.
struct Named : View {
  const char *op, *name;

  // Whether it has a batch axis before the `rank` axes that `axes` spells out. It must have those, and none after the
  // tokens may be empty.
  bool is_batched(size_t rank, const char* axes) const;

  Dtype activation_dtype() const;
  Dtype float_dtype() const;
  void check_dtype_of(const Named& other) const;
  void check_shape(const Shape& needed, const char* why) const;
  void check_size_on_gpu(int64_t size, int64_t limit, const char* what) const;
};

inline View with_batch(const View& view, bool is_batched) { return is_batched ? view : with_axis(view, 0); }

// `view` is [sequences, tokens, heads, ...].
template <class Element>
Heads<Element> heads_of(const View& view) {
  return {view.as<Element>(), view.strides[0], view.strides[1], view.strides[2]};
}

// An integer holds the bits of a float32, or is -1 for 1 / sqrt(dim).
float scale_from(int64_t bits, int64_t dim);

// What a kernel needs of an input's rows. Each includes those before it.
enum class Rows { kContiguous, kAligned, kNative };

// A 16-bit [sequences, tokens, heads, dim] array, which is read in place if it can be, and else from a copy in scratch.
class Input {
 public:
  // Adds the size of the copy to `scratch_bytes`.
  Input(const View& view, Rows rows, int64_t& scratch_bytes);

  Heads<const uint16_t> provide(uint8_t* scratch, Target target) const;

 private:
  bool fits(Rows rows) const;
  int64_t width() const { return round_up<int64_t>(view_.shape[3], 128); }

  View view_;
  bool converts_, is_staged_;
  int64_t staged_at_;
};

}  // namespace nybble
