// Making the first write to a large new output cheaper.
#pragma once

#include <cstdint>

namespace qknorm {

// If this memory has no pages behind it yet, asks for huge ones and returns true. A fault for
// every 4 KB would otherwise take longer than the op itself.
bool request_huge_pages(char* data, std::int64_t size);

}  // namespace qknorm
