// libcuda: the functions that must answer or move something. Kernel launches are among those that do nothing.
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "stand_in.h"

// The extra level lets cuda.h add its _v2 to the name that is counted.
#define DRIVER(name, ...) CALL(CUresult, name, __VA_ARGS__)
#define AT(pointer) ((void *)(pointer))

DRIVER(cuInit, (unsigned flags), if (!visible_gpus()) return CUDA_ERROR_NO_DEVICE)
DRIVER(cuDriverGetVersion, (int *version), *version = STAND_IN_CUDA_VERSION)
DRIVER(cuGetErrorName, (CUresult error, const char **text), *text = "CUDA_ERROR")
DRIVER(cuGetErrorString, (CUresult error, const char **text),
       *text = error == CUDA_ERROR_NO_DEVICE ? "no stand-in GPU is visible" : "refused by the GPU stand-in")
// NVIDIA's own libraries enter through these, to reach a private interface. Refused, they fail instead of crashing.
DRIVER(cuGetExportTable, (const void **table, const CUuuid *id), return CUDA_ERROR_NOT_SUPPORTED)
DRIVER(cuGetProcAddress,
       (const char *name, void **function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status),
       *function = NULL; return CUDA_ERROR_NOT_SUPPORTED)

DRIVER(cuDeviceGetCount, (int *count), *count = visible_gpus())
DRIVER(cuDeviceGet, (CUdevice *gpu, int index), *gpu = index;
       if (index < 0 || index >= visible_gpus()) return CUDA_ERROR_INVALID_DEVICE)
DRIVER(cuDeviceGetName, (char *name, int size, CUdevice gpu), snprintf(name, size, "%s", gpu_name()))

// Each host name has GPUs of its own, so that pods do not share any.
static CUresult identify(CUuuid *id, CUdevice gpu) {
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    uint64_t words[2] = {0, installed_index(gpu)};
    for (char *letter = host; *letter; letter++) words[0] = words[0] * 131 + *letter;
    memcpy(id, words, sizeof *id);
    return CUDA_SUCCESS;
}

DRIVER(cuDeviceGetUuid, (CUuuid *id, CUdevice gpu), return identify(id, gpu))
DRIVER(cuDeviceGetPCIBusId, (char *id, int size, CUdevice gpu), snprintf(id, size, "0000:%02x:00.0", 0x80 + gpu))
DRIVER(cuDeviceGetAttribute, (int *value, CUdevice_attribute which, CUdevice gpu), *value = gpu_attribute(which))
DRIVER(cuDeviceTotalMem, (size_t *size, CUdevice gpu), *size = GPU_MEMORY)
DRIVER(cuDeviceCanAccessPeer, (int *can, CUdevice gpu, CUdevice peer), *can = gpu != peer)

// Each GPU has one context, which is its index plus one.
static __thread CUcontext context;

DRIVER(cuDevicePrimaryCtxRetain, (CUcontext *primary, CUdevice gpu), *primary = AT(gpu + 1L))
DRIVER(cuDevicePrimaryCtxGetState, (CUdevice gpu, unsigned *flags, int *active), *flags = *active = 0)
DRIVER(cuCtxSetCurrent, (CUcontext next), context = next; current_gpu = next ? (intptr_t)next - 1 : 0)
DRIVER(cuCtxGetCurrent, (CUcontext *current), *current = context)
DRIVER(cuCtxSynchronize, (void), wait_for_gpu())
DRIVER(cuCtxGetDevice, (CUdevice *gpu), *gpu = current_gpu)
DRIVER(cuCtxGetStreamPriorityRange, (int *least, int *greatest), *least = *greatest = 0)

DRIVER(cuMemGetInfo, (size_t *available, size_t *total), *available = free_memory(current_gpu), *total = GPU_MEMORY)
DRIVER(cuMemAlloc, (CUdeviceptr *start, size_t size),
       if (!(*start = (CUdeviceptr)allocate(size, current_gpu))) return CUDA_ERROR_OUT_OF_MEMORY)
DRIVER(cuMemHostAlloc, (void **start, size_t size, unsigned flags),
       if (!(*start = allocate(size, HOST))) return CUDA_ERROR_OUT_OF_MEMORY)
DRIVER(cuMemFree, (CUdeviceptr start), release(AT(start)))
DRIVER(cuMemFreeHost, (void *start), release(start))
DRIVER(cuMemGetAllocationGranularity,
       (size_t *size, const CUmemAllocationProp *kind, CUmemAllocationGranularity_flags flags), *size = 2 << 20)

// A range of addresses is usable as soon as it is reserved. What is mapped into it only counts against the memory.
DRIVER(cuMemAddressReserve, (CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr near, unsigned long long flags),
       if (!(*start = (CUdeviceptr)reserve(size, current_gpu))) return CUDA_ERROR_OUT_OF_MEMORY)
DRIVER(cuMemAddressFree, (CUdeviceptr start, size_t size), release(AT(start)))
DRIVER(cuMemCreate,
       (CUmemGenericAllocationHandle *memory, size_t size, const CUmemAllocationProp *kind, unsigned long long flags),
       if (!(*memory = (uintptr_t)allocate(size, current_gpu))) return CUDA_ERROR_OUT_OF_MEMORY)
DRIVER(cuMemRelease, (CUmemGenericAllocationHandle memory), release(AT(memory)))

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
    int gpu = owner(AT(address));
    if (which == CU_POINTER_ATTRIBUTE_CONTEXT) *(CUcontext *)value = AT(gpu + 1L);
    else if (which == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int *)value = gpu;
    else if (which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
        *(unsigned *)value = gpu == HOST ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    else return CUDA_ERROR_NOT_SUPPORTED;
    return CUDA_SUCCESS;
}

DRIVER(cuMemcpyHtoD, (CUdeviceptr to, const void *from, size_t size), copy(AT(to), from, size))
DRIVER(cuMemcpyDtoH, (void *to, CUdeviceptr from, size_t size), copy(to, AT(from), size))
DRIVER(cuMemcpyDtoD, (CUdeviceptr to, CUdeviceptr from, size_t size), copy(AT(to), AT(from), size))
DRIVER(cuMemcpyHtoDAsync, (CUdeviceptr to, const void *from, size_t size, CUstream on), copy(AT(to), from, size))
DRIVER(cuMemcpyDtoHAsync, (void *to, CUdeviceptr from, size_t size, CUstream on), copy(to, AT(from), size))
DRIVER(cuMemcpyDtoDAsync, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream on), copy(AT(to), AT(from), size))
DRIVER(cuMemcpyPeerAsync,
       (CUdeviceptr to, CUcontext target, CUdeviceptr from, CUcontext source, size_t size, CUstream on),
       copy(AT(to), AT(from), size))

static void fill(unsigned *words, unsigned value, size_t count) {
    while (count--) words[count] = value;
}

DRIVER(cuMemsetD8, (CUdeviceptr to, unsigned char value, size_t count), memset(AT(to), value, count))
DRIVER(cuMemsetD32, (CUdeviceptr to, unsigned value, size_t count), fill(AT(to), value, count))
DRIVER(cuMemsetD8Async, (CUdeviceptr to, unsigned char value, size_t count, CUstream on), memset(AT(to), value, count))
DRIVER(cuMemsetD32Async, (CUdeviceptr to, unsigned value, size_t count, CUstream on), fill(AT(to), value, count))

DRIVER(cuStreamCreate, (CUstream *stream, unsigned flags), *stream = new_handle())
DRIVER(cuStreamCreateWithPriority, (CUstream *stream, unsigned flags, int priority), *stream = new_handle())
DRIVER(cuStreamSynchronize, (CUstream stream), const char *brake = getenv("GPU_STAND_IN_SLOW_WHILE");
       if (brake && !access(brake, F_OK)) usleep(150000))
DRIVER(cuStreamQuery, (CUstream stream), if (stream_is_busy(stream)) return CUDA_ERROR_NOT_READY)
DRIVER(cuLaunchHostFunc, (CUstream stream, CUhostFn function, void *data), function(data))
DRIVER(cuEventCreate, (CUevent *event, unsigned flags), *event = new_handle())
DRIVER(cuEventElapsedTime, (float *milliseconds, CUevent start, CUevent end), *milliseconds = 1)

DRIVER(cuModuleLoadData, (CUmodule *module, const void *image), *module = new_handle())
DRIVER(cuModuleLoadFatBinary, (CUmodule *module, const void *image), *module = new_handle())
DRIVER(cuModuleLoadDataEx, (CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values),
       *module = new_handle())
DRIVER(cuModuleGetFunction, (CUfunction *kernel, CUmodule module, const char *name), *kernel = new_handle())
DRIVER(cuFuncGetAttribute, (int *value, CUfunction_attribute which, CUfunction kernel),
       *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags,
       (int *blocks, CUfunction kernel, int threads, size_t shared, unsigned flags), *blocks = 2)

// No kernel reads XLA's constants, so they can all lie in one place.
CUresult cuModuleGetGlobal(CUdeviceptr *start, size_t *size, CUmodule module, const char *name) {
    static void *constants[MAX_GPUS];
    if (!constants[current_gpu]) constants[current_gpu] = reserve(GPU_MEMORY, current_gpu);
    if (start) *start = (CUdeviceptr)constants[current_gpu];
    if (size) *size = GPU_MEMORY;
    return CUDA_SUCCESS;
}
