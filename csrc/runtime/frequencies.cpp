#include "frequencies.h"

#include <algorithm>
#include <cmath>

namespace qknorm {

FrequencyTable::FrequencyTable(const Settings& s)
    : base_(s.base),
      factor_(s.factor),
      rotary_dim_(s.rotary_dim),
      given_(s.frequencies, s.frequencies + (s.frequencies ? s.rotary_dim / 2 : 0)),
      exact_(s.rotary_dim / 2 + kWidestChunk),
      coarse_(exact_.size()),
      remainder_(exact_.size()) {
  constexpr long double turn = 6.283185307179586476925286766559L;
  for (int64_t i = 0; i < s.rotary_dim / 2; ++i) {
    const long double frequency =
        s.frequencies ? s.frequencies[i] : 1.0L / std::pow(s.base, 2.0 * i / s.rotary_dim);
    const long double turns = std::abs(frequency) / s.factor / turn;
    exact_[i] = std::isfinite(turns) ? std::uint64_t(std::fmod(turns, 1.0L) * 0x1p64L) : 0;
    if (frequency < 0) exact_[i] = -exact_[i];
    coarse_[i] = std::uint32_t((exact_[i] + 0x80000000u) >> 32);
    remainder_[i] = float(std::int32_t(exact_[i])) * 0x1p-32f;
  }
}

bool FrequencyTable::is_for(const Settings& s) const {
  return base_ == s.base && factor_ == s.factor && rotary_dim_ == s.rotary_dim &&
         given_.empty() == !s.frequencies &&
         std::equal(given_.begin(), given_.end(), s.frequencies);
}

std::shared_ptr<const FrequencyTable> FrequencyTable::of(const Settings& s) {
  constexpr std::size_t kRemembered = 8;
  thread_local std::vector<std::shared_ptr<const FrequencyTable>> recent;
  for (const auto& table : recent) {
    if (table->is_for(s)) return table;
  }
  if (recent.size() == kRemembered) recent.erase(recent.begin());
  return recent.emplace_back(std::make_shared<const FrequencyTable>(s));
}

}  // namespace qknorm
