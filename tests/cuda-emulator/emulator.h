// What the four stand-in libraries share. They are one shared object under four names.
//
// A call that NVIDIA's documents answer with an error code returns that code. What the documents
// leave undefined, or what is known to hang, ends the process through `forbid`.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "block.h"

enum CUresult {
  CUDA_SUCCESS = 0,
  CUDA_ERROR_INVALID_VALUE = 1,
  CUDA_ERROR_OUT_OF_MEMORY = 2,
  CUDA_ERROR_NOT_INITIALIZED = 3,
  CUDA_ERROR_STUB_LIBRARY = 34,
  CUDA_ERROR_NO_DEVICE = 100,
  CUDA_ERROR_INVALID_DEVICE = 101,
  CUDA_ERROR_INVALID_IMAGE = 200,
  CUDA_ERROR_INVALID_CONTEXT = 201,
  CUDA_ERROR_NO_BINARY_FOR_GPU = 209,
  CUDA_ERROR_INVALID_HANDLE = 400,
  CUDA_ERROR_ILLEGAL_STATE = 401,
  CUDA_ERROR_NOT_FOUND = 500,
  CUDA_ERROR_NOT_READY = 600,
  CUDA_ERROR_LAUNCH_FAILED = 719,
  CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900,
};

// A card, which is also its primary context.
struct Card {
  size_t bytes_used = 0;
};

// A piece of queued work. It returns false while it must wait for another card.
using Work = std::function<bool()>;

struct Graph {
  Card* card;
  std::vector<Work> work;
};

// Runs nothing until someone waits for it, so that a missing wait gives a wrong answer.
struct Stream {
  Card* card;
  std::deque<Work> queue;
  uint64_t issued = 0, finished = 0;
  bool running = false;
  Graph* capture = nullptr;

  void enqueue(Work work);
  // Finishes the oldest work, if there is any and it can.
  bool step();
};

// Every entry point holds this lock, so one kernel runs at a time.
extern std::mutex driver_lock;
#define LOCKED std::unique_lock<std::mutex> lock(driver_lock)
// Signalled whenever work that was waiting may be able to go on.
extern std::condition_variable& progress;

extern thread_local Card* current_card;
extern thread_local bool thread_is_capturing;

// Simulated time, which is added to what events measure. It lets work appear slow without a real wait.
extern std::chrono::seconds pretended_time;

// Ends the process if the setting STEADY_AFTER says that only steady steps may follow.
void forbid_when_steady();

// Runs everything that is queued on the current card.
void drain_card(std::unique_lock<std::mutex>& lock);

// Whether one allocation on the current card holds all of these bytes.
bool on_card(const void* start, size_t bytes);
bool pinned(const void* start, size_t bytes);

// The variable CUDA_EMULATOR_<name>. README.md lists them.
std::string setting(const char* name, const char* otherwise = "");
bool planted(const char* fault);
int compute_capability();
// The most shared memory that this card gives a block.
unsigned block_shared_bytes();
