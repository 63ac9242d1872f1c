// What the parts share. They become one library, which is linked under the name of each library it stands in for.
#pragma once
#include <stddef.h>

enum { MAX_GPUS = 16, STAND_IN_CUDA_VERSION = 12090, HOST = -1 };

// A line of this process's file of counts.
struct tally {
    long count, line;
};

void add_to(struct tally per_gpu[MAX_GPUS], const char *name, long amount);

#define ADD(name, amount)                      \
    do {                                       \
        static struct tally tallies[MAX_GPUS]; \
        add_to(tallies, name, amount);         \
    } while (0)

// A function that is counted, runs the statements after its parameters, and succeeds unless they return.
#define CALL(type, name, parameters, ...) \
    type name parameters {                \
        ADD(#name, 1);                    \
        __VA_ARGS__;                      \
        return 0;                         \
    }

// The build writes one of these for every function in the headers. Those that must answer something override it.
#define NOTHING(name) __attribute__((weak)) CALL(int, name, (void))

extern __thread int current_gpu;
extern __thread struct CUgraph_st *captured_graph;

static const size_t GPU_MEMORY = 8UL << 30;

int visible_gpus(void);
int installed_index(int gpu);
const char *gpu_name(void);
size_t free_memory(int gpu);
int stream_is_busy(void *stream);
void wait_for_gpu(void);
void *reserve(size_t size, int gpu);
void *new_handle(void);
void *allocate(size_t size, int gpu);
void release(void *start);
int owner(const void *address);
void copy(void *to, const void *from, size_t size);
int gpu_attribute(int attribute);
