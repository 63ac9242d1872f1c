// The GPUs themselves: how many, what they say they are, and their memory, which is the host's.
#include <cuda.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "stand_in.h"

__thread int current_gpu;

int visible_gpus(void) {
    const char *given = getenv("GPU_STAND_IN_GPUS"), *list = getenv("CUDA_VISIBLE_DEVICES");
    int installed = given ? atoi(given) : 1, count = 0;
    if (installed > MAX_GPUS) installed = MAX_GPUS;
    if (!list) return installed;
    // As in CUDA, the list ends at the first entry that names no GPU.
    for (char *end; count < installed; list = end + (*end == ','), count++) {
        long index = strtol(list, &end, 10);
        if (end == list || index < 0 || index >= installed) break;
    }
    return count;
}

// Which of the machine's GPUs a visible one is.
int installed_index(int gpu) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list) return gpu;
    while (gpu--) list = strchr(list, ',') + 1;
    return atoi(list);
}

const char *gpu_name(void) { return getenv("GPU_STAND_IN_NAME") ?: "GPU stand-in"; }

// Those of an A100, for which TensorFlow's wheel has compiled kernels.
int gpu_attribute(int attribute) {
#define IS(name, value) case CU_DEVICE_ATTRIBUTE_##name: return value
    switch (attribute) {
        IS(COMPUTE_CAPABILITY_MAJOR, 8);
        IS(MULTIPROCESSOR_COUNT, 108);
        IS(WARP_SIZE, 32);
        IS(MAX_THREADS_PER_BLOCK, 1024);
        IS(MAX_THREADS_PER_MULTIPROCESSOR, 2048);
        IS(MAX_BLOCKS_PER_MULTIPROCESSOR, 32);
        IS(MAX_BLOCK_DIM_X, 1024);
        IS(MAX_BLOCK_DIM_Y, 1024);
        IS(MAX_BLOCK_DIM_Z, 64);
        IS(MAX_GRID_DIM_X, 2147483647);
        IS(MAX_GRID_DIM_Y, 65535);
        IS(MAX_GRID_DIM_Z, 65535);
        IS(MAX_REGISTERS_PER_BLOCK, 65536);
        IS(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536);
        IS(MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10);
        IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 163 << 10);
        IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 164 << 10);
        IS(L2_CACHE_SIZE, 40 << 20);
        IS(CLOCK_RATE, 1410000);
        IS(MEMORY_CLOCK_RATE, 1215000);
        IS(GLOBAL_MEMORY_BUS_WIDTH, 5120);
        IS(UNIFIED_ADDRESSING, 1);
        IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1);
    }
    return 0;
}

// Streams, events and the like hold no state, since all work is done when its call returns. They need only differ.
void *new_handle(void) {
    static atomic_uintptr_t last = 1 << 20;
    return (void *)(last += 16);
}

static struct block {
    char *start;
    size_t size, charged;
    int gpu;
    struct block *next;
} *blocks;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// TensorFlow takes nearly all of a GPU at once. Pages that nothing touches cost nothing.
static void *map(size_t size, size_t charged, int gpu) {
    char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return NULL;
    struct block *block = malloc(sizeof *block);
    pthread_mutex_lock(&lock);
    *block = (struct block){start, size, charged, gpu, blocks};
    blocks = block;
    pthread_mutex_unlock(&lock);
    return start;
}

// Memory that does not count against the GPU's.
void *reserve(size_t size, int gpu) { return map(size, 0, gpu); }

size_t free_memory(int gpu) {
    size_t left = GPU_MEMORY;
    pthread_mutex_lock(&lock);
    for (struct block *block = blocks; block; block = block->next)
        if (block->gpu == gpu) left -= block->charged < left ? block->charged : left;
    pthread_mutex_unlock(&lock);
    return left;
}

// Kernels and NVIDIA's libraries take memory too, once TensorFlow has sized its pool. It leaves them a little more.
void *allocate(size_t size, int gpu) {
    const size_t libraries = 1 << 30;
    return gpu == HOST || size + libraries <= free_memory(gpu) ? map(size, size, gpu) : NULL;
}

// The link to the block that holds an address, or the list's end.
static struct block **find(const char *address) {
    struct block **link = &blocks;
    while (*link && !((*link)->start <= address && address < (*link)->start + (*link)->size)) link = &(*link)->next;
    return link;
}

void release(void *start) {
    pthread_mutex_lock(&lock);
    struct block **link = find(start), *block = *link;
    if (block) {
        *link = block->next;
        munmap(block->start, block->size);
        free(block);
    }
    pthread_mutex_unlock(&lock);
}

int owner(const void *address) {
    pthread_mutex_lock(&lock);
    struct block *block = *find(address);
    int gpu = block ? block->gpu : HOST;
    pthread_mutex_unlock(&lock);
    return gpu;
}

// A dozen functions copy, so copies are also counted by direction.
void copy(void *to, const void *from, size_t size) {
#define COPIED(direction)              \
    do {                               \
        ADD("copies_" direction, 1);   \
        ADD("bytes_" direction, size); \
    } while (0)
    int source = owner(from), target = owner(to);
    if (source == HOST) COPIED("from_host");
    else if (target == HOST) COPIED("to_host");
    else if (source == target) COPIED("within_gpu");
    else COPIED("between_gpus");
    memmove(to, from, size);
}
