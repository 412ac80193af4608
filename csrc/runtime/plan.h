// What a kernel is handed: a call in one standard form, cut into tasks, with its working memory.
//
// Kernels are compiled with different instruction sets, so this header defines no function. An
// inline one shared between them could be linked in its AVX-512 form and run on any CPU.
#pragma once

#include "call.h"

namespace qknorm {

// The most channels that any kernel takes in one chunk. Tables are padded to it.
constexpr int64_t kWidestChunk = 64;

constexpr int64_t kCacheLine = 64;

constexpr int64_t kMostBatchHeads = 64;

// How many neighbouring positions share one evaluation of sine and cosine.
constexpr int kFinePositions = 8;
// How many of a token's positions keep their last evaluation. M-RoPE has three.
constexpr int kCoarseRows = 4;

// Turns per position, modulo one, of each pair of channels. In fixed point, whole turns fall away
// as the product with a position overflows, so that far positions cost nothing extra.
struct Frequencies {
  const std::uint64_t* exact;   // in units of 2^-64
  const std::uint32_t* coarse;  // in units of 2^-32, rounded
  const float* remainder;       // what `coarse` lost, in its units
};

// Byte offsets into a worker's memory.
struct Scratch {
  struct PerSide {
    int64_t weight, bias;    // multipliers and biases, times the query scale
    int64_t dweight, dbias;  // gradients of the last few tokens, each as far from its table
    int64_t live;            // 1 in the lanes that hold a channel
  } sides[3];
  int64_t share;  // the tasks that the worker has left
  int64_t angles, angle_parts;
  int64_t second_angles;  // those of each pair's second channel, from a full-width table
  int64_t axes;           // each pair's, in the place of its cosine
  int64_t row;            // a contiguous copy of a strided weight or table
  int64_t x, dy, out;     // contiguous copies of a token's strided heads
  int64_t staging;        // a batch's results
  int64_t rescaled;       // heads whose squares left the floating-point range
  int64_t size;
};

// The heads that are measured before they are written: so many lines, of so many each.
struct BatchShape {
  int64_t lines, heads;
  bool is_long;  // its groups are too long for that, and are taken one by one
};

// How results reach memory. Streaming goes past the cache, and so saves reading each line first.
enum class Stores {
  cached,
  streamed,
  staged,   // streamed from a buffer, a batch at a time, since chunks do not fill whole lines
  rounded,  // to float8, from a buffer in float32
};

// Byte offsets into a task's sums of weight gradients, in float64. They belong to the task, so that
// the result is the same whichever worker takes it.
struct GradientSums {
  struct PerSide {
    int64_t dweight, dbias;
  } sides[3];
  int64_t size;
};

// Every array of `call` is indexed [token axes..., head, channel], and weights [head, channel].
// A cache has [block, place] for its token axes, and a table that is looked up has [position].
// Positions end in an axis for those of one token.
struct Plan {
  Call call;
  DType dtype;
  int token_axes;
  int64_t token_shape[kMaxAxes];
  int64_t tokens, head_dim;  // the second is of queries and keys
  int64_t slots;             // the length of one head's row in a table
  int64_t run;               // how many neighbouring tokens are taken together
  bool by_head;              // whether those are taken one head after another
  int64_t angle_heads;       // how many rows of angles a token has
  bool full_table;           // it has an entry for each channel, and not for each pair
  BatchShape batches[3];
  int workers, tasks;
  int64_t task_tokens;  // of each task but the last
  Stores stores[3];
  bool is_large;       // its results are not worth keeping in the cache
  bool copies_values;  // bit for bit, with no arithmetic
  Frequencies frequencies;
  Scratch scratch;
  GradientSums sums;
  char* memory;  // `scratch.size` bytes for each worker, then `sums.size` for each task
};

struct Kernel {
  void (*run)(const Plan&, int worker);
  void (*finish)(const Plan&);  // adds up the tasks' weight gradients
};

}  // namespace qknorm
