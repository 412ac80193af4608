// The kinds of call that the one source is specialised for.
#pragma once

#include <type_traits>

#include "../runtime/plan.h"

namespace qknorm {
namespace {

enum Form : unsigned {
  kGemma = 0,  // RMSNorm of each head, before a RoPE that pairs the two halves
  kCentred = 1,
  kAfterRope = 2,
  kInterleaved = 4,
  kWholeProjection = 8,
  kNoNorm = 16,
};

// A variant answers the kernel's questions about a call. This one does so at run time.
struct AnyVariant {
  static constexpr int64_t kFixedDim = 0;
  static constexpr bool kShort = false;
  unsigned form;
  int64_t dim, pairs;

  explicit AnyVariant(const Plan& plan)
      : dim(plan.head_dim), pairs(plan.call.settings.rotary_dim / 2) {
    const Settings& s = plan.call.settings;
    form = (s.kind == NormKind::layer) * kCentred | s.after_rope * kAfterRope |
           s.interleaved * kInterleaved | s.whole_projection * kWholeProjection |
           (s.kind == NormKind::none) * kNoNorm;
  }
};

template <class Variant>
constexpr bool kIsGeneral = std::is_same_v<Variant, AnyVariant>;

// A head that rotates whole, with every answer known at compile time. Its loops unroll, and its
// tails vanish. A short group is one such head, whose sums need no float64.
template <int64_t Dim, unsigned Forms>
struct Fixed {
  static constexpr int64_t kFixedDim = Dim, dim = Dim, pairs = Dim / 2;
  static constexpr bool kShort = !(Forms & kWholeProjection);
  static constexpr unsigned form = Forms;
  explicit Fixed(const AnyVariant&) {}
};

// rms_norm.
struct Unrotated {
  static constexpr int64_t kFixedDim = 0, pairs = 0;
  static constexpr bool kShort = false;
  static constexpr unsigned form = kGemma;
  int64_t dim;
  explicit Unrotated(const AnyVariant& any) : dim(any.dim) {}
};

template <class... Variants>
struct List {};

// Each entry adds about two seconds to the build, so these are the forms that models use.
using Specialised =
    List<Unrotated, Fixed<64, kGemma>, Fixed<128, kGemma>, Fixed<256, kGemma>, Fixed<64, kCentred>,
         Fixed<128, kCentred>, Fixed<256, kCentred>, Fixed<64, kAfterRope>, Fixed<128, kAfterRope>,
         Fixed<256, kAfterRope>, Fixed<64, kWholeProjection>, Fixed<128, kWholeProjection>,
         Fixed<256, kWholeProjection>, Fixed<128, kCentred | kInterleaved>,
         Fixed<128, kAfterRope | kInterleaved>>;

template <class Variant>
bool fits(const AnyVariant& any) {
  const Variant v(any);
  return v.form == any.form && v.dim == any.dim && v.pairs == any.pairs;
}

}  // namespace
}  // namespace qknorm
