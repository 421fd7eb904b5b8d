// The parts of nybble._core.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include "view.h"

namespace nybble {

// A view that keeps its array alive.
struct Borrowed : View {
  nanobind::object owner;
};

// Lets other Python threads run. Before 3.14, a daemon thread that asks for the GIL while the interpreter exits is
// unwound by force, which aborts the process in frames like ours. This one sleeps until the process is gone.
class Unlocked {
 public:
  ~Unlocked() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

// Gives Python the decode plan's constants, its enums, and its structs as descriptions of NumPy dtypes.
void bind_plan(nanobind::module_ plan);

void bind_ops(nanobind::module_ module);
void bind_ngram(nanobind::module_ module);

void* xla_handler();

}  // namespace nybble
