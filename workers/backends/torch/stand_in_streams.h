// Takes the place of torch's CUDA headers, whose library a CPU build lacks. There is one device,
// and every launch ends before it returns, so streams and guards have nothing to do.
#pragma once
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <c10/util/Exception.h>
#include <cuda.h>
#include <cuda_runtime.h>

#define C10_CUDA_CHECK(call)                                                            \
    do {                                                                                \
        const cudaError_t status_ = (call);                                             \
        TORCH_CHECK(status_ == cudaSuccess, "CUDA error: ", cudaGetErrorString(status_)); \
    } while (0)
#define C10_CUDA_CHECK_WARN(call) (void)(call)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#define AT_CUDA_CHECK(call) C10_CUDA_CHECK(call)

namespace c10::cuda {

struct CUDAStream {
    operator cudaStream_t() const { return nullptr; }
    cudaStream_t stream() const { return nullptr; }
    DeviceIndex device_index() const { return 0; }
    Device device() const { return Device(kCPU); }
    bool query() const { return true; }
    void synchronize() const {}
};

struct CUDAGuard {
    template <class... Anything> CUDAGuard(Anything &&...) {}
    template <class Anything> void set_device(Anything) {}
    template <class Anything> void set_index(Anything) {}
};

using OptionalCUDAGuard = CUDAGuard;
using CUDAStreamGuard = CUDAGuard;
using OptionalCUDAStreamGuard = CUDAGuard;

inline CUDAStream getCurrentCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getStreamFromPool(int = 0, DeviceIndex = -1) { return {}; }
inline void setCurrentCUDAStream(CUDAStream) {}
inline DeviceIndex current_device() { return 0; }
inline DeviceIndex device_count() { return 1; }
inline void set_device(DeviceIndex) {}
inline void device_synchronize() {}

}  // namespace c10::cuda

namespace at::cuda {

using namespace c10::cuda;

inline cudaDeviceProp *getDeviceProperties(int = 0) {
    static cudaDeviceProp found;
    cudaGetDeviceProperties(&found, 0);
    return &found;
}
inline cudaDeviceProp *getCurrentDeviceProperties() { return getDeviceProperties(); }
inline bool is_available() { return true; }
inline int64_t getNumGPUs() { return 1; }
inline int warp_size() { return 32; }

}  // namespace at::cuda
