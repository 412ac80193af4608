// A worker's tables: weights, angles and gradient sums, in the lane order in which heads are
// loaded.
#pragma once

#include "angles.h"
#include "channels.h"

namespace qknorm {
namespace {

// Each weight-like array has the dtype of q, or float32.
template <class Format>
class Tables {
 public:
  using Real = typename Format::Real;

  Tables(const Plan& plan, int worker)
      : plan_(plan),
        memory_(plan.memory + worker * plan.scratch.size),
        channels_{plan.head_dim, plan.call.settings.rotary_dim / 2,
                  plan.call.settings.interleaved} {}

  template <class T>
  T* at(int64_t offset) const {
    return reinterpret_cast<T*>(memory_ + offset);
  }

  // table = (offset + array) * scale, or the scale alone without an array.
  void fill(int64_t table, const Array& array, double offset, double scale) const {
    Real* to = at<Real>(table);
    if (!array.present) {
      for (int64_t i = 0; i < plan_.slots; ++i) to[i] = Real(scale);
      return;
    }
    for (int64_t h = 0; h < array.shape[0]; ++h, to += plan_.slots) {
      read(array, array.data + h * array.strides[0], plan_.head_dim,
           [&](auto format, const char* row) {
             channels_.walk<Real>([&](auto chunk) QKNORM_LAMBDA {
               using P = typename decltype(chunk)::P;
               const P w = chunk.template load<decltype(format)>(row);
               const P plain{with_plain_nans(w.a), with_plain_nans(w.b)};
               ((plain + P::all(Real(offset))) * P::all(Real(scale))).put(to + chunk.slot);
             });
           });
    }
  }

  void mark_live_lanes(int64_t table, Channels channels) const {
    alignas(kVectorBytes) float ones[Pair<Real>::kSize];
    for (float& one : ones) one = 1;
    channels.walk<Real>([&](auto chunk) {
      chunk.first = chunk.second = 0;
      chunk.template load<Float32For<Format>>(reinterpret_cast<const char*>(ones))
          .put(at<Real>(table) + chunk.slot);
    });
  }

  void mark_axes() const {
    const int64_t* axes = plan_.call.settings.axes;
    Real* row = at<Real>(plan_.scratch.row);
    for (int64_t i = 0; i < plan_.slots; ++i) row[i] = i < channels_.pairs ? Real(axes[i]) : 0;
    channels_.walk_rotated<Real>([&](auto chunk) {
      const auto own = load_vector<typename decltype(chunk)::P::Part>(row + chunk.slot / 2);
      store_vector(at<Real>(plan_.scratch.axes) + chunk.slot,
                   chunk.template in_lane_order<Format>(own));
    });
  }

  // A position is a multiple of kFinePositions plus a rest. In a run of tokens, the angles of both
  // parts are at hand, and one turn adds them: that is a seventh of the work of a series.
  // Axis 0 sets every pair, and each later one its own.
  void set_angles(int64_t token, std::int32_t position, int64_t axis) {
    const std::int32_t fine = position & (kFinePositions - 1), coarse = position - fine;
    Real* const parts = at<Real>(plan_.scratch.angle_parts);
    Real* coarse_angles = parts + axis % kCoarseRows * plan_.slots;
    Real* fine_angles = parts + (kCoarseRows + fine) * plan_.slots;
    if (std::int32_t& known = coarse_[axis % kCoarseRows]; coarse != known) {
      compute_angles(coarse_angles, known = coarse, Real(plan_.call.settings.magnitude));
    }
    if (!has_fine_[fine]) compute_angles(fine_angles, fine, 1);
    has_fine_[fine] = true;
    Real* to = at<Real>(plan_.scratch.angles) + token * plan_.slots;
    channels_.walk_rotated<Real>([&](auto chunk) QKNORM_LAMBDA {
      auto angles =
          turn<false>(chunk.at(coarse_angles), chunk.at(fine_angles), chunk.at(fine_angles));
      if (axis > 0) {
        const auto axes = chunk.at(at<Real>(plan_.scratch.axes)).a;
        const auto old = chunk.at(to);
        angles = {where_equal(axes, Real(axis), angles.a, old.a),
                  where_equal(axes, Real(axis), angles.b, old.b)};
      }
      angles.put(to + chunk.slot);
    });
  }

  // A token's rows of a RopeTable. `part` is 0 for the cosines and 1 for the sines. Returns whether
  // both channels of each pair have the same entry.
  bool copy_angles(int64_t token, const Array& array, const char* from, int part) const {
    const int64_t heads = plan_.angle_heads, distance = to_second();
    Real* to = at<Real>(plan_.scratch.angles) + token * heads * plan_.slots;
    Words differences{};
    for (int64_t h = 0; h < heads; ++h, to += plan_.slots, from += array.strides[array.axes - 2]) {
      read(array, from, array.shape[array.axes - 1], [&](auto format, const char* row) {
        Channels(channels_).walk_rotated<Real>([&](auto chunk) QKNORM_LAMBDA {
          Real* place = to + chunk.slot + part * decltype(chunk)::P::kSize / 2;
          if (!plan_.full_table) {
            const auto values = chunk.template load_per_pair<decltype(format)>(row);
            return store_vector(place, with_plain_nans(values));
          }
          const auto both = chunk.template load<decltype(format)>(row);
          store_vector(place, with_plain_nans(both.a));
          store_vector(place + distance, with_plain_nans(both.b));
          differences |= differing_bits(both.a, both.b);
        });
      });
    }
    return !plan_.full_table || all_set(differences == 0);
  }

  int64_t to_second() const {
    return (plan_.scratch.second_angles - plan_.scratch.angles) / int64_t(sizeof(Real));
  }

  void clear_recent(const Array& parameter, int64_t recent) const {
    const int64_t n = (parameter.present ? parameter.shape[0] : 1) * plan_.slots;
    __builtin_memset(at<Real>(recent), 0, n * sizeof(Real));
  }

  double* sums(int task, int64_t offset) const {
    char* first = plan_.memory + plan_.workers * plan_.scratch.size;
    return reinterpret_cast<double*>(first + task * plan_.sums.size + offset);
  }

  void flush_gradient(const Array& gradient, int64_t recent, double* __restrict to) const {
    if (!gradient.present) return;
    Real* __restrict from = at<Real>(recent);
    for (int64_t i = 0, n = gradient.shape[0] * plan_.slots; i < n; ++i) {
      to[i] += from[i];
      from[i] = 0;
    }
  }

  // Adds up the tasks' sums, always in the same order, and rounds once.
  void write_gradient(const Array& gradient, int64_t recent, int64_t sum, double scale) const {
    if (!gradient.present) return;
    const int64_t n = gradient.shape[0] * plan_.slots;
    double* total = sums(0, sum);
    for (int task = 1; task < plan_.tasks; ++task) {
      const double* part = sums(task, sum);
      for (int64_t i = 0; i < n; ++i) total[i] += part[i];
    }
    Real* table = at<Real>(recent);
    for (int64_t i = 0; i < n; ++i) table[i] = Real(total[i] * scale);
    with_format(gradient, [&](auto format) {
      for (int64_t h = 0; h < gradient.shape[0]; ++h) {
        channels_.walk<Real>([&](auto chunk) {
          chunk.template store<decltype(format)>(gradient.data + h * gradient.strides[0],
                                                 chunk.at(table + h * plan_.slots));
        });
      }
    });
  }

 private:
  void compute_angles(Real* to, std::int32_t position, Real magnitude) const {
    const Frequencies frequencies = plan_.frequencies;
    channels_.walk_rotated<Real>([&](auto chunk) QKNORM_LAMBDA {
      auto angles = angles_at<Real, decltype(chunk)::kFull>(frequencies, chunk.slot / 2, position);
      angles = {chunk.template in_lane_order<Format>(angles.a),
                chunk.template in_lane_order<Format>(angles.b)};
      (angles * angles.all(magnitude)).put(to + chunk.slot);
    });
  }

  template <class Use>
  static void with_format(const Array& array, Use use) {
    array.dtype == DType::f32 ? use(Float32For<Format>{}) : use(Format{});
  }

  // Calls use(format, row) with `count` contiguous elements from the last axis of `array`.
  template <class Use>
  void read(const Array& array, const char* row, int64_t count, Use use) const {
    with_format(array, [&](auto format) {
      constexpr int item_size = decltype(format)::kItemSize;
      if (const int64_t stride = array.strides[array.axes - 1]; stride != item_size) {
        gather<item_size>(at<char>(plan_.scratch.row), row, stride, count);
        row = at<char>(plan_.scratch.row);
      }
      use(format, row);
    });
  }

  const Plan& plan_;
  char* memory_;
  Channels channels_;
  std::int32_t coarse_[kCoarseRows] = {1, 1, 1, 1};  // no coarse part is 1
  bool has_fine_[kFinePositions] = {};
};

}  // namespace
}  // namespace qknorm
