#include <type_traits>
#include <utility>

#include "bindings.h"
#include "formats/dense.h"
#include "megakernel/plan.h"

namespace nb = nanobind;

namespace nybble {
namespace {

using namespace megakernel;

// What numpy.dtype takes to describe a T.
template <class T>
nb::object& format() {
  static auto* described = new nb::object;  // never destroyed, since the interpreter is gone by then
  if constexpr (std::is_enum_v<T>) {
    return format<std::underlying_type_t<T>>();
  } else if constexpr (std::is_array_v<T>) {
    *described = nb::make_tuple(format<std::remove_extent_t<T>>(), nb::make_tuple(std::extent_v<T>));
  } else if constexpr (!std::is_class_v<T>) {
    const char code[] = {std::is_floating_point_v<T> ? 'f' : std::is_signed_v<T> ? 'i' : 'u', '0' + sizeof(T), '\0'};
    *described = nb::str(code);
  }
  return *described;
}

template <class Struct>
class Record {
 public:
  Record(nb::module_& plan, const char* name) {
    nb::dict description;
    description["names"] = names_, description["formats"] = formats_, description["offsets"] = offsets_;
    description["itemsize"] = sizeof(Struct);
    plan.attr(name) = format<Struct>() = description;
  }

  template <class T>
  Record& operator()(const char* name, T Struct::* member) {
    const Struct probe = {};
    names_.append(name), formats_.append(format<T>());
    offsets_.append(reinterpret_cast<const char*>(&(probe.*member)) - reinterpret_cast<const char*>(&probe));
    return *this;
  }

 private:
  nb::list names_, formats_, offsets_;
};

#define FIELD(name) (#name, &Struct::name)
#define RECORD(Name, fields)            \
  {                                     \
    using Struct = Name;                \
    Record<Struct>{plan, #Name} fields; \
  }

void bind_records(nb::module_& plan) {
  // clang-format off
  RECORD(Buffer, FIELD(offset) FIELD(lines) FIELD(tag))
  RECORD(Convolution, FIELD(conv_rows) FIELD(conv_state))
  RECORD(Published, FIELD(activated_rows) FIELD(conv) FIELD(stream))
  RECORD(Selected, FIELD(tiles) FIELD(blocks) FIELD(width) FIELD(chunks))
  RECORD(GemvTiling, FIELD(tiles_per_chunk) FIELD(slots_per_chunk) FIELD(chunk_bytes) FIELD(shortfall) FIELD(tile_chunks)
               FIELD(slot_chunks) FIELD(batch_tiles) FIELD(last_blocks))
  RECORD(Gemv, FIELD(tiling) FIELD(blocks) FIELD(block_bytes) FIELD(weights) FIELD(factors) FIELD(order) FIELD(norm)
                  FIELD(taps) FIELD(bias) FIELD(rows) FIELD(columns) FIELD(gain) FIELD(eps) FIELD(published)
                  FIELD(selected) FIELD(logits_row) FIELD(layout) FIELD(norm_width) FIELD(prologue) FIELD(epilogue))
  RECORD(Embed, FIELD(weights) FIELD(factors) FIELD(layout) FIELD(columns) FIELD(blocks) FIELD(scale)
                FIELD(feeds_mtp))
  RECORD(Join, FIELD(embedding_norm) FIELD(last_norm) FIELD(hidden_norm) FIELD(columns) FIELD(eps))
  RECORD(Attention, FIELD(query_norm) FIELD(key_norm) FIELD(turns) FIELD(head_dim) FIELD(rotating_pairs) FIELD(group)
                    FIELD(groups_per_kv_head) FIELD(pass_tokens) FIELD(passes) FIELD(query_stride) FIELD(key_offset)
                    FIELD(value_offset) FIELD(key_row) FIELD(value_row) FIELD(splits) FIELD(round_tiles) FIELD(eps)
                    FIELD(scale) FIELD(window) FIELD(rotary_scale) FIELD(tanh_scale))
  RECORD(Delta, FIELD(decay) FIELD(key_heads) FIELD(value_heads) FIELD(key_dim) FIELD(value_dim) FIELD(a_offset)
                FIELD(b_offset) FIELD(tiled) FIELD(state))
  RECORD(Router, FIELD(experts) FIELD(top_k) FIELD(renormalize) FIELD(gate_offset))
  RECORD(Sample, FIELD(partials) FIELD(counts) FIELD(draft) FIELD(logits_row))
  RECORD(Phase, FIELD(kind) FIELD(follows_few) FIELD(queue) FIELD(ahead) FIELD(index) FIELD(tokens) FIELD(pool)
                FIELD(input) FIELD(side) FIELD(output) FIELD(gemv) FIELD(embed) FIELD(join) FIELD(attention)
                FIELD(delta) FIELD(router) FIELD(sample))
  RECORD(WorkRange, FIELD(first) FIELD(count) FIELD(next))
  RECORD(HostFlags, FIELD(cancel) FIELD(status))
  RECORD(Sampling, FIELD(seed) FIELD(temperature) FIELD(top_p) FIELD(repetition_penalty) FIELD(top_k))
  RECORD(Pages, FIELD(pool) FIELD(pool_rows) FIELD(page_rows) FIELD(head_dim) FIELD(tile_shift))
  RECORD(Options, FIELD(any) FIELD(gelu) FIELD(logit_cap) FIELD(temperature) FIELD(temperature_period))
  RECORD(Sequence, FIELD(position) FIELD(is_long) FIELD(tables) FIELD(state) FIELD(sampling) FIELD(stop_tokens)
                   FIELD(stop_count) FIELD(seen) FIELD(appended) FIELD(status))
  RECORD(Drafting, FIELD(drafter) FIELD(mtp_offset) FIELD(history))
  RECORD(Launch, FIELD(phases) FIELD(ranges) FIELD(exchange) FIELD(residual) FIELD(tokens) FIELD(residual_stride)
                 FIELD(phase_count) FIELD(vocabulary) FIELD(input_bytes) FIELD(slots) FIELD(laps_per_slot)
                 FIELD(patience) FIELD(pages) FIELD(options) FIELD(only_layout) FIELD(sequences) FIELD(drafting)
                 FIELD(steps) FIELD(prompt) FIELD(logits) FIELD(all_logits) FIELD(host_flags) FIELD(timeline))
  // clang-format on
}

void bind_enums(nb::module_& plan) {
  nb::enum_<Kind>(plan, "Kind", nb::is_arithmetic())
      .value("SAMPLE", Kind::kSample)
      .value("EMBED", Kind::kEmbed)
      .value("GEMV", Kind::kGemv)
      .value("ATTENTION", Kind::kAttention)
      .value("MERGE", Kind::kMerge)
      .value("DELTA", Kind::kDelta)
      .value("ROUTER", Kind::kRouter)
      .value("DRAFT", Kind::kDraft)
      .value("JOIN", Kind::kJoin);
  nb::enum_<Drafter>(plan, "Drafter", nb::is_arithmetic())
      .value("NONE", Drafter::kNone)
      .value("NGRAM", Drafter::kNgram)
      .value("MTP", Drafter::kMtp);
  nb::enum_<Prologue>(plan, "Prologue", nb::is_arithmetic())
      .value("PLAIN", Prologue::kPlain)
      .value("NORM", Prologue::kNorm)
      .value("GATED", Prologue::kGated)
      .value("SELECTED", Prologue::kSelected)
      .value("SANDWICH", Prologue::kSandwich);
  nb::enum_<Epilogue>(plan, "Epilogue", nb::is_arithmetic())
      .value("RESIDUAL", Epilogue::kResidual)
      .value("SWIGLU", Epilogue::kSwiglu)
      .value("PUBLISH", Epilogue::kPublish)
      .value("LOGITS", Epilogue::kLogits)
      .value("SHARED_EXPERT", Epilogue::kSharedExpert)
      .value("SELECTED_SWIGLU", Epilogue::kSelectedSwiglu)
      .value("SELECTED_SUM", Epilogue::kSelectedSum);
  nb::enum_<Status>(plan, "Status", nb::is_arithmetic())
      .value("OK", Status::kOk)
      .value("TIMED_OUT", Status::kTimedOut)
      .value("NON_FINITE", Status::kNonFinite);
}

}  // namespace

void bind_plan(nb::module_ plan) {
  bind_records(plan);
  bind_enums(plan);
  const std::pair<const char*, int> constants[] = {
      {"EPILOGUE_THREADS", kEpilogueThreads},
      {"PRODUCERS", kProducers},
      {"MAX_TOKENS", kMaxTokens},
      {"MMA_TOKENS", kMmaTokens},
      {"WAS_DRAFTED", kWasDrafted},
      {"SLOT_BYTES", kSlotBytes},
      {"MAX_SLOTS", kMaxSlots},
      {"CONTROL_BYTES", kControlBytes},
      {"LINE_WORDS", kLineWords},
      {"COPIES", kCopies},
      {"CHUNK_COLUMNS", kChunkColumns},
      {"MAX_SLOT_CHUNKS", kMaxSlotChunks},
      {"BATCH_CHUNKS", kBatchChunks},
      {"LOGIT_ROWS", kLogitRows},
      {"UNIT", kUnit},
      {"MAX_HEAD_DIM", kMaxHeadDim},
      {"MAX_GROUP", kMaxGroup},
      {"MAX_SPLITS", kMaxSplits},
      {"ROUND_TOKENS", kRoundTokens},
      {"PAGE_TOKENS", kPageTokens},
      {"POOL_MARGIN", kPoolMargin},
      {"RING_ALIGNMENT", kRingAlignment},
      {"QUERY_BYTES", kQueryBytes},
      {"PARTIAL_EXTRA", kPartialExtra},
      {"MAX_KEY_DIM", kMaxKeyDim},
      {"MAX_VALUE_DIM", kMaxValueDim},
      {"TAPS", kTaps},
      {"MAX_EXPERTS", kMaxExperts},
      {"MAX_SELECTED", kMaxSelected},
      {"SELECTED_CHUNKS", kSelectedChunks},
      {"PARTIAL_RESULT_WORDS", kPartialResultWords},
      {"BINS", kBins},
      {"TILE_ROWS", Dense::kTileRows},
      {"COLUMN_MULTIPLE", Dense::kColumnMultiple},
  };
  for (const auto& [name, value] : constants) plan.attr(name) = value;
}

}  // namespace nybble
