// NCCL, for copies of f32. Every operation is a set of messages, with one mailbox for each pair of ranks.
#include <algorithm>

#include "emulator.h"

namespace {

enum Result { NCCL_SUCCESS = 0, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum { FLOAT32 = 7 };
enum Kind { POINT_TO_POINT, ALL_GATHER };

struct Message {
  Kind kind;
  std::vector<float> data;
};

// Never freed: its peers point at it.
struct Rank {
  int index;
  Card* card;
  std::vector<Rank*>* peers;
  std::vector<std::deque<Message>> inbox;  // By sender.
  Stream* stream = nullptr;
  bool aborted = false;
  int exchanges_run = 0;
};

struct Transfer {
  int peer;
  float* data;
  size_t count;
};

struct Exchange {
  Kind kind;
  Rank* rank;
  Stream* stream;
  std::vector<Transfer> sends, receives;
  bool sent = false;

  bool operator()();
};

struct UniqueId {
  std::vector<Rank*>* peers;
  char unused[128 - sizeof peers];
};

thread_local bool in_group;
thread_local Exchange group;

// Under the setting RANK_FAILS_AFTER, rank 1 stops for good after that many exchanges.
bool failed(const Rank& rank) {
  return rank.index == 1 && rank.exchanges_run >= stoi(setting("RANK_FAILS_AFTER", "2000000000"));
}

bool Exchange::operator()() {
  if (rank->aborted) return true;
  if (failed(*rank)) return false;
  if (!sent)
    for (auto [peer, data, count] : sends)
      (*rank->peers)[peer]->inbox[rank->index].push_back({kind, {data, data + count}});
  sent = true;
  for (const Transfer& receive : receives) {
    Stream* sender = (*rank->peers)[receive.peer]->stream;
    while (rank->inbox[receive.peer].empty())
      if (!sender || !sender->step()) return false;
  }
  bool skipped = planted("skipped-all-gather") && kind == ALL_GATHER;
  for (auto& [peer, data, count] : receives) {
    Message message = std::move(rank->inbox[peer].front());
    rank->inbox[peer].pop_front();
    if (message.kind != kind || message.data.size() != count)
      forbid("ranks disagree about an NCCL operation");
    if (!skipped) std::copy_n(message.data.begin(), count, data);
  }
  rank->exchanges_run++;
  return true;
}

Result submit(Exchange exchange) {
  LOCKED;
  Rank* rank = exchange.rank;
  Stream* stream = exchange.stream;
  if (rank->aborted) forbid("a communicator is used after its end");
  if (stream->card != rank->card) return INVALID_ARGUMENT;
  for (auto* transfers : {&exchange.sends, &exchange.receives})
    for (auto [peer, data, count] : *transfers) {
      if (peer < 0 || peer >= int(rank->peers->size())) return INVALID_ARGUMENT;
      if (!on_card(data, count * sizeof *data)) forbid("an NCCL buffer reaches outside its allocation");
    }
  if (stream->capture) forbid("NCCL in a graph can deadlock when one process drives several cards");
  rank->stream = stream;
  stream->enqueue(exchange);
  return NCCL_SUCCESS;
}

Result add_to_group(std::vector<Transfer>& transfers, Transfer transfer, int type, Rank* rank,
                    Stream* stream) {
  if (!in_group) forbid("an exchange outside a group would deadlock");
  if (type != FLOAT32) return INVALID_ARGUMENT;
  group.rank = rank;
  group.stream = stream;
  transfers.push_back(transfer);
  return NCCL_SUCCESS;
}

}  // namespace

extern "C" {

Result ncclGetVersion(int* version) { return *version = 22800, NCCL_SUCCESS; }
const char* ncclGetErrorString(Result) { return "emulated NCCL error"; }
Result ncclGetUniqueId(UniqueId* id) { return *id = {new std::vector<Rank*>}, NCCL_SUCCESS; }

// Returns when every rank has called it.
Result ncclCommInitRank(Rank** out, int count, UniqueId id, int index) {
  LOCKED;
  auto& peers = *id.peers;
  peers.resize(count);
  if (!current_card || index < 0 || index >= count || peers[index]) return INVALID_ARGUMENT;
  for (Rank* peer : peers)
    if (peer && peer->card == current_card) return INVALID_USAGE;
  *out = peers[index] = new Rank{index, current_card, &peers, std::vector<std::deque<Message>>(count)};
  progress.notify_all();
  progress.wait(lock, [&] {
    return !planted("no-connection") && std::count(peers.begin(), peers.end(), nullptr) == 0;
  });
  return NCCL_SUCCESS;
}

Result ncclCommGetAsyncError(Rank* rank, Result* error) {
  LOCKED;
  *error = failed(*rank) && !planted("silent-rank") ? REMOTE_ERROR : NCCL_SUCCESS;
  return NCCL_SUCCESS;
}

// Ends the waiting operations at once.
Result ncclCommAbort(Rank* rank) {
  LOCKED;
  rank->aborted = true;
  progress.notify_all();
  return NCCL_SUCCESS;
}

Result ncclAllGather(float* from, float* to, size_t count, int type, Rank* rank, Stream* stream) {
  if (type != FLOAT32) return INVALID_ARGUMENT;
  bool overlaps = from + count > to && from < to + count * rank->peers->size();
  if (overlaps && from != to + count * rank->index) forbid("an all-gather overlaps but is not in place");
  Exchange exchange = {ALL_GATHER, rank, stream};
  for (int peer = 0; peer < int(rank->peers->size()); peer++) {
    exchange.sends.push_back({peer, from, count});
    exchange.receives.push_back({peer, to + peer * count, count});
  }
  return submit(exchange);
}

Result ncclSend(float* from, size_t count, int type, int peer, Rank* rank, Stream* stream) {
  return add_to_group(group.sends, {peer, from, count}, type, rank, stream);
}

Result ncclRecv(float* to, size_t count, int type, int peer, Rank* rank, Stream* stream) {
  return add_to_group(group.receives, {peer, to, count}, type, rank, stream);
}

Result ncclGroupStart() {
  group = {POINT_TO_POINT};
  in_group = true;
  return NCCL_SUCCESS;
}

Result ncclGroupEnd() {
  if (!in_group) return INVALID_USAGE;
  in_group = false;
  return group.rank ? submit(group) : NCCL_SUCCESS;
}

}  // extern "C"
