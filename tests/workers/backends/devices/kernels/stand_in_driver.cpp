// A stand-in for libcuda.so.1. It is not a GPU and runs no cubin: it runs the host's build of the
// same float32 kernels. It takes NVIDIA's own prototypes from cuda.h, and refuses what the driver's
// documentation says that the driver refuses.
#include <cuda.h>
#include <elf.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <string>
#include <utility>

#include "stand_in_threads.h"

#define DTYPE float
#define BLOCK 32
#define TILE 16
#include "conformance.h"
#undef KERNEL
#include "faults.h"
#undef KERNEL
#include "cuda/softmax_warp.cu"
#include "device/matmul.h"
#include "device/normal_diag_sample.h"
#include "device/reductions.h"
#include "device/unary.h"
#include "dynamic_shared.cu"

constexpr int DEFAULT_SHARED = 48 << 10, MOST_SHARED = 227 << 10, MOST_ALLOCATIONS = 32;
constexpr size_t MEMORY = 1 << 30;
thread_local float dynamic_shared[MOST_SHARED / sizeof(float)];

struct CUfunc_st {
    std::function<void(void **)> call;
    bool has_barriers;
    int static_shared, dynamic_shared = DEFAULT_SHARED - static_shared;
};
struct CUevent_st {
    std::chrono::steady_clock::time_point time;
};

template <typename... Types, size_t... At>
static void unpack(void (*kernel)(Types...), void **values, std::index_sequence<At...>) {
    kernel(*static_cast<Types *>(values[At])...);
}
template <typename... Types>
static CUfunc_st function(void (*kernel)(Types...), bool has_barriers, int static_shared) {
    auto call = [=](void **values) { unpack(kernel, values, std::index_sequence_for<Types...>{}); };
    return {call, has_barriers, static_shared};
}

#define PLAIN(name) {#name, function(name, false, 0)}
#define WITH_SHARED(name) {#name, function(name, true, 128)}
static std::map<std::string, CUfunc_st> functions = {
    PLAIN(right), PLAIN(drops_the_tail), PLAIN(no_clamp_in_the_tail), PLAIN(has_no_guard),
    PLAIN(writes_past_the_end), PLAIN(writes_before_the_start), PLAIN(reads_past_the_end),
    PLAIN(reads_before_the_start), PLAIN(changes_its_input), PLAIN(adds_to_its_output),
    PLAIN(strays_at_17), PLAIN(hangs_at_17), PLAIN(through_shared_memory),
    PLAIN(relu6), PLAIN(unclamped), PLAIN(gradient), PLAIN(ungated), PLAIN(rms_norm),
    PLAIN(dies_at_17), PLAIN(relu6_forward), PLAIN(relu6_backward),
    PLAIN(normal_diag_sample),
    WITH_SHARED(normal_diag_sample_backward), WITH_SHARED(sum_forward), WITH_SHARED(matmul),
    {"_Z7softmaxIfEvPKT_PS0_xx", function(softmax<float>, true, 0)},
};

static bool initialised, has_context;
static CUresult sticky = CUDA_SUCCESS;
static std::map<CUdeviceptr, size_t> allocations;
static sigjmp_buf on_fault;

#define REQUIRE(condition, error) \
    if (!(condition)) return CUDA_ERROR_##error
#define IN_CONTEXT                         \
    REQUIRE(has_context, INVALID_CONTEXT); \
    if (sticky) return sticky
#define GIVE(place, value) return *place = value, CUDA_SUCCESS

static bool is_allocated(CUdeviceptr start, size_t bytes) {
    auto after = allocations.upper_bound(start);
    return after != allocations.begin() && (--after, start + bytes <= after->first + after->second);
}

CUresult cuInit(unsigned) {
    REQUIRE(!getenv("STAND_IN_DRIVER_MISMATCH"), SYSTEM_DRIVER_MISMATCH);
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    REQUIRE(initialised = !visible || !strcmp(visible, "0"), NO_DEVICE);
    return CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int *version) {
    const char *chosen = getenv("STAND_IN_DRIVER_VERSION");
    GIVE(version, chosen ? atoi(chosen) : CUDA_VERSION);
}
CUresult cuGetErrorString(CUresult, const char **text) { GIVE(text, "as the stand-in has it"); }
CUresult cuDeviceGetCount(int *count) {
    REQUIRE(initialised, NOT_INITIALIZED);
    GIVE(count, 1);
}
CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    REQUIRE(ordinal == 0, INVALID_DEVICE);
    GIVE(device, 0);
}
CUresult cuDeviceGetName(char *name, int length, CUdevice) {
    return snprintf(name, length, "Stand-in GPU"), CUDA_SUCCESS;
}
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) { GIVE(bytes, MEMORY); }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute key, CUdevice) {
    switch (key) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: GIVE(value, 9);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: GIVE(value, 0);
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID: GIVE(value, 1);
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: GIVE(value, 0x3b);
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: GIVE(value, 1024);
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: GIVE(value, 64);
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: GIVE(value, INT32_MAX);
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: GIVE(value, 65535);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: GIVE(value, MOST_SHARED);
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) {
    GIVE(context, reinterpret_cast<CUcontext>(&has_context));
}
CUresult cuCtxSetCurrent(CUcontext context) {
    REQUIRE(has_context = context == reinterpret_cast<CUcontext>(&has_context), INVALID_CONTEXT);
    return CUDA_SUCCESS;
}
CUresult cuCtxSynchronize() {
    IN_CONTEXT;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT;
    auto header = static_cast<const Elf64_Ehdr *>(image);
    REQUIRE(!memcmp(image, ELFMAG, SELFMAG) && header->e_machine == EM_CUDA, INVALID_IMAGE);
    auto copy = new std::string(static_cast<const char *>(image), header->e_shoff);
    GIVE(module, reinterpret_cast<CUmodule>(copy));
}
CUresult cuModuleGetFunction(CUfunction *found, CUmodule module, const char *name) {
    IN_CONTEXT;
    auto section = std::string(".text.") + name + '\0';
    bool in_cubin = reinterpret_cast<std::string *>(module)->find(section) != std::string::npos;
    REQUIRE(in_cubin && functions.count(name), NOT_FOUND);
    GIVE(found, &functions.at(name));
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute key, CUfunction kernel) {
    switch (key) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: GIVE(value, threads::MOST);
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: GIVE(value, kernel->static_shared);
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: GIVE(value, kernel->dynamic_shared);
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}
CUresult cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute key, int value) {
    REQUIRE(key == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE);
    REQUIRE(kernel->static_shared + value <= MOST_SHARED, INVALID_VALUE);
    GIVE(&kernel->dynamic_shared, value);
}

// As on a GPU, a small overrun lands in memory that is mapped. The limit on the count shows a leak.
constexpr size_t SLACK = 1 << 16;
CUresult cuMemAlloc(CUdeviceptr *pointer, size_t bytes) {
    IN_CONTEXT;
    REQUIRE(bytes > 0, INVALID_VALUE);
    REQUIRE(bytes <= MEMORY && allocations.size() < MOST_ALLOCATIONS, OUT_OF_MEMORY);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    void *block = mmap(nullptr, bytes + 2 * SLACK, PROT_READ | PROT_WRITE, flags, -1, 0);
    allocations[*pointer = reinterpret_cast<CUdeviceptr>(block) + SLACK] = bytes;
    return CUDA_SUCCESS;
}
CUresult cuMemFree(CUdeviceptr pointer) {
    IN_CONTEXT;
    REQUIRE(allocations.count(pointer), INVALID_VALUE);
    munmap(reinterpret_cast<void *>(pointer - SLACK), allocations[pointer] + 2 * SLACK);
    return allocations.erase(pointer), CUDA_SUCCESS;
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
    IN_CONTEXT;
    REQUIRE(is_allocated(to, bytes), INVALID_VALUE);
    return memcpy(reinterpret_cast<void *>(to), from, bytes), CUDA_SUCCESS;
}
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
    IN_CONTEXT;
    REQUIRE(is_allocated(from, bytes), INVALID_VALUE);
    return memcpy(to, reinterpret_cast<void *>(from), bytes), CUDA_SUCCESS;
}

// A launch is asynchronous, so a fault in it is reported by later calls, and by all of them.
CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream, void **values, void **extra) {
    IN_CONTEXT;
    gridDim = {grid_x, grid_y, grid_z}, blockDim = {block_x, block_y, block_z};
    REQUIRE(gridDim.count() > 0 && grid_y <= 65535 && grid_z <= 65535, INVALID_VALUE);
    REQUIRE(blockDim.count() > 0 && blockDim.count() <= threads::MOST, INVALID_VALUE);
    REQUIRE(int(shared) <= kernel->dynamic_shared && values && !extra, INVALID_VALUE);
    struct sigaction ours = {}, theirs;
    ours.sa_handler = [](int) { siglongjmp(on_fault, 1); };
    sigaction(SIGSEGV, &ours, &theirs);
    threads::body = [=] { kernel->call(values); };
    if (sigsetjmp(on_fault, 1)) sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
    for (unsigned block = 0; block < gridDim.count() && !sticky; block++) {
        blockIdx = gridDim.at(block);
        threads::run_block(kernel->has_barriers);
    }
    sigaction(SIGSEGV, &theirs, nullptr);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned) { GIVE(event, new CUevent_st); }
CUresult cuEventRecord(CUevent event, CUstream) {
    GIVE(&event->time, std::chrono::steady_clock::now());
}
CUresult cuEventSynchronize(CUevent) { return cuCtxSynchronize(); }
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    GIVE(milliseconds, std::chrono::duration<float>(end->time - start->time).count() * 1000);
}

// By the names without the version suffix that cuda.h adds, which is how the bindings ask.
#define API(name) {#name, reinterpret_cast<void *>(name)}
CUresult cuGetProcAddress(const char *name, void **found, int, cuuint64_t,
                          CUdriverProcAddressQueryResult *) {
    static std::map<std::string, void *> known = {
        API(cuInit), API(cuDriverGetVersion), API(cuGetErrorString), API(cuDeviceGetCount),
        API(cuDeviceGet), API(cuDeviceGetName), API(cuDeviceTotalMem), API(cuDeviceGetAttribute),
        API(cuDevicePrimaryCtxRetain), API(cuCtxSetCurrent), API(cuCtxSynchronize),
        API(cuModuleLoadData), API(cuModuleGetFunction), API(cuFuncGetAttribute),
        API(cuFuncSetAttribute), API(cuMemAlloc), API(cuMemFree), API(cuMemcpyHtoD),
        API(cuMemcpyDtoH), API(cuLaunchKernel), API(cuEventCreate), API(cuEventRecord),
        API(cuEventSynchronize), API(cuEventElapsedTime),
    };
    GIVE(found, known[name]);
}
