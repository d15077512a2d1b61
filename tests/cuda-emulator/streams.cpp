// The driver API: streams, copies, events and graphs.
#include "emulator.h"

// Never destroyed, as that would hold up an exit while a thread waits on it.
std::condition_variable& progress = *new std::condition_variable;
thread_local bool thread_is_capturing;
std::chrono::seconds pretended_time;

void Stream::enqueue(Work work) {
  if (capture) return capture->work.push_back(std::move(work));
  queue.push_back(std::move(work));
  issued++;
  progress.notify_all();
}

bool Stream::step() {
  if (running || queue.empty()) return false;
  running = true;
  bool done = queue.front()();
  running = false;
  if (!done) return false;
  queue.pop_front();
  finished++;
  progress.notify_all();
  return true;
}

namespace {

using Clock = std::chrono::steady_clock;

struct Event {
  Card* card;
  Stream* stream = nullptr;
  uint64_t ticket = 0;  // The event has happened once `stream` has finished this many operations.
  std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();
};

// Never freed: an event may outlive the stream on which it was recorded.
auto& streams = *new std::vector<Stream*>;

int graph_launches;

bool run_until(Stream* stream, uint64_t ticket) {
  while (stream->finished < ticket)
    if (!stream->step()) return false;
  return true;
}

void drain(Stream* stream, std::unique_lock<std::mutex>& lock) {
  forbid_when_steady();
  uint64_t ticket = stream->issued;
  progress.wait(lock, [&] { return run_until(stream, ticket); });
}

// CUDA_MEMCPY2D has one of these for its source, and then one for its target.
struct CopySide {
  enum { HOST = 1, CARD = 2 };
  size_t x_bytes, y;
  int memory_type;
  char *host, *card;
  void* array;
  size_t pitch;

  char* start() const { return (memory_type == HOST ? host : card) + y * pitch + x_bytes; }
};

struct Copy2D {
  CopySide from, to;
  size_t width, rows;

  size_t extent(const CopySide& side) const { return (rows - 1) * side.pitch + width; }
};

bool foreign(Stream* stream) { return !stream || stream->card != current_card; }

}  // namespace

void forbid_when_steady() {
  if (graph_launches >= stoi(setting("STEADY_AFTER", "2000000000")))
    forbid("a steady step allocates or waits");
}

void drain_card(std::unique_lock<std::mutex>& lock) {
  for (size_t index = 0; index < streams.size(); index++)
    if (!foreign(streams[index])) drain(streams[index], lock);
}

extern "C" {

CUresult cuStreamCreate(Stream** out, unsigned) {
  LOCKED;
  if (!current_card) return CUDA_ERROR_INVALID_CONTEXT;
  streams.push_back(*out = new Stream{current_card});
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(Stream* stream) {
  return foreign(stream) ? CUDA_ERROR_INVALID_HANDLE : CUDA_SUCCESS;
}

CUresult cuStreamQuery(Stream* stream) {
  LOCKED;
  if (foreign(stream)) return CUDA_ERROR_INVALID_HANDLE;
  if (stream->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  forbid_when_steady();
  return run_until(stream, stream->issued) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

// A copy from pinned memory reads it when the copy runs. Pageable memory is staged at once.
CUresult cuMemcpyHtoDAsync_v2(char* card, const char* host, size_t bytes, Stream* stream) {
  LOCKED;
  if (foreign(stream)) return CUDA_ERROR_INVALID_HANDLE;
  if (!on_card(card, bytes)) return CUDA_ERROR_INVALID_VALUE;
  if (pinned(host, bytes)) {
    stream->enqueue([=] { return memcpy(card, host, bytes), true; });
  } else {
    forbid_when_steady();
    if (stream->capture) forbid("a graph copies from pageable memory");
    stream->enqueue(
        [=, staged = std::string(host, bytes)] { return memcpy(card, staged.data(), bytes), true; });
  }
  return CUDA_SUCCESS;
}

// Even a copy to pageable memory may return before it is complete.
CUresult cuMemcpyDtoHAsync_v2(char* host, const char* card, size_t bytes, Stream* stream) {
  LOCKED;
  if (foreign(stream)) return CUDA_ERROR_INVALID_HANDLE;
  if (!on_card(card, bytes)) return CUDA_ERROR_INVALID_VALUE;
  if (!pinned(host, bytes) && stream->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  stream->enqueue([=] { return memcpy(host, card, bytes), true; });
  if (!pinned(host, bytes)) forbid_when_steady();
  return CUDA_SUCCESS;
}

// With pageable memory the real call may wait for the stream, so steady steps must not make it.
CUresult cuMemcpy2DAsync_v2(const Copy2D* given, Stream* stream) {
  LOCKED;
  Copy2D copy = *given;
  if (foreign(stream)) return CUDA_ERROR_INVALID_HANDLE;
  if (copy.rows == 0 || copy.width == 0) return CUDA_ERROR_INVALID_VALUE;
  for (const CopySide& side : {copy.from, copy.to}) {
    if (side.pitch < copy.width) return CUDA_ERROR_INVALID_VALUE;
    if (side.memory_type == CopySide::HOST) {
      if (!pinned(side.start(), copy.extent(side))) forbid_when_steady();
    } else if (side.memory_type != CopySide::CARD || !on_card(side.start(), copy.extent(side))) {
      return CUDA_ERROR_INVALID_VALUE;
    }
  }
  stream->enqueue([=] {
    for (size_t row = 0; row < copy.rows; row++)
      memcpy(copy.to.start() + row * copy.to.pitch, copy.from.start() + row * copy.from.pitch, copy.width);
    return true;
  });
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(char* card, unsigned char value, size_t bytes, Stream* stream) {
  LOCKED;
  if (foreign(stream)) return CUDA_ERROR_INVALID_HANDLE;
  if (!on_card(card, bytes)) return CUDA_ERROR_INVALID_VALUE;
  stream->enqueue([=] { return memset(card, value, bytes), true; });
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(Event** out, unsigned) {
  if (!current_card) return CUDA_ERROR_INVALID_CONTEXT;
  *out = new Event{current_card};
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(Event* event) {
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(Event* event, Stream* stream) {
  LOCKED;
  if (foreign(stream) || event->card != stream->card) return CUDA_ERROR_INVALID_HANDLE;
  if (stream->capture) forbid("the emulator does not capture events");
  stream->enqueue([time = event->time] { return *time = Clock::now() + pretended_time, true; });
  event->stream = stream;
  event->ticket = stream->issued;
  return CUDA_SUCCESS;
}

// It waits for the event's newest record, and not for any later one.
CUresult cuStreamWaitEvent(Stream* stream, Event* event, unsigned flags) {
  LOCKED;
  if (foreign(stream)) return CUDA_ERROR_INVALID_HANDLE;
  if (flags) return CUDA_ERROR_INVALID_VALUE;
  if (stream->capture) forbid("the emulator does not capture events");
  if (!event->stream || planted("dropped-stream-wait")) return CUDA_SUCCESS;
  stream->enqueue([other = event->stream, ticket = event->ticket] { return run_until(other, ticket); });
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(Event* event) {
  LOCKED;
  if (thread_is_capturing) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (!event->stream || planted("dropped-event-wait")) return CUDA_SUCCESS;
  return run_until(event->stream, event->ticket) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  LOCKED;
  if (!start->stream || !end->stream) return CUDA_ERROR_INVALID_HANDLE;
  if (start->stream->finished < start->ticket || end->stream->finished < end->ticket)
    return CUDA_ERROR_NOT_READY;
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture_v2(Stream* stream, int mode) {
  LOCKED;
  enum { THREAD_LOCAL = 1 };
  if (foreign(stream)) return CUDA_ERROR_INVALID_HANDLE;
  if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
  if (mode != THREAD_LOCAL) forbid("capture must be thread-local when ranks are threads");
  stream->capture = new Graph{current_card};
  thread_is_capturing = true;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(Stream* stream, Graph** out) {
  LOCKED;
  if (!stream->capture || !thread_is_capturing) return CUDA_ERROR_ILLEGAL_STATE;
  *out = stream->capture;
  stream->capture = nullptr;
  thread_is_capturing = false;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(Graph** out, Graph* graph, unsigned long long) {
  LOCKED;
  *out = new Graph(*graph);
  return CUDA_SUCCESS;
}

CUresult cuGraphUpload(Graph*, Stream* stream) {
  return foreign(stream) ? CUDA_ERROR_INVALID_HANDLE : CUDA_SUCCESS;
}

CUresult cuGraphLaunch(Graph* graph, Stream* stream) {
  LOCKED;
  if (foreign(stream) || graph->card != stream->card) return CUDA_ERROR_INVALID_HANDLE;
  if (stream->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  graph_launches++;
  for (const Work& work : graph->work) stream->enqueue(work);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(Graph* graph) {
  LOCKED;
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(Graph* graph) { return cuGraphDestroy(graph); }

}  // extern "C"
