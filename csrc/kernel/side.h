// One worker's work on the queries, the keys or the values: it cuts runs of tokens into tiles.
#pragma once

#include "../runtime/sizes.h"
#include "dispatch.h"
#include "tables.h"
#include "token_index.h"

namespace qknorm {
namespace {

#if defined(QKNORM_GENERIC)
constexpr bool kSpecialises = false;  // the fallback is not worth the build time
#else
constexpr bool kSpecialises = true;
#endif

double scale_of(const Plan& plan, int side) {
  return side == 0 ? plan.call.settings.query_scale : 1.0;
}

template <class Format, bool Backward>
class SideWorker {
  using Real = typename Format::Real;
  static constexpr int kItemSize = Format::kItemSize;
  // Weight gradients move to float64 after about this many terms.
  static constexpr int64_t kTermsPerFlush = 64;

 public:
  SideWorker(const Plan& plan, const Tables<Format>& tables, int which)
      : plan_(plan),
        tables_(tables),
        side_(plan.call.sides[which]),
        scratch_(plan.scratch.sides[which]),
        sums_(plan.sums.sides[which]),
        batch_(plan.batches[which]),
        tile_{variant_of(settings_of(plan.call, which))} {
    if (!side_.x.present || (which == kValues && plan.copies_values)) return;
    const Settings& settings = settings_of(plan.call, which);
    auto& t = tile_;
    t.dim = dim_of(side_), t.pairs = settings.rotary_dim / 2;
    tables.fill(scratch_.weight, side_.weight, settings.weight_offset, scale_of(plan, which));
    if (Backward) tables.clear_recent(side_.weight, scratch_.dweight);
    if (settings.kind == NormKind::layer) {
      tables.fill(scratch_.bias, side_.bias, 0, side_.bias.present ? scale_of(plan, which) : 0);
      if (Backward) tables.clear_recent(side_.bias, scratch_.dbias);
      tables.mark_live_lanes(scratch_.live, t.channels(t.variant));
    }

    any_strided_ =
        is_strided(side_.x) || is_strided(side_.out) || (Backward && is_strided(side_.dy));
    heads_ = side_.x.shape[plan.token_axes];
    const auto per_head = [&](const Array& parameter) {
      return parameter.present && parameter.shape[0] > 1 ? plan.slots : 0;
    };
    const auto per_token = [&](const Array& array) { return array.strides[array.axes - 3]; };
    head_.x = head_stride(side_.x), token_.x = per_token(side_.x);
    head_.out = head_stride(side_.out), token_.out = per_token(side_.out);
    if (Backward) head_.dy = head_stride(side_.dy), token_.dy = per_token(side_.dy);
    head_.weight = per_head(side_.weight), head_.bias = per_head(side_.bias);
    token_.angles = settings.rotary_dim ? plan.angle_heads * plan.slots : 0;
    head_.angles = plan.angle_heads > 1 ? plan.slots : 0;
    shares_parameters_ = !head_.weight || (side_.bias.present && !head_.bias);

    t.grid.heads = heads_, t.grid.line = token_, t.grid.head = head_;
    t.whole_projection = settings.whole_projection;
    t.eps = settings.eps;
    t.to_gradient = (scratch_.dweight - scratch_.weight) / int64_t(sizeof(Real));
    t.live = tables.template at<Real>(scratch_.live);
    t.rescaled = tables.template at<char>(plan.scratch.rescaled);
    const Stores stores = plan.stores[which];
    t.target = stores == Stores::streamed ? kStream : stores == Stores::rounded ? kFloat32 : kCache;
    if ((kStreams && stores == Stores::staged) || stores == Stores::rounded) {
      t.staging = tables.template at<char>(plan.scratch.staging);
    }
    t.side = &side_, t.is_large = plan.is_large;
    if (heads_ == 0) return;
    t.inverse_count = 1.0 / double((t.whole_projection ? heads_ : 1) * t.dim);
    t.batch_lines = batch_.lines, t.batch_heads = batch_.heads;
    t.x_ahead = token_.x * batch_.lines, t.dy_ahead = token_.dy * batch_.lines;
    choose_code(0);
  }

  // Tokens whose pairs have two angles each take the general code. The choice depends on the token
  // alone, and so do its bits.
  void choose_code(int64_t to_second) {
    using Variants = std::conditional_t<kSpecialises && sizeof(Real) == 4, Specialised, List<>>;
    tile_.variant.to_second = to_second;
    run_batch_ = batch_function<Format, Backward>(tile_, batch_.is_long, Variants{});
  }

  void begin(int task) { task_ = task; }

  // `count` tokens along the last token axis, from the `first` on.
  void run(const TokenIndex& index, int64_t first, int64_t count) {
    if (heads_ > 0) run(index, first, count, index.in(side_.out, first));
  }

  // With the result of the first going to `out`.
  void run(const TokenIndex& index, int64_t first, int64_t count, char* out) {
    if (heads_ == 0) return;
    const Rows<Real> rows{index.in(side_.x, first),
                          Backward ? index.in(side_.dy, first) : nullptr,
                          out,
                          tables_.template at<Real>(scratch_.weight),
                          tables_.template at<Real>(scratch_.bias),
                          tables_.template at<Real>(plan_.scratch.angles) + first * token_.angles};
    plan_.by_head ? run_by_head(rows, count) : run_by_token(rows, count);
  }

  void flush() {
    tables_.flush_gradient(side_.dweight, scratch_.dweight, tables_.sums(task_, sums_.dweight));
    tables_.flush_gradient(side_.dbias, scratch_.dbias, tables_.sums(task_, sums_.dbias));
    terms_ = 0;
  }

 private:
  void run_by_token(const Rows<Real>& rows, int64_t count) {
    const int64_t terms = shares_parameters_ ? heads_ : 1;
    const int64_t most = any_strided_ ? 1 : Backward ? 1 + (kTermsPerFlush - 1) / terms : count;
    for (int64_t done = 0; done < count; done += most) {
      tile_.grid.first = rows + token_ * done;
      tile_.grid.lines = count - done < most ? count - done : most;
      any_strided_ ? run_on_copies() : run_tile();
      count_terms(terms * tile_.grid.lines);
    }
  }

  void run_by_head(const Rows<Real>& rows, int64_t count) {
    tile_.grid.lines = 1, tile_.grid.heads = count, tile_.grid.head = token_;
    for (int64_t h = 0; h < heads_; ++h) {
      const bool last = h + 1 == heads_;
      tile_.grid.first = rows + head_ * h;
      tile_.x_ahead = last ? count * token_.x - h * head_.x : head_.x;
      tile_.dy_ahead = last ? count * token_.dy - h * head_.dy : head_.dy;
      run_tile();
      if (shares_parameters_ || last) count_terms(count);
    }
  }

  void run_tile() const { qknorm::run_tile<kItemSize>(tile_, run_batch_); }

  void count_terms(int64_t terms) {
    if (Backward && (terms_ += terms) >= kTermsPerFlush) flush();
  }

  static int64_t per_channel(const Array& array) { return array.strides[array.axes - 1]; }
  // A float8 result has a buffer of its own already.
  static bool is_strided(const Array& array) {
    return per_channel(array) != kItemSize && !is_float8(array);
  }

  int64_t head_stride(const Array& array) const {
    return is_strided(array) ? tile_.dim * kItemSize : array.strides[array.axes - 2];
  }

  // The kernel needs a head's channels side by side. Where they are not, it works on a copy.
  __attribute__((noinline)) void run_on_copies() {
    auto& first = tile_.grid.first;
    const int64_t row = tile_.dim * kItemSize;
    const auto gathered = [&](const Array& array, const char* from, int64_t spare) {
      if (!is_strided(array)) return from;
      char* to = tables_.template at<char>(spare);
      for (int64_t h = 0; h < heads_; ++h) {
        copy_strided<kItemSize>(to + h * row, kItemSize, from + h * array.strides[array.axes - 2],
                                per_channel(array), tile_.dim);
      }
      return static_cast<const char*>(to);
    };
    first.x = gathered(side_.x, first.x, plan_.scratch.x);
    if (Backward) first.dy = gathered(side_.dy, first.dy, plan_.scratch.dy);
    if (!is_strided(side_.out)) return run_tile();
    char* out = first.out;
    first.out = tables_.template at<char>(plan_.scratch.out);
    run_tile();
    for (int64_t h = 0; h < heads_; ++h) {
      copy_strided<kItemSize>(out + h * side_.out.strides[side_.out.axes - 2],
                              per_channel(side_.out), first.out + h * row, kItemSize, tile_.dim);
    }
  }

  const Plan& plan_;
  const Tables<Format>& tables_;
  const Side& side_;
  const Scratch::PerSide& scratch_;
  const GradientSums::PerSide& sums_;
  const BatchShape& batch_;
  Strides token_, head_;
  Tile<Real> tile_;
  BatchFunction<Real> run_batch_ = nullptr;
  int task_ = 0;
  int64_t heads_ = 0, terms_ = 0;
  bool any_strided_ = false, shares_parameters_ = false;
};

}  // namespace
}  // namespace qknorm
