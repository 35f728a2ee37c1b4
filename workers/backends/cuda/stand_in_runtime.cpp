// Takes the place of libcudart in a library that nvcc builds for the emulated GPU.
//
// Device memory is host memory, and every call ends before it returns, so streams and events have
// nothing to order. What needs the engine goes to stand_in_runtime.py through one hook. A fault is
// kept there and not returned, since host code often exits on an error.
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <map>
#include <vector>

namespace {

struct Symbol {
    const void *fatbin;
    const char *name;
    int64_t max_dynamic_shared;  // Negative until the host raises it.
};

struct Configuration {
    dim3 grid, block;
    size_t shared;
    cudaStream_t stream;
};

// A function, since kernels register themselves before this file's statics are made.
std::map<const void *, Symbol> &symbols() {
    static auto *all = new std::map<const void *, Symbol>;
    return *all;
}

// A variable's copy in host code that was compiled apart, and the one that nvcc registers.
std::map<const void *, const void *> &aliases() {
    static auto *all = new std::map<const void *, const void *>;
    return *all;
}

std::vector<Configuration> pending;
int64_t (*hook)(const char *, const int64_t *, int);
constexpr size_t MEMORY = size_t(40) << 30, PITCH = 512;
char handle;  // Stands for every stream and event.

template <class... Words> int64_t ask(const char *what, Words... given) {
    const int64_t words[] = {(int64_t)given..., 0};
    return hook ? hook(what, words, sizeof...(given)) : 0;
}

template <class... Words> int64_t about(const char *what, const void *symbol, Words... given) {
    const Symbol &found = symbols()[symbol];
    return ask(what, found.fatbin, found.name, given...);
}

cudaError_t launch(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                   bool cooperative = false) {
    about("launch", kernel, arguments, shared, symbols()[kernel].max_dynamic_shared, cooperative,
          grid.x, grid.y, grid.z, block.x, block.y, block.z);
    return cudaSuccess;
}

cudaError_t copy(void *to, const void *from, size_t size) {
    if (size && ask("fits", to, size) && ask("fits", from, size)) memmove(to, from, size);
    return cudaSuccess;
}

cudaError_t fill(void *to, int byte, size_t size) {
    if (size && ask("fits", to, size)) memset(to, byte, size);
    return cudaSuccess;
}

cudaError_t allocate(void **pointer, size_t size) {
    *pointer = (void *)ask("allocate", size);
    return *pointer ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t copy_rows(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
                      size_t rows) {
    for (size_t i = 0; i < rows; i++)
        copy((char *)to + i * to_pitch, (const char *)from + i * from_pitch, width);
    return cudaSuccess;
}

cudaError_t fill_rows(void *to, size_t pitch, int byte, size_t width, size_t rows) {
    for (size_t i = 0; i < rows; i++) fill((char *)to + i * pitch, byte, width);
    return cudaSuccess;
}

cudaError_t release(void *pointer) {
    if (pointer) ask("free", pointer);
    return cudaSuccess;
}

char *variable(const void *symbol) {
    return (char *)about("variable", aliases().count(symbol) ? aliases()[symbol] : symbol);
}

cudaError_t to_symbol(const void *symbol, const void *from, size_t size, size_t offset) {
    char *start = variable(symbol);
    return start ? copy(start + offset, from, size) : cudaSuccess;
}

cudaError_t from_symbol(void *to, const void *symbol, size_t size, size_t offset) {
    char *start = variable(symbol);
    return start ? copy(to, start + offset, size) : cudaSuccess;
}

template <class Place, class Value> cudaError_t give(Place *place, Value value) {
    *place = (Place)value;
    return cudaSuccess;
}

int attribute(cudaDeviceAttr which) {
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return ask("architecture") / 10;
    case cudaDevAttrComputeCapabilityMinor: return ask("architecture") % 10;
    case cudaDevAttrMultiProcessorCount: return ask("multiprocessors");
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return ask("max_shared");
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return ask("max_shared") + 1024;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrReservedSharedMemoryPerBlock:
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 0x7fffffff;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor:
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrTotalConstantMemory:
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 1 << 16;
    case cudaDevAttrL2CacheSize: return 40 << 20;
    case cudaDevAttrClockRate: return 1410000;
    case cudaDevAttrMemoryClockRate: return 1215000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrUnifiedAddressing: return 1;
    default: return ask("unknown_attribute", which);
    }
}

}  // namespace

#define API(name, parameters, result) \
    cudaError_t name parameters { return result; }
// By its symbol alone, since the parameters of some differ between releases.
#define NOTHING(name)                       \
    cudaError_t nothing_##name() asm(#name); \
    cudaError_t nothing_##name() { return cudaSuccess; }

extern "C" {

void orchestrate_set_hook(decltype(hook) given) { hook = given; }
int orchestrate_alias(const void *copy, const void *registered) {
    return aliases().emplace(copy, registered).second;
}

// What nvcc's own code calls. Its wrapper has the fat binary's address after two integers.
void **__cudaRegisterFatBinary(void *wrapper) { return ((void ***)wrapper)[1]; }
void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **) {}
char __cudaInitModule(void **) { return 1; }
void __cudaRegisterFunction(void **fatbin, const char *host, char *, const char *name) {
    symbols()[host] = {fatbin, name, -1};
}
void __cudaRegisterVar(void **fatbin, char *host, char *, const char *name) {
    symbols()[host] = {fatbin, name, -1};
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    pending.push_back({grid, block, shared, stream});
    return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void *stream) {
    Configuration last = pending.back();
    pending.pop_back();
    *grid = last.grid, *block = last.block, *shared = last.shared;
    return give((cudaStream_t *)stream, last.stream);
}
API(__cudaGetKernel, (const void **kernel, const void *host), give(kernel, host))

#define LAUNCH (const void *k, dim3 grid, dim3 block, void **args, size_t shared, cudaStream_t)
API(__cudaLaunchKernel, LAUNCH, launch(k, grid, block, args, shared))
API(__cudaLaunchKernel_ptsz, LAUNCH, launch(k, grid, block, args, shared))
API(cudaLaunchKernel, LAUNCH, launch(k, grid, block, args, shared))
API(cudaLaunchCooperativeKernel, LAUNCH, launch(k, grid, block, args, shared, true))

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *how, const void *kernel, void **args) {
    bool cooperative = false;
    for (unsigned i = 0; i < how->numAttrs; i++) {
        const cudaLaunchAttribute &each = how->attrs[i];
        cooperative |= each.id == cudaLaunchAttributeCooperative && each.val.cooperative;
        if (each.id == cudaLaunchAttributeClusterDimension) ask("clusters");
    }
    return launch(kernel, how->gridDim, how->blockDim, args, how->dynamicSmemBytes, cooperative);
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute which, int value) {
    if (which == cudaFuncAttributeMaxDynamicSharedMemorySize)
        symbols()[kernel].max_dynamic_shared = value;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *found, const void *kernel) {
    memset(found, 0, sizeof *found);
    found->ptxVersion = found->binaryVersion = ask("architecture");
    found->sharedSizeBytes = about("static_shared", kernel);
    found->maxThreadsPerBlock = about("max_threads", kernel);
    found->maxDynamicSharedSizeBytes = (48 << 10) - found->sharedSizeBytes;
    found->numRegs = 32;
    return cudaSuccess;
}

API(cudaOccupancyMaxActiveBlocksPerMultiprocessor,
    (int *blocks, const void *kernel, int threads, size_t shared),
    give(blocks, about("occupancy", kernel, threads, shared)))
API(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags,
    (int *blocks, const void *kernel, int threads, size_t shared, unsigned),
    give(blocks, about("occupancy", kernel, threads, shared)))
NOTHING(cudaFuncSetCacheConfig)

API(cudaMalloc, (void **pointer, size_t size), allocate(pointer, size))
API(cudaMallocAsync, (void **pointer, size_t size, cudaStream_t), allocate(pointer, size))
API(cudaMallocManaged, (void **pointer, size_t size, unsigned), allocate(pointer, size))
API(cudaMallocHost, (void **pointer, size_t size), allocate(pointer, size))
API(cudaHostAlloc, (void **pointer, size_t size, unsigned), allocate(pointer, size))
API(cudaFree, (void *pointer), release(pointer))
API(cudaFreeAsync, (void *pointer, cudaStream_t), release(pointer))
API(cudaFreeHost, (void *pointer), release(pointer))
API(cudaMemset, (void *to, int byte, size_t size), fill(to, byte, size))
API(cudaMemsetAsync, (void *to, int byte, size_t size, cudaStream_t), fill(to, byte, size))
API(cudaMemcpy, (void *to, const void *from, size_t size, cudaMemcpyKind), copy(to, from, size))
API(cudaMemcpyAsync, (void *to, const void *from, size_t size, cudaMemcpyKind, cudaStream_t),
    copy(to, from, size))
API(cudaMallocPitch, (void **pointer, size_t *pitch, size_t width, size_t rows),
    allocate(pointer, rows * (*pitch = (width + PITCH - 1) / PITCH * PITCH)))
API(cudaMemcpy2D, (void *to, size_t a, const void *from, size_t b, size_t w, size_t h, cudaMemcpyKind),
    copy_rows(to, a, from, b, w, h))
API(cudaMemcpy2DAsync,
    (void *to, size_t a, const void *from, size_t b, size_t w, size_t h, cudaMemcpyKind, cudaStream_t),
    copy_rows(to, a, from, b, w, h))
API(cudaMemset2D, (void *to, size_t pitch, int byte, size_t w, size_t h),
    fill_rows(to, pitch, byte, w, h))
API(cudaMemset2DAsync, (void *to, size_t pitch, int byte, size_t w, size_t h, cudaStream_t),
    fill_rows(to, pitch, byte, w, h))
API(cudaMemGetInfo, (size_t *unused, size_t *all), give(unused, *all = MEMORY))
API(cudaHostRegister, (void *host, size_t size, unsigned), (ask("share", host, size), cudaSuccess))
API(cudaHostUnregister, (void *host), release(host))
API(cudaHostGetDevicePointer, (void **device, void *host, unsigned), give(device, host))
NOTHING(cudaMemAdvise)
NOTHING(cudaMemPrefetchAsync)
API(cudaMemcpyToSymbol, (const void *to, const void *from, size_t size, size_t at, cudaMemcpyKind),
    to_symbol(to, from, size, at))
API(cudaMemcpyToSymbolAsync,
    (const void *to, const void *from, size_t size, size_t at, cudaMemcpyKind, cudaStream_t),
    to_symbol(to, from, size, at))
API(cudaMemcpyFromSymbol, (void *to, const void *from, size_t size, size_t at, cudaMemcpyKind),
    from_symbol(to, from, size, at))
API(cudaMemcpyFromSymbolAsync,
    (void *to, const void *from, size_t size, size_t at, cudaMemcpyKind, cudaStream_t),
    from_symbol(to, from, size, at))
API(cudaGetSymbolAddress, (void **address, const void *symbol), give(address, variable(symbol)))

API(cudaGetDevice, (int *device), give(device, 0))
API(cudaGetDeviceCount, (int *count), give(count, 1))
API(cudaDeviceGetAttribute, (int *value, cudaDeviceAttr which, int), give(value, attribute(which)))
API(cudaRuntimeGetVersion, (int *version), give(version, CUDART_VERSION))
API(cudaDriverGetVersion, (int *version), give(version, CUDART_VERSION))

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *found, int) {
    memset(found, 0, sizeof *found);
    snprintf(found->name, sizeof found->name, "emulated sm_%d", (int)ask("architecture"));
    found->totalGlobalMem = MEMORY;
#define SET(field, which) found->field = attribute(cudaDevAttr##which)
    SET(major, ComputeCapabilityMajor), SET(minor, ComputeCapabilityMinor);
    SET(multiProcessorCount, MultiProcessorCount), SET(warpSize, WarpSize);
    SET(sharedMemPerBlock, MaxSharedMemoryPerBlock), SET(l2CacheSize, L2CacheSize);
    SET(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin);
    SET(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor);
    SET(maxThreadsPerBlock, MaxThreadsPerBlock), SET(totalConstMem, TotalConstantMemory);
    SET(maxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor);
    SET(maxBlocksPerMultiProcessor, MaxBlocksPerMultiprocessor);
    SET(regsPerBlock, MaxRegistersPerBlock), SET(cooperativeLaunch, CooperativeLaunch);
    SET(regsPerMultiprocessor, MaxRegistersPerMultiprocessor);
    SET(maxThreadsDim[0], MaxBlockDimX), SET(maxGridSize[0], MaxGridDimX);
    SET(maxThreadsDim[1], MaxBlockDimY), SET(maxGridSize[1], MaxGridDimY);
    SET(maxThreadsDim[2], MaxBlockDimZ), SET(maxGridSize[2], MaxGridDimZ);
    return cudaSuccess;
}

const char *cudaGetErrorName(cudaError_t error) { return error ? "cudaError" : "cudaSuccess"; }
const char *cudaGetErrorString(cudaError_t error) { return error ? "an error" : "no error"; }
NOTHING(cudaGetLastError)
NOTHING(cudaPeekAtLastError)
NOTHING(cudaDeviceSetLimit)
NOTHING(cudaDeviceSetSharedMemConfig)
NOTHING(cudaProfilerStart)
NOTHING(cudaProfilerStop)
NOTHING(cudaSetDeviceFlags)
NOTHING(cudaSetDevice)
NOTHING(cudaDeviceSynchronize)
NOTHING(cudaDeviceSetCacheConfig)
API(cudaStreamCreate, (cudaStream_t *stream), give(stream, &handle))
API(cudaStreamCreateWithFlags, (cudaStream_t *stream, unsigned), give(stream, &handle))
API(cudaStreamCreateWithPriority, (cudaStream_t *stream, unsigned, int), give(stream, &handle))
API(cudaStreamIsCapturing, (cudaStream_t, cudaStreamCaptureStatus *status), give(status, 0))
NOTHING(cudaStreamDestroy)
API(cudaDeviceGetStreamPriorityRange, (int *least, int *most), give(least, *most = 0))
NOTHING(cudaStreamSetAttribute)
NOTHING(cudaStreamQuery)
NOTHING(cudaStreamSynchronize)
NOTHING(cudaStreamWaitEvent)
API(cudaEventCreate, (cudaEvent_t *event), give(event, &handle))
API(cudaEventCreateWithFlags, (cudaEvent_t *event, unsigned), give(event, &handle))
API(cudaEventElapsedTime, (float *milliseconds, cudaEvent_t, cudaEvent_t), give(milliseconds, 1))
NOTHING(cudaEventDestroy)
NOTHING(cudaEventQuery)
NOTHING(cudaEventRecord)
NOTHING(cudaEventSynchronize)

}  // extern "C"
