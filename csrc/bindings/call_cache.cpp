#include "call_cache.h"

#include <nanobind/stl/vector.h>

#include <string>
#include <utility>

#include "shutdown.h"

namespace nb = nanobind;

namespace qknorm {
namespace {

// A chain that is full starts afresh, which bounds both memory and the search.
constexpr int kChains = 256, kLongestChain = 16;

// Never changed once made. Comparing options runs Python, and so lets other threads store calls.
struct Entry {
  std::string signature;
  nb::tuple options;
  std::shared_ptr<const PreparedCall> prepared;
  std::shared_ptr<const Entry> next;
  int length;
};

// Never freed: at exit, the interpreter that owns these objects is already gone.
auto* const chains = new std::shared_ptr<const Entry>[kChains];

std::shared_ptr<const Entry>& chain_of(std::string_view signature) {
  return chains[std::hash<std::string_view>{}(signature) % kChains];
}

bool matches(const nb::tuple& known, nb::handle options) {
  if (PyTuple_GET_SIZE(options.ptr()) != PyTuple_GET_SIZE(known.ptr())) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(known.ptr()); ++i) {
    const nb::handle a = PyTuple_GET_ITEM(known.ptr(), i), b = PyTuple_GET_ITEM(options.ptr(), i);
    if (a.is(b)) continue;
    if (!a.type().is(b.type())) return false;
    const int equal = outliving_python(PyObject_RichCompareBool, a.ptr(), b.ptr(), Py_EQ);
    if (equal < 0) throw nb::python_error();
    if (!equal) return false;
  }
  return true;
}

Settings read_settings(const nb::tuple& s) {
  if (s.size() != 14) throw nb::type_error("the kernel got the wrong settings");
  return {NormKind(nb::cast<int>(s[0])),
          nb::cast<double>(s[1]),
          nb::cast<double>(s[2]),
          nb::cast<bool>(s[3]),
          nb::cast<bool>(s[4]),
          nb::cast<int64_t>(s[5]),
          nb::cast<bool>(s[6]),
          nb::cast<double>(s[7]),
          nb::cast<double>(s[8]),
          nb::cast<double>(s[9]),
          nb::cast<bool>(s[10]),
          nb::cast<double>(s[11]),
          nullptr,
          nullptr};
}

// Keeps a tuple with an item for each pair in `items`, and points to them. None gives null.
template <class Item>
const Item* for_each_pair(nb::handle given, const Settings& settings, std::vector<Item>& items) {
  if (given.is_none()) return nullptr;
  items = nb::cast<std::vector<Item>>(given);
  if (int64_t(items.size()) != settings.rotary_dim / 2) {
    throw nb::type_error("the kernel got the wrong number of frequencies or axes");
  }
  return items.data();
}

}  // namespace

PreparedCall::PreparedCall(nb::handle prepared)
    : settings(read_settings(nb::cast<nb::tuple>(prepared[0]))),
      allocators(nb::cast<nb::tuple>(prepared[1])),
      after(prepared[2]),
      launch(prepared[3]) {
  const auto cache = nb::cast<nb::tuple>(prepared[4]);
  k_scale = nb::cast<double>(cache[0]), v_scale = nb::cast<double>(cache[1]);
  value_settings.kind = NormKind(nb::cast<int>(cache[2]));
  value_settings.eps = nb::cast<double>(cache[3]);
  value_settings.whole_projection = nb::cast<bool>(cache[4]);
  settings.frequencies = for_each_pair(nb::object(prepared[0][12]), settings, frequencies);
  settings.axes = for_each_pair(nb::object(prepared[0][13]), settings, axes);
}

std::shared_ptr<const PreparedCall> call_cache::lookup(std::string_view signature,
                                                       nb::handle options) {
  const std::shared_ptr<const Entry> chain = chain_of(signature);
  for (const Entry* entry = chain.get(); entry; entry = entry->next.get()) {
    if (entry->signature == signature && matches(entry->options, options)) return entry->prepared;
  }
  return nullptr;
}

void call_cache::store(std::string_view signature, const nb::tuple& options, nb::handle prepared) {
  auto call = std::make_shared<const PreparedCall>(prepared);
  std::shared_ptr<const Entry>& chain = chain_of(signature);
  const auto older = chain;  // kept until the new entry is in place, since freeing it runs Python
  const bool full = !older || older->length == kLongestChain;
  chain =
      std::make_shared<const Entry>(Entry{std::string(signature), options, std::move(call),
                                          full ? nullptr : older, full ? 1 : older->length + 1});
}

void call_cache::clear() {
  for (int i = 0; i < kChains; ++i) std::exchange(chains[i], nullptr);
}

}  // namespace qknorm
