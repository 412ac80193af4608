#include "frequencies.h"

#include <cmath>

namespace qknorm {

FrequencyTable::FrequencyTable(const Settings& s)
    : base_(s.base),
      factor_(s.factor),
      rotary_dim_(s.rotary_dim),
      exact_(s.rotary_dim / 2 + kWidestChunk),
      coarse_(exact_.size()),
      remainder_(exact_.size()) {
  constexpr long double turn = 6.283185307179586476925286766559L;
  for (int64_t i = 0; i < s.rotary_dim / 2; ++i) {
    const long double turns = 1 / turn / s.factor / std::pow(s.base, 2.0 * i / s.rotary_dim);
    exact_[i] = std::isfinite(turns) ? std::uint64_t(std::fmod(turns, 1.0L) * 0x1p64L) : 0;
    coarse_[i] = std::uint32_t((exact_[i] + 0x80000000u) >> 32);
    remainder_[i] = float(std::int32_t(exact_[i])) * 0x1p-32f;
  }
}

std::shared_ptr<const FrequencyTable> FrequencyTable::of(const Settings& s) {
  constexpr std::size_t kRemembered = 8;
  thread_local std::vector<std::shared_ptr<const FrequencyTable>> recent;
  for (const auto& table : recent) {
    if (table->base_ == s.base && table->factor_ == s.factor &&
        table->rotary_dim_ == s.rotary_dim) {
      return table;
    }
  }
  if (recent.size() == kRemembered) recent.erase(recent.begin());
  return recent.emplace_back(std::make_shared<const FrequencyTable>(s));
}

}  // namespace qknorm
