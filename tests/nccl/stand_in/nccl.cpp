// The part of NCCL that torch calls. The members of a communicator meet in a file that they all map.
// A collective ends once every member's stream has reached it, and a transfer once its peer's has.
// Broadcasts, all-gathers and transfers carry their bytes. Reductions leave the buffers as they are.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "device.h"

namespace {

constexpr int SUCCESS = 0, SYSTEM_ERROR = 2;
constexpr int MOST_RANKS = 8;
constexpr size_t MOST_BYTES = 1 << 20;                               // larger messages are not carried
constexpr size_t TYPE_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // by ncclDataType_t

using Counter = std::atomic<long>;

// From one rank to another. It holds one message at a time.
struct Channel {
  Counter sent;
  Counter received;
  char message[MOST_BYTES];
};

struct Meeting {
  Counter connected;
  Counter reached[MOST_RANKS];  // collectives that each member's stream has come to
  // Two sets of slots are enough, since no member gets more than one collective ahead of another.
  char slots[2][MOST_RANKS][MOST_BYTES];
  Channel channels[MOST_RANKS][MOST_RANKS];  // [sender][receiver]
};

struct Communicator {
  Meeting* meeting;
  int size;
  int rank;
  long launched = 0;
  std::atomic<bool> aborted = false;
};

struct UniqueId {
  char name[128];
};

// What a collective copies: this member's input, and then the inputs of members first to last - 1.
struct Payload {
  const char* input = nullptr;
  char* output = nullptr;
  size_t bytes = 0;
  int first = 0;
  int last = 0;
};

// Transfers between ncclGroupStart and ncclGroupEnd make progress together.
thread_local int group_depth = 0;
thread_local void* group_stream = nullptr;
thread_local std::vector<device::Operation> group_transfers;

int collective(Communicator* comm, void* stream, Payload payload = {}) {
  long number = ++comm->launched;
  bool carried = payload.input && payload.bytes <= MOST_BYTES;
  device::enqueue(stream, [=] {
    if (comm->aborted) return true;
    Meeting* meeting = comm->meeting;
    auto slots = meeting->slots[number % 2];
    if (meeting->reached[comm->rank] < number) {
      if (carried) memcpy(slots[comm->rank], payload.input, payload.bytes);
      meeting->reached[comm->rank] = number;
    }
    for (int member = 0; member < comm->size; member++) {
      if (meeting->reached[member] < number) return false;
    }
    for (int member = payload.first; carried && member < payload.last; member++) {
      memcpy(payload.output + (member - payload.first) * payload.bytes, slots[member], payload.bytes);
    }
    return true;
  });
  return SUCCESS;
}

int transfer(void* stream, device::Operation operation) {
  if (group_depth == 0) {
    device::enqueue(stream, operation);
  } else {
    group_stream = stream;
    group_transfers.push_back(operation);
  }
  return SUCCESS;
}

}  // namespace

extern "C" {

int ncclGetUniqueId(UniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->name, sizeof id->name, "%08x%08x", random(), random());
  return SUCCESS;
}

// Like NCCL's own bootstrap, this blocks the CPU until all members have called, with no timeout.
int ncclCommInitRank(Communicator** comm, int size, UniqueId id, int rank) {
  std::string path = std::string(getenv("NCCL_STAND_IN_FOLDER")) + "/" + id.name;
  int file = open(path.c_str(), O_RDWR | O_CREAT, 0600);
  if (size > MOST_RANKS || ftruncate(file, sizeof(Meeting)) != 0) return SYSTEM_ERROR;
  auto meeting = static_cast<Meeting*>(mmap(nullptr, sizeof(Meeting), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  close(file);
  meeting->connected++;
  while (meeting->connected < size) usleep(2000);
  *comm = new Communicator{meeting, size, rank};
  return SUCCESS;
}

int ncclCommInitRankConfig(Communicator** comm, int size, UniqueId id, int rank, void*) {
  return ncclCommInitRank(comm, size, id, rank);
}

int ncclCommAbort(Communicator* comm) {
  if (comm) comm->aborted = true;  // torch aborts a communicator twice, the second time with null
  return SUCCESS;
}

// A dead peer goes unnoticed, as it does on NVLink.
int ncclCommGetAsyncError(Communicator*, int* error) {
  *error = SUCCESS;
  return SUCCESS;
}

int ncclCommCount(Communicator* comm, int* size) {
  *size = comm->size;
  return SUCCESS;
}

int ncclCommUserRank(Communicator* comm, int* rank) {
  *rank = comm->rank;
  return SUCCESS;
}

int ncclGroupStart() {
  group_depth++;
  return SUCCESS;
}

int ncclGroupEnd() {
  if (--group_depth > 0 || group_transfers.empty()) return SUCCESS;
  device::enqueue(group_stream, [transfers = group_transfers] {
    bool all_ended = true;
    for (auto& has_ended : transfers) all_ended &= has_ended();
    return all_ended;
  });
  group_transfers.clear();
  return SUCCESS;
}

int ncclAllReduce(void*, void*, size_t, int, int, Communicator* comm, void* stream) {
  return collective(comm, stream);
}

int ncclReduce(void*, void*, size_t, int, int, int, Communicator* comm, void* stream) {
  return collective(comm, stream);
}

int ncclReduceScatter(void*, void*, size_t, int, int, Communicator* comm, void* stream) {
  return collective(comm, stream);
}

int ncclBroadcast(char* input, char* output, size_t count, int type, int root, Communicator* comm, void* stream) {
  return collective(comm, stream, {input, output, count * TYPE_BYTES[type], root, root + 1});
}

int ncclBcast(char* buffer, size_t count, int type, int root, Communicator* comm, void* stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

int ncclAllGather(char* input, char* output, size_t count, int type, Communicator* comm, void* stream) {
  return collective(comm, stream, {input, output, count * TYPE_BYTES[type], 0, comm->size});
}

int ncclSend(char* input, size_t count, int type, int peer, Communicator* comm, void* stream) {
  Channel* channel = &comm->meeting->channels[comm->rank][peer];
  size_t bytes = std::min(count * TYPE_BYTES[type], MOST_BYTES);
  return transfer(stream, [=, number = 0l]() mutable {
    if (number == 0 && channel->sent == channel->received) {
      memcpy(channel->message, input, bytes);
      number = ++channel->sent;
    }
    return comm->aborted || (number > 0 && channel->received >= number);
  });
}

int ncclRecv(char* output, size_t count, int type, int peer, Communicator* comm, void* stream) {
  Channel* channel = &comm->meeting->channels[peer][comm->rank];
  size_t bytes = std::min(count * TYPE_BYTES[type], MOST_BYTES);
  return transfer(stream, [=, arrived = false]() mutable {
    if (!arrived && channel->sent > channel->received) {
      memcpy(output, channel->message, bytes);
      channel->received++;
      arrived = true;
    }
    return comm->aborted || arrived;
  });
}

// Newer releases have calls of their own for these three, which torch otherwise builds from transfers.

int ncclAlltoAll(char* input, char* output, size_t count, int type, Communicator* comm, void* stream) {
  size_t bytes = count * TYPE_BYTES[type];
  ncclGroupStart();
  for (int peer = 0; peer < comm->size; peer++) {
    ncclSend(input + peer * bytes, count, type, peer, comm, stream);
    ncclRecv(output + peer * bytes, count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}

int ncclGather(char* input, char* output, size_t count, int type, int root, Communicator* comm, void* stream) {
  ncclGroupStart();
  ncclSend(input, count, type, root, comm, stream);
  for (int peer = 0; comm->rank == root && peer < comm->size; peer++) {
    ncclRecv(output + peer * count * TYPE_BYTES[type], count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}

int ncclScatter(char* input, char* output, size_t count, int type, int root, Communicator* comm, void* stream) {
  ncclGroupStart();
  for (int peer = 0; comm->rank == root && peer < comm->size; peer++) {
    ncclSend(input + peer * count * TYPE_BYTES[type], count, type, peer, comm, stream);
  }
  ncclRecv(output, count, type, root, comm, stream);
  return ncclGroupEnd();
}

}  // extern "C"
