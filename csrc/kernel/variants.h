// The kinds of call that the one source is specialised for.
#pragma once

#include "../runtime/plan.h"
#include "vector.h"

namespace qknorm {
namespace {

enum Form : unsigned {
  kGemma = 0,  // RMSNorm of each head, before a RoPE that pairs the two halves
  kCentred = 1,
  kAfterRope = 2,
  kInterleaved = 4,
  kNoNorm = 8,
};

// A variant answers the kernel's questions about a call's form. This one does so at run time.
struct AnyVariant {
  static constexpr int64_t kDim = 0;
  unsigned form;
  int64_t to_second = 0;  // slots from a pair's angles to its second channel's, if those differ
  QKNORM_INLINE bool is(Form which) const { return form & which; }
  using Unrotated = AnyVariant;
};

AnyVariant variant_of(const Settings& s) {
  const unsigned pairing = s.interleaved * kInterleaved;
  if (s.kind == NormKind::none) return {kNoNorm | pairing};
  return {(s.kind == NormKind::layer) * kCentred | s.after_rope * kAfterRope | pairing};
}

// With `Dim`, the head has that many channels, and all of them rotate.
template <unsigned Forms, int64_t Dim = 0>
struct Fixed {
  static constexpr int64_t kDim = Dim, to_second = 0;
  static constexpr unsigned form = Forms;
  QKNORM_INLINE explicit Fixed(AnyVariant) {}
  static constexpr bool is(Form which) { return form & which; }
  using Unrotated = Fixed<Forms & kCentred>;  // all that matters to channels that do not rotate
};

template <class... Variants>
struct List {};

// The forms that models use, at any size. Gemma's gains another tenth from a size that is known.
using Specialised = List<Fixed<kGemma, 64>, Fixed<kGemma, 128>, Fixed<kGemma, 256>, Fixed<kGemma>,
                         Fixed<kInterleaved>, Fixed<kCentred>, Fixed<kCentred | kInterleaved>,
                         Fixed<kAfterRope>, Fixed<kAfterRope | kInterleaved>>;

}  // namespace
}  // namespace qknorm
