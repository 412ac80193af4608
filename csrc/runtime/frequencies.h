// RoPE's frequencies in the kernel's fixed-point form.
#pragma once

#include <memory>
#include <vector>

#include "plan.h"

namespace qknorm {

class FrequencyTable {
 public:
  // Each thread remembers its last few: the powers would take longer than a decode step.
  static std::shared_ptr<const FrequencyTable> of(const Settings& settings);

  explicit FrequencyTable(const Settings& settings);
  Frequencies view() const { return {exact_.data(), coarse_.data(), remainder_.data()}; }

 private:
  bool is_for(const Settings& settings) const;

  double base_, factor_;
  int64_t rotary_dim_;
  std::vector<double> given_;
  std::vector<std::uint64_t> exact_;
  std::vector<std::uint32_t> coarse_;
  std::vector<float> remainder_;
};

}  // namespace qknorm
