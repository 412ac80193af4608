// Once Python is finalising, it ends a daemon thread that asks for the GIL, by unwinding its stack.
// Through our frames that would abort the process, or free objects without the GIL. Such a thread
// sleeps instead until the process is gone, as it does by itself from Python 3.14 on.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace qknorm {

// Calls a function of Python's C API that may take the GIL anew.
template <class Function, class... Arguments>
auto outliving_python(Function function, Arguments... arguments) {
  struct Guard {
    bool unwinding = true;
    ~Guard() {
      while (unwinding) pause();
    }
  } guard;
  const auto result = function(arguments...);
  guard.unwinding = false;
  return result;
}

class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ~ReleasedGil() noexcept(false) {
    outliving_python([this] { return PyEval_RestoreThread(state_), true; });
  }

 private:
  PyThreadState* state_;
};

}  // namespace qknorm
