#include "device.h"

#include <unistd.h>

#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace device {
namespace {

struct Stream {
  std::deque<Operation> pending;
  long ended = 0;
};

constexpr int POLL_MICROSECONDS = 2000;

// Never freed, since torch's threads still call while the process exits.
auto& mutex = *new std::mutex;
auto& streams = *new std::map<void*, Stream>;
std::once_flag thread_started;

// Ends every operation that can end. The caller holds the mutex.
void advance() {
  for (bool moved = true; moved;) {
    moved = false;
    for (auto& [handle, stream] : streams) {
      while (!stream.pending.empty() && stream.pending.front()()) {
        stream.pending.pop_front();
        stream.ended++;
        moved = true;
      }
    }
  }
}

void keep_advancing() {
  while (true) {
    usleep(POLL_MICROSECONDS);
    std::lock_guard lock(mutex);
    advance();
  }
}

}  // namespace

void enqueue(void* stream, Operation operation) {
  // Started late, because the ranks are forked from a process that has loaded this library.
  std::call_once(thread_started, [] { std::thread(keep_advancing).detach(); });
  std::lock_guard lock(mutex);
  streams[stream].pending.push_back(std::move(operation));
  advance();
}

void enqueue_wait(void* stream, Mark mark) {
  enqueue(stream, [mark] { return streams[mark.stream].ended >= mark.operations; });
}

Mark end_of(void* stream) {
  std::lock_guard lock(mutex);
  Stream& queue = streams[stream];
  return {stream, queue.ended + static_cast<long>(queue.pending.size())};
}

bool is_reached(Mark mark) {
  std::lock_guard lock(mutex);
  advance();
  return streams[mark.stream].ended >= mark.operations;
}

void block_until(Mark mark) {
  while (!is_reached(mark)) usleep(POLL_MICROSECONDS);
}

void block_until_idle() {
  std::vector<void*> handles;
  {
    std::lock_guard lock(mutex);
    for (auto& [handle, stream] : streams) handles.push_back(handle);
  }
  for (void* handle : handles) block_until(end_of(handle));
}

}  // namespace device

// For tests: queues a kernel that never ends on the default stream.
extern "C" void stand_in_hang_gpu() {
  device::enqueue(nullptr, [] { return false; });
}
