// cuBLAS and cuDNN, which offer one algorithm for everything and compute nothing.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cudnn.h>
#include <string.h>

#include "stand_in.h"

#define BLAS(name, ...) CALL(cublasStatus_t, name, __VA_ARGS__)
#define DNN(name, ...) CALL(cudnnStatus_t, name, __VA_ARGS__)

BLAS(cublasCreate, (cublasHandle_t *handle), *handle = new_handle())
BLAS(cublasGetMathMode, (cublasHandle_t handle, cublasMath_t *mode), *mode = CUBLAS_DEFAULT_MATH)
BLAS(cublasGetVersion, (cublasHandle_t handle, int *version), *version = CUBLAS_VERSION)
BLAS(cublasGetProperty, (libraryPropertyType which, int *value),
     *value = which == MAJOR_VERSION ? CUBLAS_VER_MAJOR : which == MINOR_VERSION ? CUBLAS_VER_MINOR : CUBLAS_VER_PATCH)
BLAS(cublasLtCreate, (cublasLtHandle_t *handle), *handle = new_handle())
BLAS(cublasLtMatmulPreferenceCreate, (cublasLtMatmulPreference_t *preference), *preference = new_handle())
BLAS(cublasLtMatmulAlgoGetHeuristic,
     (cublasLtHandle_t handle, cublasLtMatmulDesc_t product, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
      cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d, cublasLtMatmulPreference_t preference, int wanted,
      cublasLtMatmulHeuristicResult_t *results, int *count),
     memset(results, 0, sizeof *results); *count = 1)

// XLA reads back only the types of these two descriptions, so the handle itself holds them.
static void *holding(int type) { return (void *)(type + 1L); }

static void read_back(void *handle, int is_type, void *value, size_t size) {
    memset(value, 0, size);
    if (is_type) *(int *)value = (long)handle - 1;
}

BLAS(cublasLtMatrixLayoutCreate,
     (cublasLtMatrixLayout_t *layout, cudaDataType type, uint64_t rows, uint64_t columns, int64_t stride),
     *layout = holding(type))
BLAS(cublasLtMatrixLayoutGetAttribute,
     (cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t which, void *value, size_t size, size_t *written),
     read_back(layout, which == CUBLASLT_MATRIX_LAYOUT_TYPE, value, size))
BLAS(cublasLtMatmulDescCreate, (cublasLtMatmulDesc_t *product, cublasComputeType_t compute, cudaDataType_t scale),
     *product = holding(scale))
BLAS(cublasLtMatmulDescGetAttribute,
     (cublasLtMatmulDesc_t product, cublasLtMatmulDescAttributes_t which, void *value, size_t size, size_t *written),
     read_back(product, which == CUBLASLT_MATMUL_DESC_SCALE_TYPE, value, size))

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
const char *cudnnGetErrorString(cudnnStatus_t status) { return "refused by the GPU stand-in"; }

DNN(cudnnGetProperty, (libraryPropertyType which, int *value),
    *value = which == MAJOR_VERSION ? CUDNN_MAJOR : which == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL)
DNN(cudnnCreate, (cudnnHandle_t *handle), *handle = new_handle())
DNN(cudnnBackendCreateDescriptor, (cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t *descriptor),
    *descriptor = new_handle())

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t which,
                                       cudnnBackendAttributeType_t type, int64_t wanted, int64_t *count, void *values) {
    // Lists of notes and knobs are empty. Anything else has one element, and a number is zero.
    int empty = type == CUDNN_TYPE_NUMERICAL_NOTE || type == CUDNN_TYPE_BEHAVIOR_NOTE ||
                which == CUDNN_ATTR_ENGINE_KNOB_INFO || which == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES;
    if (count) *count = !empty;
    if (values && wanted && type == CUDNN_TYPE_INT64) *(int64_t *)values = 0;
    return CUDNN_STATUS_SUCCESS;
}
