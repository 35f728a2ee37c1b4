// A stand-in for libcuda.so.1. It is not a GPU and runs no cubin: it runs the host's build of the
// same float32 kernels. It takes NVIDIA's own prototypes from cuda.h, and refuses what the driver's
// documentation says that the driver refuses.
#include <cuda.h>
#include <elf.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>
#include <string>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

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
constexpr size_t MEMORY = 1 << 30, L2_BYTES = 1 << 20, GRANULE = 2 << 20;
thread_local float dynamic_shared[MOST_SHARED / sizeof(float)];

struct CUfunc_st {
    std::function<std::function<void()>(void **)> bind;
    bool has_barriers;
    int static_shared, dynamic_shared = DEFAULT_SHARED - static_shared;
};
struct CUevent_st {
    double time;
    bool is_reached;
};

template <typename... Types, size_t... At>
static std::function<void()> bound(void (*kernel)(Types...), void **values,
                                   std::index_sequence<At...>) {
    return [=, copies = std::tuple(*static_cast<Types *>(values[At])...)] { std::apply(kernel, copies); };
}
template <typename... Types>
static CUfunc_st function(void (*kernel)(Types...), bool has_barriers, int static_shared) {
    auto bind = [=](void **values) { return bound(kernel, values, std::index_sequence_for<Types...>{}); };
    return {bind, has_barriers, static_shared};
}

#define PLAIN(name) {#name, function(name, false, 0)}
#define WITH_SHARED(name) {#name, function(name, true, 128)}
static std::map<std::string, CUfunc_st> functions = {
    PLAIN(right), PLAIN(drops_the_tail), PLAIN(no_clamp_in_the_tail), PLAIN(has_no_guard),
    PLAIN(writes_past_the_end), PLAIN(writes_before_the_start), PLAIN(reads_past_the_end),
    PLAIN(reads_before_the_start), PLAIN(changes_its_input), PLAIN(adds_to_its_output),
    PLAIN(reads_and_discards), PLAIN(reads_before_and_discards),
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

static bool is_within(std::map<CUdeviceptr, size_t> &ranges, CUdeviceptr start, size_t bytes) {
    auto after = ranges.upper_bound(start);
    return after != ranges.begin() && (--after, start + bytes <= after->first + after->second);
}
static bool is_allocated(CUdeviceptr at, size_t bytes) { return is_within(allocations, at, bytes); }

// STAND_IN_DRIVER_MAPS is "never" for a GPU that cannot map memory, or "refused" if it only says so.
static bool maps(std::string how) {
    const char *chosen = getenv("STAND_IN_DRIVER_MAPS");
    return chosen && how == chosen;
}

// The default stream, with a clock that is made up so that tests know what a timer must read. Work
// runs at once, unless a host function holds the stream. Work that finds the stream idle was
// waited for, and that takes the clock far longer than a kernel does.
namespace stream {
constexpr double IDLE = 1e-3, COLD_KERNEL = 5e-6, WARM_KERNEL = 2e-6, COLD_COPY = 4e-6, WARM_COPY = 1e-6;
static double clock;
static bool is_cold, other_is_busy;
static std::thread *holder;
static std::atomic<bool> is_held;
static std::vector<std::function<void()>> queued;

static void drain() {
    if (holder) holder->join(), delete std::exchange(holder, nullptr);
    for (auto &work : std::exchange(queued, {})) work();
}
static CUresult add(CUstream which, std::function<void()> work) {
    if (which) return other_is_busy = true, CUDA_SUCCESS;
    if (is_held) return queued.push_back(work), CUDA_SUCCESS;
    return drain(), clock += IDLE, work(), CUDA_SUCCESS;
}
} // namespace stream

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
CUresult cuGetErrorName(CUresult status, const char **name) {
#define NAMED(error) case CUDA_ERROR_##error: GIVE(name, "CUDA_ERROR_" #error)
    switch (status) {
        NAMED(ILLEGAL_ADDRESS); NAMED(ASSERT); NAMED(INVALID_VALUE); NAMED(NOT_SUPPORTED);
    default: return *name = nullptr, CUDA_ERROR_INVALID_VALUE;
    }
}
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
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: GIVE(value, L2_BYTES);
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: GIVE(value, !maps("never"));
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
    REQUIRE(has_context, INVALID_CONTEXT);
    stream::drain();
    if (std::exchange(stream::other_is_busy, false)) usleep(20000);
    return sticky;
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

static std::map<CUdeviceptr, size_t> reservations;
static std::map<CUmemGenericAllocationHandle, size_t> handles;
static bool is_this_gpu(CUmemLocation at) { return at.type == CU_MEM_LOCATION_TYPE_DEVICE && !at.id; }
static bool has(std::map<CUdeviceptr, size_t> &ranges, CUdeviceptr start, size_t bytes) {
    return ranges.count(start) && ranges[start] == bytes;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *kind,
                                       CUmemAllocationGranularity_flags) {
    REQUIRE(!maps("never"), NOT_SUPPORTED);
    REQUIRE(is_this_gpu(kind->location), INVALID_VALUE);
    GIVE(bytes, GRANULE);
}
CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t alignment, CUdeviceptr,
                             unsigned long long flags) {
    REQUIRE(!maps("refused"), NOT_SUPPORTED);
    REQUIRE(!flags && alignment == GRANULE && bytes % GRANULE == 0, INVALID_VALUE);
    REQUIRE(reservations.size() < MOST_ALLOCATIONS, OUT_OF_MEMORY);
    void *block = mmap(nullptr, bytes + GRANULE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    reservations[*start = (reinterpret_cast<CUdeviceptr>(block) / GRANULE + 1) * GRANULE] = bytes;
    return CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
    REQUIRE(has(reservations, start, bytes), INVALID_VALUE);
    auto inside = allocations.lower_bound(start);
    REQUIRE(inside == allocations.end() || inside->first >= start + bytes, INVALID_VALUE);
    return munmap(reinterpret_cast<void *>(start), bytes), reservations.erase(start), CUDA_SUCCESS;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *kind, unsigned long long flags) {
    static CUmemGenericAllocationHandle last;
    REQUIRE(kind->type == CU_MEM_ALLOCATION_TYPE_PINNED && is_this_gpu(kind->location), INVALID_VALUE);
    REQUIRE(!flags && bytes > 0 && bytes % GRANULE == 0, INVALID_VALUE);
    REQUIRE(bytes <= MEMORY && handles.size() < MOST_ALLOCATIONS, OUT_OF_MEMORY);
    return handles[*handle = ++last] = bytes, CUDA_SUCCESS;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    REQUIRE(handles.erase(handle), INVALID_VALUE);
    return CUDA_SUCCESS;
}
CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    REQUIRE(!offset && !flags && start % GRANULE == 0 && has(handles, handle, bytes), INVALID_VALUE);
    REQUIRE(is_within(reservations, start, bytes) && !is_allocated(start, 1), INVALID_VALUE);
    return allocations[start] = bytes, CUDA_SUCCESS;
}
CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc *access, size_t count) {
    REQUIRE(has(allocations, start, bytes) && count == 1 && is_this_gpu(access->location), INVALID_VALUE);
    REQUIRE(access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, INVALID_VALUE);
    return mprotect(reinterpret_cast<void *>(start), bytes, PROT_READ | PROT_WRITE), CUDA_SUCCESS;
}
CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
    REQUIRE(has(allocations, start, bytes), INVALID_VALUE);
    mprotect(reinterpret_cast<void *>(start), bytes, PROT_NONE);
    return allocations.erase(start), CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr start, unsigned char, size_t bytes, CUstream which) {
    IN_CONTEXT;
    REQUIRE(is_allocated(start, bytes), INVALID_VALUE);
    return stream::add(which, [=] { stream::is_cold |= bytes >= L2_BYTES; });
}
CUresult cuLaunchHostFunc(CUstream which, CUhostFn function, void *data) {
    IN_CONTEXT;
    REQUIRE(!which, INVALID_VALUE);
    stream::drain(), stream::is_held = true;
    stream::holder = new std::thread([=] { function(data), stream::is_held = false; });
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream which) {
    IN_CONTEXT;
    REQUIRE(is_allocated(to, bytes) && is_allocated(from, bytes), INVALID_VALUE);
    return stream::add(which, [] {
        stream::clock += std::exchange(stream::is_cold, false) ? stream::COLD_COPY : stream::WARM_COPY;
    });
}

// What a framework does to the GPU, for tests in which it really runs on the CPU.
static void spend_a_kernels_time() {
    stream::clock += std::exchange(stream::is_cold, false) ? stream::COLD_KERNEL : stream::WARM_KERNEL;
}
extern "C" void stand_in_launch(CUstream which) { stream::add(which, spend_a_kernels_time); }
extern "C" void stand_in_fail(CUresult status) { sticky = status; }

// A launch is asynchronous, so a fault in it is reported by later calls, and by all of them.
CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream which, void **values, void **extra) {
    IN_CONTEXT;
    gridDim = {grid_x, grid_y, grid_z}, blockDim = {block_x, block_y, block_z};
    REQUIRE(gridDim.count() > 0 && grid_y <= 65535 && grid_z <= 65535, INVALID_VALUE);
    REQUIRE(blockDim.count() > 0 && blockDim.count() <= threads::MOST, INVALID_VALUE);
    REQUIRE(int(shared) <= kernel->dynamic_shared && values && !extra, INVALID_VALUE);
    return stream::add(which, [=, body = kernel->bind(values)] {
        struct sigaction ours = {}, theirs;
        ours.sa_handler = [](int) { siglongjmp(on_fault, 1); };
        sigaction(SIGSEGV, &ours, &theirs);
        threads::body = body;
        if (sigsetjmp(on_fault, 1)) sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
        for (unsigned block = 0; block < gridDim.count() && !sticky; block++) {
            blockIdx = gridDim.at(block);
            threads::run_block(kernel->has_barriers);
        }
        sigaction(SIGSEGV, &theirs, nullptr);
        spend_a_kernels_time();
    });
}

CUresult cuEventCreate(CUevent *event, unsigned) { GIVE(event, new CUevent_st); }
CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream which) {
    IN_CONTEXT;
    event->is_reached = false;
    return stream::add(which, [=] { *event = {stream::clock, true}; });
}
CUresult cuEventQuery(CUevent event) {
    if (!stream::is_held) stream::drain();
    REQUIRE(event->is_reached, NOT_READY);
    return sticky;
}
#undef cuEventElapsedTime // The driver exports every version, and the first is the one we call.
extern "C" CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    REQUIRE(start->is_reached && end->is_reached, NOT_READY);
    GIVE(milliseconds, (end->time - start->time) * 1000);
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
        API(cuMemcpyDtoH), API(cuLaunchKernel), API(cuMemGetAllocationGranularity),
        API(cuMemAddressReserve), API(cuMemAddressFree), API(cuMemCreate), API(cuMemRelease),
        API(cuMemMap), API(cuMemSetAccess), API(cuMemUnmap),
    };
    GIVE(found, known[name]);
}
