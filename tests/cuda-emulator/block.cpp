// Runs a grid one block at a time, with each CUDA thread as a fiber.
//
// A warp runs alone until it reaches a block barrier, and the order of the warps flips from block
// to block. So a missing barrier lets one warp read what another has not written yet.
#include <algorithm>

#include "emulator.h"

Dim3 threadIdx, blockIdx, blockDim, gridDim;

// Saves the System V x86-64 callee-saved registers on this stack and resumes another.
extern "C" void switch_stack(void** from, void* to);
asm(R"(.text
.hidden switch_stack
.globl switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
)");

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024;
// Not a power of two, so that the stacks do not all fall in the same cache sets.
constexpr size_t STACK_BYTES = 32 * 1024 + 320;

struct Copy {
  void* shared;
  const void* global;  // Null to fill with zeros.
  unsigned bytes, group;
};

struct Thread {
  void* stack;
  bool exited;
  int barrier_line;  // Set while it waits for the block.
  WarpInstruction instruction;  // Set while it waits for its warp.
  void* operands;
  std::vector<Copy> copies;
  unsigned groups_committed;
};

alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
alignas(16) char dynamic_shared[MAX_SHARED_BYTES];
unsigned dynamic_shared_bytes;
Thread threads[MAX_THREADS];
void* scheduler_stack;
const Kernel* running_kernel;
const void* running_arguments;
bool warps_reversed;

Thread& self() { return threads[threadIdx.x]; }
void yield() { switch_stack(&self().stack, scheduler_stack); }

void thread_main() {
  running_kernel->run(running_arguments);
  self().exited = true;
  yield();
}

void reset(unsigned index) {
  // Six registers and the entry point, placed so that the entry sees the alignment of a call.
  void** top = reinterpret_cast<void**>(stacks[index] + STACK_BYTES);
  top[-2] = reinterpret_cast<void*>(thread_main);
  Thread& thread = threads[index];
  thread.stack = top - 8;
  thread.exited = false;
  thread.copies.clear();
  thread.groups_committed = 0;
}

// Runs a warp until each lane has exited or waits for the block.
void run_warp(unsigned first) {
  for (;;) {
    void* operands[WARP];
    for (unsigned lane = 0; lane < WARP; lane++) {
      Thread& thread = threads[first + lane];
      thread.instruction = nullptr;
      threadIdx.x = first + lane;
      if (!thread.exited) switch_stack(&scheduler_stack, thread.stack);
      if (thread.instruction != threads[first].instruction) forbid("a warp instruction lacks some lanes");
      operands[lane] = thread.operands;
    }
    if (!threads[first].instruction) return;
    threads[first].instruction(operands);
  }
}

void run_block(const Kernel& kernel, unsigned count) {
  memset(kernel.shared_start, 0xff, kernel.shared_end - kernel.shared_start);
  memset(dynamic_shared, 0xff, dynamic_shared_bytes);
  for (unsigned index = 0; index < count; index++) reset(index);
  warps_reversed = !warps_reversed;
  do {
    for (unsigned at = 0; at < count; at += WARP) run_warp(warps_reversed ? count - WARP - at : at);
    auto with_first = [](const Thread& thread) {
      return thread.exited == threads[0].exited &&
             (thread.exited || thread.barrier_line == threads[0].barrier_line);
    };
    if (!std::all_of(threads, threads + count, with_first)) forbid("__syncthreads in divergent code");
  } while (!threads[0].exited);
}

}  // namespace

void run_grid(const Kernel& kernel, Dim3 grid, unsigned count, unsigned shared_bytes, const void* arguments) {
  if (count % WARP) forbid("the emulator runs whole warps only");
  running_kernel = &kernel;
  running_arguments = arguments;
  dynamic_shared_bytes = shared_bytes;
  gridDim = grid;
  blockDim = {count, 1, 1};
  for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) run_block(kernel, count);
}

void* dynamic_shared_memory(unsigned long bytes_used) {
  if (bytes_used > dynamic_shared_bytes) forbid("a kernel uses more shared memory than its launch gave it");
  return dynamic_shared;
}

void wait_for_block(int line) {
  self().barrier_line = line;
  yield();
}

void wait_for_warp(WarpInstruction instruction, void* operands) {
  self().instruction = instruction;
  self().operands = operands;
  yield();
}

// The target holds NaNs from now until the thread waits for the copy's group.
void start_copy(void* shared, const void* global, unsigned bytes, bool fill_with_zeros) {
  if ((uintptr_t(shared) | uintptr_t(global)) % bytes) forbid("cp.async is misaligned");
  if (shared < dynamic_shared || shared >= dynamic_shared + dynamic_shared_bytes)
    forbid("cp.async writes outside dynamic shared memory");
  memset(shared, 0xff, bytes);
  self().copies.push_back({shared, fill_with_zeros ? nullptr : global, bytes, self().groups_committed});
}

void commit_copies() { self().groups_committed++; }

void finish_copies(unsigned groups_left_pending) {
  auto& copies = self().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + groups_left_pending < self().groups_committed; ++copy) {
    if (copy->global)
      memcpy(copy->shared, copy->global, copy->bytes);
    else
      memset(copy->shared, 0, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}
