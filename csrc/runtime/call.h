// One call of the op as plain data. The bindings fill it in; Python has already validated it.
#pragma once

#include <cstdint>

namespace qknorm {

using std::int64_t;

enum class DType { f32, f64, f16, bf16, e4m3, e5m2, signed_int, unsigned_int, other };

// NumPy's limit, and room for the two axes that a plan may add.
constexpr int kMaxAxes = 66;

struct Array {
  bool present = false;
  char* data = nullptr;
  DType dtype = DType::other;
  int item_size = 0;
  int axes = 0;
  int64_t shape[kMaxAxes];
  int64_t strides[kMaxAxes];  // in bytes
};

enum class NormKind { none, rms, layer };

// Field for field the `Settings` of qknorm/_spec/call.py.
struct Settings {
  NormKind kind;
  double eps;
  double weight_offset;
  bool whole_projection;
  bool after_rope;
  int64_t rotary_dim;  // 0 for no rotation
  bool interleaved;
  double base;
  double factor;
  double query_scale;
  bool has_head_axis;  // false for rms_norm
  double magnitude;
  const double* frequencies;  // one for each pair, or null for the powers of `base`
  const int64_t* axes;        // for each pair, its index along the first axis of positions; or null
};

// The queries, the keys, or the values of qk_norm_into_cache. A side without `x` is skipped.
struct Side {
  Array x, weight, bias;
  Array out;                 // the result, a paged cache, or in the backward pass the gradient of x
  Array dy, dweight, dbias;  // backward only; the last two are contiguous
  // A float8 `out` takes the result over a float32 scale: this array's, or else the number.
  Array scales;
  double scale = 1;
};

constexpr int kKeys = 1, kValues = 2;

struct Call {
  Settings settings, value_settings{};
  bool backward = false;
  Side sides[3];
  Array positions, cos, sin;  // with all three, the positions are rows of the table
  Array slots;                // with these, the `out` of keys and values is a paged cache
};

}  // namespace qknorm
