// Finds the phase and the module that a call belongs to.
#pragma once

#include <string_view>

#include "meter/entry.h"

namespace tilewave::binding::meter {

// What Python knows this thread to be doing, as depths, since each can nest.
struct ThreadMarks {
  int recomputing = 0;
  // The work is none of the model's, as when a compiler times products, or is counted as a whole.
  int ignoring = 0;
  // Inductor's code may pass a buffer that it refills to an operator that attends from within.
  int refilling = 0;
};

ThreadMarks& thread_marks();

// Completes the key of a call that has returned, and records it.
void attribute_and_record(Entry entry);

// Lists a call that may hold work. Its name must last as long as the process.
void record_uncounted(std::string_view name, c10::Device device);

}  // namespace tilewave::binding::meter
