// The driver API: cards, contexts and memory.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>

#include "emulator.h"

std::mutex driver_lock;
thread_local Card* current_card;

std::string setting(const char* name, const char* otherwise) {
  const char* value = getenv((std::string("CUDA_EMULATOR_") + name).c_str());
  return value ? value : otherwise;
}

bool planted(const char* fault) { return setting("FAULT") == fault; }
int compute_capability() { return stoi(setting("CAPABILITY", "90")); }

unsigned block_shared_bytes() {
  int capability = compute_capability();
  return (capability == 90 || capability == 100 ? 227 : capability == 80 ? 163 : 99) * 1024;
}

void forbid(const char* what) {
  fprintf(stderr, "CUDA emulator: %s\n", what);
  _Exit(70);
}

namespace {

constexpr size_t PAGE = 4096, ALIGNMENT = 256, POISONED_BYTES = 4 << 20;
constexpr int MAX_CARDS = 8;

struct Allocation {
  size_t bytes;
  Card* card;  // Null for pinned host memory.
};

Card cards[MAX_CARDS];
bool initialised;
auto& allocations = *new std::map<const char*, Allocation>;

int card_count() { return std::min(stoi(setting("CARDS", "4")), MAX_CARDS); }
size_t card_bytes() { return stoull(setting("MEMORY_MIB", "2048")) << 20; }
size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// The memory starts as NaNs, and ends as close to an inaccessible page as its alignment allows.
CUresult allocate(char** out, size_t bytes, Card* card) {
  if (!current_card) return CUDA_ERROR_INVALID_CONTEXT;
  if (thread_is_capturing) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  forbid_when_steady();
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (card && card->bytes_used + bytes > card_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  size_t padded = round_up(bytes, ALIGNMENT), mapped = round_up(bytes, PAGE);
  void* pages = mmap(nullptr, mapped + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  char* guard = static_cast<char*>(pages) + mapped;
  mprotect(guard, PAGE, PROT_NONE);
  *out = guard - padded;
  memset(*out, 0xff, std::min(bytes, POISONED_BYTES));
  memset(*out + bytes, 0xff, padded - bytes);
  allocations[*out] = {bytes, card};
  if (card) card->bytes_used += bytes;
  return CUDA_SUCCESS;
}

// Freeing waits for the card, as it does in the real driver.
CUresult release(char* start, Card* card, std::unique_lock<std::mutex>& lock) {
  if (!current_card) return CUDA_ERROR_INVALID_CONTEXT;
  if (thread_is_capturing) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  drain_card(lock);
  auto found = allocations.find(start);
  if (found == allocations.end() || found->second.card != card) forbid("freeing what was not allocated");
  size_t bytes = found->second.bytes, mapped = round_up(bytes, PAGE);
  char* guard = start + round_up(bytes, ALIGNMENT);
  if (std::any_of(start + bytes, guard, [](char byte) { return byte != '\xff'; }))
    forbid("something wrote past the end of an allocation");
  munmap(guard - mapped, mapped + PAGE);
  if (card) card->bytes_used -= bytes;
  allocations.erase(found);
  return CUDA_SUCCESS;
}

bool allocated(const void* pointer, size_t bytes, Card* card) {
  auto start = static_cast<const char*>(pointer);
  auto after = allocations.upper_bound(start);
  if (after == allocations.begin()) return false;
  auto& [base, allocation] = *--after;
  return allocation.card == card && start + bytes <= base + allocation.bytes;
}

CUresult check_card(int card) {
  if (!initialised) return CUDA_ERROR_NOT_INITIALIZED;
  return card >= 0 && card < card_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

}  // namespace

bool on_card(const void* start, size_t bytes) {
  return current_card && allocated(start, bytes, current_card);
}
bool pinned(const void* start, size_t bytes) { return allocated(start, bytes, nullptr); }

extern "C" {

CUresult cuInit(unsigned flags) {
  LOCKED;
  if (flags) return CUDA_ERROR_INVALID_VALUE;
  while (planted("hung-driver")) pause();
  if (planted("stub-driver")) return CUDA_ERROR_STUB_LIBRARY;
  initialised = card_count() > 0;
  return initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) {
  *version = stoi(setting("DRIVER_VERSION", "13000"));
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "emulated error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = card_count();
  return check_card(0);
}

CUresult cuDeviceGet(int* card, int ordinal) {
  *card = ordinal;
  return check_card(ordinal);
}

CUresult cuDeviceGetName(char* name, int length, int card) {
  snprintf(name, length, "Emulated GPU");
  return check_card(card);
}

CUresult cuDeviceTotalMem_v2(size_t* bytes, int card) {
  *bytes = card_bytes();
  return check_card(card);
}

CUresult cuDeviceGetAttribute(int* value, int attribute, int card) {
  enum { MULTIPROCESSOR_COUNT = 16, COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR = 76 };
  enum { L2_CACHE_SIZE = 38, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97 };
  if (attribute == MULTIPROCESSOR_COUNT)
    *value = stoi(setting("MULTIPROCESSORS", "2"));
  else if (attribute == L2_CACHE_SIZE)
    *value = 16 << 10;
  else if (attribute == MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    *value = block_shared_bytes();
  else if (attribute == COMPUTE_CAPABILITY_MAJOR)
    *value = compute_capability() / 10;
  else if (attribute == COMPUTE_CAPABILITY_MINOR)
    *value = compute_capability() % 10;
  else
    return CUDA_ERROR_INVALID_VALUE;
  return check_card(card);
}

CUresult cuDevicePrimaryCtxRetain(Card** context, int card) {
  if (CUresult error = check_card(card)) return error;
  *context = &cards[card];
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(Card* context) {
  current_card = context;
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo_v2(size_t* free, size_t* total) {
  LOCKED;
  if (!current_card) return CUDA_ERROR_INVALID_CONTEXT;
  *total = card_bytes();
  *free = *total - current_card->bytes_used;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(char** out, size_t bytes) {
  LOCKED;
  return allocate(out, bytes, current_card);
}

CUresult cuMemHostAlloc(char** out, size_t bytes, unsigned) {
  LOCKED;
  return allocate(out, bytes, nullptr);
}

// Registered memory counts as pinned on every card, which the real driver promises only with this flag.
CUresult cuMemHostRegister_v2(char* start, size_t bytes, unsigned flags) {
  LOCKED;
  enum { PORTABLE = 1 };
  if (!current_card) return CUDA_ERROR_INVALID_CONTEXT;
  if (flags != PORTABLE) forbid("host memory that several cards copy must be registered as portable");
  if (planted("no-pinning")) return CUDA_ERROR_OUT_OF_MEMORY;
  if (bytes == 0 || pinned(start, 1)) return CUDA_ERROR_INVALID_VALUE;
  allocations[start] = {bytes, nullptr};
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(char* start) {
  LOCKED;
  if (!current_card) return CUDA_ERROR_INVALID_CONTEXT;
  return allocations.erase(start) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemFree_v2(char* start) {
  LOCKED;
  return release(start, current_card, lock);
}

CUresult cuMemFreeHost(char* start) {
  LOCKED;
  return release(start, nullptr, lock);
}

}  // extern "C"
