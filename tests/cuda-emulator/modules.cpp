// NVRTC, and the driver's modules and launches. A "cubin" is a shared object that g++ builds.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "emulator.h"

namespace {

enum nvrtcResult { NVRTC_SUCCESS = 0, NVRTC_ERROR_INVALID_OPTION = 5, NVRTC_ERROR_COMPILATION = 6 };

struct Program {
  std::map<std::string, std::string> files;
  std::string log, cubin;
};

struct CubinHeader {
  char magic[8] = "emulate";
  uint64_t capability, bytes;
};

struct Module {
  Card* card;
  void* library;
};

struct Function {
  Card* card;
  const Kernel* kernel;
  unsigned shared_limit = 48 * 1024;
};

std::string read_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

// Plants a bug in the kernels: every REPLACE becomes WITH.
void plant_bug(Program& program) {
  std::string wanted = setting("REPLACE"), bug = setting("WITH");
  bool found = wanted.empty();
  for (auto& [name, text] : program.files)
    for (size_t at = 0; !wanted.empty() && (at = text.find(wanted, at)) != text.npos; at += bug.size()) {
      text.replace(at, wanted.size(), bug);
      found = true;
    }
  if (!found) forbid("the text to replace is in no kernel");
}

// Compiles main.cu in `folder`, and returns the shared object, or nothing if that fails. Objects are kept by the hash
// of their preprocessed source, so a planted bug recompiles only the modules that contain it.
std::string compile_once(const std::string& folder, const std::string& compiler) {
  auto run = [&](const std::string& arguments) {
    return system(("cd '" + folder + "' && " + compiler + " " + arguments + " 2>log").c_str()) == 0;
  };
  if (!run("-E -P main.cu -o main.ii")) return "";
  std::filesystem::path objects = std::filesystem::path(EMULATOR_LIBRARY).replace_filename("objects");
  std::filesystem::create_directories(objects);
  std::string object = objects / std::to_string(std::hash<std::string>()(read_file(folder + "/main.ii")));

  // Tests run in parallel, and the lock lets only the first of them compile.
  int lock = open((object + ".lock").c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0644);
  if (lock < 0 || flock(lock, LOCK_EX) != 0) forbid("the folder of compiled kernels cannot be locked");
  if (!std::filesystem::exists(object) && run("main.cu -x none '" EMULATOR_LIBRARY "' -o '" + object + ".new'"))
    std::filesystem::rename(object + ".new", object);
  close(lock);
  return read_file(object);
}

}  // namespace

extern "C" {

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(Program** out, const char* source, const char*, int header_count,
                               const char* const* headers, const char* const* names) {
  *out = new Program{{{"main.cu", source}}};
  for (int index = 0; index < header_count; index++) (*out)->files[names[index]] = headers[index];
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(Program* program, int option_count, const char* const* options) {
  // The sanitizers stand in for the card's misaligned-address and out-of-range faults.
  std::string command =
      "c++ -x c++ -std=c++17 -O2 -march=native -shared -fPIC -ffp-contract=off -fno-math-errno "
      "-fno-strict-aliasing -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error "
      "-I'" EMULATOR_SOURCE "'";
  CubinHeader header = {};
  for (std::string option : std::vector<std::string>(options, options + option_count)) {
    if (option.starts_with("-D"))
      command += " " + option;
    else if (option.starts_with("--gpu-architecture=sm_"))
      header.capability = stoi(option.substr(22));
    else if (option != "--std=c++17" && option != "--fmad=false")
      return NVRTC_ERROR_INVALID_OPTION;
  }
  plant_bug(*program);
  program->files.erase("ptx.cuh");

  std::string folder = std::filesystem::temp_directory_path() / "cuda-emulator-XXXXXX";
  if (!mkdtemp(folder.data())) forbid("no temporary folder");
  for (auto& [name, text] : program->files) std::ofstream(folder + "/" + name) << text;
  std::string code = compile_once(folder, command);
  program->log = read_file(folder + "/log");
  std::filesystem::remove_all(folder);
  header.bytes = code.size();
  program->cubin = std::string(reinterpret_cast<char*>(&header), sizeof header) + code;
  return code.empty() ? NVRTC_ERROR_COMPILATION : NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(Program* program, size_t* bytes) {
  *bytes = program->log.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(Program* program, char* out) {
  strcpy(out, program->log.c_str());
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(Program* program, size_t* bytes) {
  *bytes = program->cubin.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(Program* program, char* out) {
  program->cubin.copy(out, program->cubin.size());
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(Program** program) {
  delete *program;
  *program = nullptr;
  return NVRTC_SUCCESS;
}

CUresult cuModuleLoadData(Module** out, const char* image) {
  LOCKED;
  if (!current_card) return CUDA_ERROR_INVALID_CONTEXT;
  CubinHeader header;
  if (strcmp(image, header.magic) != 0) return CUDA_ERROR_INVALID_IMAGE;
  memcpy(&header, image, sizeof header);
  // A cubin runs on its own major version, from its minor version up.
  uint64_t card = compute_capability();
  if (header.capability / 10 != card / 10 || header.capability > card) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  int file = memfd_create("cubin", MFD_CLOEXEC);  // Stays open, so that each module has its own path.
  if (write(file, image + sizeof header, header.bytes) != ssize_t(header.bytes))
    return CUDA_ERROR_OUT_OF_MEMORY;
  void* library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  if (!library) forbid(dlerror());
  *out = new Module{current_card, library};
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(Module* module) {
  delete module;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(Function** out, Module* module, const char* name) {
  auto kernel = static_cast<const Kernel*>(dlsym(module->library, name));
  if (!kernel) return CUDA_ERROR_NOT_FOUND;
  *out = new Function{module->card, kernel};
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(Function* function, int attribute, int value) {
  enum { MAX_DYNAMIC_SHARED_SIZE_BYTES = 8 };
  if (attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES || unsigned(value) > block_shared_bytes())
    return CUDA_ERROR_INVALID_VALUE;
  function->shared_limit = value;
  return CUDA_SUCCESS;
}

// Assumes that every kernel uses all the registers that a thread can have.
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function* function, int threads,
                                                     size_t shared_bytes) {
  constexpr size_t RESERVED_BYTES = 1024, REGISTERS = 65536;
  if (threads < 1 || shared_bytes > function->shared_limit) return CUDA_ERROR_INVALID_VALUE;
  size_t by_memory = (block_shared_bytes() + RESERVED_BYTES) / (shared_bytes + RESERVED_BYTES);
  *blocks = std::min(by_memory, REGISTERS / 256 / threads);
  return CUDA_SUCCESS;
}

// Arguments must come as one buffer in `extra`, the only form that tells their size.
CUresult cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        Stream* stream, void** parameters, void** extra) {
  LOCKED;
  enum { END = 0, BUFFER_POINTER = 1, BUFFER_SIZE = 2 };
  const Kernel* kernel = function->kernel;
  if (!stream || stream->card != current_card || function->card != current_card)
    return CUDA_ERROR_INVALID_HANDLE;
  if (!grid_x || !grid_y || !grid_z || grid_x >> 31 || grid_y >> 16 || grid_z >> 16)
    return CUDA_ERROR_INVALID_VALUE;
  if (!block_x || block_x > kernel->max_threads || block_x > 1024) return CUDA_ERROR_INVALID_VALUE;
  if (shared_bytes > function->shared_limit) return CUDA_ERROR_INVALID_VALUE;
  if (block_y != 1 || block_z != 1 || parameters || !extra) forbid("the emulator lacks this form of launch");
  const char* buffer = nullptr;
  size_t bytes = 0;
  for (; uintptr_t(extra[0]) != END; extra += 2) {
    if (uintptr_t(extra[0]) == BUFFER_POINTER)
      buffer = static_cast<const char*>(extra[1]);
    else if (uintptr_t(extra[0]) == BUFFER_SIZE)
      bytes = *static_cast<size_t*>(extra[1]);
    else
      return CUDA_ERROR_INVALID_VALUE;
  }
  if (!buffer || bytes != kernel->argument_bytes) forbid("a kernel's arguments have the wrong size");
  stream->enqueue([=, arguments = std::vector<char>(buffer, buffer + bytes)] {
    run_grid(*kernel, {grid_x, grid_y, grid_z}, block_x, shared_bytes, arguments.data());
    return true;
  });
  return CUDA_SUCCESS;
}

}  // extern "C"
