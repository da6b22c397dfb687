// The lock of the binding's process-wide state. It is never held over a call of an operator or of
// Python, so that one lock can serve all of it.
#pragma once

#include <pthread.h>

#include <mutex>

namespace tilewave::binding {

inline std::mutex state_mutex;

// A data loader's worker may be forked while another thread holds it.
inline const int fork_handlers_status = pthread_atfork(
    [] { state_mutex.lock(); }, [] { state_mutex.unlock(); }, [] { state_mutex.unlock(); });

}  // namespace tilewave::binding
