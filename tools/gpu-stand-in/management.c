// NVML, which knows little. It is a library of its own, since the loader knows a loaded one only by its own name.
#include <stdlib.h>
#include <string.h>

// No wheel that TensorFlow needs has NVML's header.
enum { NVML_ERROR_NOT_SUPPORTED = 3 };

const char *nvmlErrorString(int error) { return "refused by the GPU stand-in"; }
int nvmlInit_v2(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return strncpy(text, "575.0.0", size), 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **gpu) { return NVML_ERROR_NOT_SUPPORTED; }
int nvmlDeviceGetHandleByUUID(const char *id, void **gpu) { return strncmp(id, "GPU-", 4) || strlen(id) != 40; }

int nvmlDeviceGetNvLinkState(void *gpu, unsigned link, int *active) {
    return getenv("GPU_STAND_IN_NVLINK") ? *active = 1, 0 : NVML_ERROR_NOT_SUPPORTED;
}
