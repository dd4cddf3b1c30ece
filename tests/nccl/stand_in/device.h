// A make-believe GPU. Each stream is a queue of operations, and a thread works through the queues,
// so the CPU runs ahead of the device as it does on real hardware.
#pragma once

#include <functional>

namespace device {

// Polled while it is at the head of its stream. Returns true once it has ended.
using Operation = std::function<bool()>;

// A place in a stream. It is reached when that many of the stream's operations have ended.
struct Mark {
  void* stream = nullptr;
  long operations = 0;
};

void enqueue(void* stream, Operation operation);
void enqueue_wait(void* stream, Mark mark);
Mark end_of(void* stream);
bool is_reached(Mark mark);
void block_until(Mark mark);
void block_until_idle();

}  // namespace device
