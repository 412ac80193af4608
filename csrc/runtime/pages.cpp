#include "pages.h"

#include <cstdlib>
#include <string_view>

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace qknorm {

bool request_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] std::int64_t size) {
#if defined(__linux__)
  static const std::uintptr_t page = sysconf(_SC_PAGESIZE);
  const std::uintptr_t begin = (reinterpret_cast<std::uintptr_t>(data) + page - 1) / page * page;
  const std::uintptr_t end = (reinterpret_cast<std::uintptr_t>(data) + size) / page * page;
  if (end <= begin) return false;
  // An allocator hands out memory that is new or recycled as a whole, so one page tells.
  unsigned char resident = 0;
  void* middle = reinterpret_cast<void*>((begin + (end - begin) / 2) / page * page);
  if (mincore(middle, page, &resident) != 0 || (resident & 1)) return false;
  static const char* const setting = std::getenv("QKNORM_HUGE_PAGES");
  static const bool allowed = !setting || std::string_view(setting) != "0";
  if (allowed) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  return true;
#else
  return false;
#endif
}

}  // namespace qknorm
