// NCCL between the processes of one machine, through a shared file. Data really moves, since workers steer by it.
// Starts and transfers run on a thread of their own, which the caller waits for only if its communicator is blocking.
#include <cuda.h>
#include <fcntl.h>
#include <nccl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "stand_in.h"

#define NCCL(name, ...) CALL(ncclResult_t, name, __VA_ARGS__)

enum { CHUNK = 1 << 18, MAX_RANKS = 64, MAX_MESSAGES = 4096 };

// What one rank sends to another passes through here.
struct mailbox {
    atomic_size_t filled;
    size_t message_size;
    char chunk[CHUNK];
};

struct board {
    atomic_long arrivals;
    atomic_int spoilt; // A rank has aborted in the middle of a transfer.
    CUuuid gpus[MAX_RANKS];
    char chunks[MAX_RANKS][CHUNK];
    struct mailbox mailboxes[]; // By sender, and then by receiver.
};

struct message {
    char *address;
    size_t size, done;
    int peer, sending;
};

// Either messages, or every rank shows the others `total` bytes, which they keep apart or sum.
struct transfer {
    const char *from;
    char *to;
    size_t total;
    ncclDataType_t type;
    int summing, count;
    struct message messages[MAX_MESSAGES];
};

struct ncclComm {
    struct board *board;
    char path[4096];
    int size, rank, gpu, blocking, has_thread;
    long meetings;
    void *buffers;
    pthread_t thread;
    struct transfer transfer;
    cudaStream_t stream;
    atomic_int aborted, state, busy;
    struct ncclComm *next;
};

static __thread int group_depth;
static __thread struct ncclComm *grouped;
static _Atomic(cudaStream_t) busy_stream;
static const char *last_error = "";

int stream_is_busy(void *stream) { return stream && busy_stream == stream; }

void wait_for_gpu(void) {
    while (busy_stream) usleep(200);
}

// While the file that a variable names exists, the fault is on.
static int has_fault(const char *variable) { return getenv(variable) && !access(getenv(variable), F_OK); }

// As on an NVSwitch: some memory for the rings, and more for each peer and channel.
static size_t buffer_bytes(int ranks) {
    int channels = atoi(getenv("NCCL_MAX_P2P_NCHANNELS") ?: "32");
    return (528 + 14UL * (channels < 32 ? channels : 32) * (ranks - 1)) << 20;
}

// Like NCCL, it does not notice a dead peer: only an abort ends the wait.
static int meet(ncclComm_t comm) {
    comm->board->arrivals++;
    comm->meetings++;
    while (comm->board->arrivals < comm->meetings * comm->size) {
        if (comm->aborted || comm->board->spoilt) return 0;
        usleep(200);
    }
    return 1;
}

static ncclResult_t refuse(ncclResult_t result, const char *why) {
    last_error = why;
    return result;
}

static ncclResult_t connect_ranks(ncclComm_t comm) {
    const char *given = getenv("GPU_STAND_IN_NCCL_START_SECONDS");
    if (strstr(gpu_name(), "MIG")) return refuse(ncclInvalidUsage, "NCCL does not work between MIG slices");
    if (!(comm->buffers = allocate(buffer_bytes(comm->size), comm->gpu)))
        return refuse(ncclUnhandledCudaError, "out of memory");
    cuDeviceGetUuid(&comm->board->gpus[comm->rank], comm->gpu);
    // NCCL tells GPUs apart by their host too, and this variable names the host.
    for (const char *host = getenv("NCCL_HOSTID") ?: ""; *host; host++)
        comm->board->gpus[comm->rank].bytes[0] = comm->board->gpus[comm->rank].bytes[0] * 31 + *host;
    for (double left = given ? atof(given) : 0; left > 0 && !comm->aborted; left -= 0.01) usleep(10000);
    if (comm->aborted || !meet(comm)) return ncclRemoteError;
    for (int rank = 0; rank < comm->size; rank++)
        if (rank != comm->rank && !memcmp(comm->board->gpus + rank, comm->board->gpus + comm->rank, sizeof(CUuuid)))
            return refuse(ncclInvalidUsage, "Duplicate GPU detected");
    return ncclSuccess;
}

static void *run_start(void *argument) {
    ncclComm_t comm = argument;
    ncclResult_t result = connect_ranks(comm);
    unlink(comm->path);
    comm->state = result;
    return NULL;
}

static size_t width(ncclDataType_t type) {
    switch (type) {
        case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
        case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
        case ncclFloat16: return 2;
        default: return 1;
    }
}

static void add(void *total, const void *part, size_t size, ncclDataType_t type) {
#define SUM(kind) for (size_t i = 0; i < size / sizeof(kind); i++) ((kind *)total)[i] += ((const kind *)part)[i]
    if (type == ncclFloat32) SUM(float);
    else if (type == ncclFloat64) SUM(double);
    else if (width(type) == 4) SUM(uint32_t);
    else if (width(type) == 8) SUM(uint64_t);
}

static int move(ncclComm_t comm, const struct transfer *transfer) {
    for (size_t done = 0; done < transfer->total; done += CHUNK) {
        size_t size = transfer->total - done < CHUNK ? transfer->total - done : CHUNK;
        memcpy(comm->board->chunks[comm->rank], transfer->from + done, size);
        if (comm->board->spoilt || !meet(comm)) return 0;
        for (int rank = 0; rank < comm->size; rank++) {
            if (transfer->summing && rank) add(transfer->to + done, comm->board->chunks[rank], size, transfer->type);
            else memcpy(transfer->to + rank * transfer->total + done, comm->board->chunks[rank], size);
        }
        if (!meet(comm)) return 0;
    }
    return 1;
}

// Moves a chunk if the mailbox allows it, and tells whether it did.
static int advance(ncclComm_t comm, struct message *message) {
    int from = message->sending ? comm->rank : message->peer, to = message->sending ? message->peer : comm->rank;
    struct mailbox *box = &comm->board->mailboxes[from * comm->size + to];
    size_t size = message->size - message->done < CHUNK ? message->size - message->done : CHUNK;
    if ((!box->filled) != message->sending) return 0;
    if (message->sending) {
        memcpy(box->chunk, message->address + message->done, size);
        box->message_size = message->size;
    } else if (box->message_size == message->size) {
        memcpy(message->address + message->done, box->chunk, size);
    } else {
        fputs("gpu-stand-in: a send and its receive differ in size\n", stderr);
        abort();
    }
    box->filled = message->sending ? size : 0;
    message->done += size;
    return 1;
}

// Between two ranks, sends and receives pair up by their order.
static int move_messages(ncclComm_t comm, struct transfer *transfer) {
    for (int left = 1, moved = 1; left;) {
        if (comm->aborted || comm->board->spoilt) return 0;
        if (!moved) usleep(200);
        char taken[2][MAX_RANKS] = {0};
        left = moved = 0;
        for (struct message *each = transfer->messages; each < transfer->messages + transfer->count; each++)
            if (each->done < each->size && !taken[each->sending][each->peer])
                left = taken[each->sending][each->peer] = 1, moved |= advance(comm, each);
    }
    return 1;
}

// The worst that NCCL does: once one rank aborts, everyone's transfers succeed, with whatever their buffers held.
static void *run_transfer(void *argument) {
    ncclComm_t comm = argument;
    if (!(comm->transfer.count ? move_messages(comm, &comm->transfer) : move(comm, &comm->transfer))) {
        if (!comm->aborted) ADD("stale_results", 1);
        comm->board->spoilt = 1;
    }
    comm->busy = 0;
    busy_stream = NULL;
    return NULL;
}

static void join(ncclComm_t comm) {
    if (comm->has_thread) pthread_join(comm->thread, NULL);
    comm->has_thread = 0;
}

// One thread may act for several ranks within a group, so all are launched before any is waited for.
static ncclResult_t end_group(void) {
    if (group_depth) return ncclSuccess;
    ncclResult_t result = ncclSuccess;
    for (ncclComm_t comm = grouped; comm; comm = comm->next) {
        if (comm->busy && !comm->blocking) busy_stream = comm->stream;
        comm->has_thread = !pthread_create(&comm->thread, NULL, comm->busy ? run_transfer : run_start, comm);
    }
    for (; grouped; grouped = grouped->next) {
        if (grouped->blocking) join(grouped);
        result = grouped->blocking ? grouped->state : ncclInProgress;
    }
    return result;
}

static ncclResult_t start(ncclComm_t *result, int size, ncclUniqueId id, int rank, int blocking) {
    if (size > MAX_RANKS) return refuse(ncclInvalidArgument, "the GPU stand-in has at most 64 ranks");
    const char *folder = getenv("GPU_STAND_IN_NCCL_FOLDER");
    ncclComm_t comm = malloc(sizeof *comm);
    *comm = (struct ncclComm){
        .size = size, .rank = rank, .gpu = current_gpu, .blocking = blocking, .state = ncclInProgress, .next = grouped};
    snprintf(comm->path, sizeof comm->path, "%s/%s", folder ? folder : "/dev/shm", id.internal);
    size_t bytes = sizeof(struct board) + (size_t)size * size * sizeof(struct mailbox);
    int file = open(comm->path, O_RDWR | O_CREAT, 0600);
    if (file < 0 || has_fault("GPU_STAND_IN_NCCL_UNREACHABLE_WHILE"))
        return close(file), refuse(ncclSystemError, "cannot reach the other ranks");
    comm->board = ftruncate(file, bytes) ? MAP_FAILED : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (comm->board == MAP_FAILED) return ncclSystemError;
    *result = grouped = comm;
    return end_group();
}

// The transfer that this thread is putting together.
static struct transfer *transfer_of(ncclComm_t comm, size_t count, ncclDataType_t type, cudaStream_t stream) {
    if (grouped != comm) {
        if (comm->state != ncclSuccess || comm->busy) {
            fputs("gpu-stand-in: a communicator was used before its last call had ended well\n", stderr);
            abort();
        }
        join(comm);
        comm->transfer = (struct transfer){.total = count * width(type), .type = type};
        comm->busy = 1;
        comm->stream = stream, comm->next = grouped, grouped = comm;
        ADD("nccl_transfers", 1);
    }
    return &comm->transfer;
}

static void require_gpu(const void *address) {
    if (owner(address) == HOST) {
        fputs("gpu-stand-in: NCCL was given the host's memory\n", stderr);
        abort();
    }
}

static ncclResult_t share(const char *from, char *to, struct transfer *transfer, int summing) {
    require_gpu(from), require_gpu(to);
    ADD("bytes_into_nccl", transfer->total);
    transfer->from = from, transfer->to = to, transfer->summing = summing;
    return end_group();
}

static ncclResult_t post(struct transfer *transfer, struct message message) {
    require_gpu(message.address);
    if (transfer->count == MAX_MESSAGES) return refuse(ncclInvalidUsage, "too many messages for the GPU stand-in");
    if (message.sending) ADD("bytes_into_nccl", message.size);
    transfer->messages[transfer->count++] = message;
    return end_group();
}

static ncclResult_t end(ncclComm_t comm) {
    comm->aborted = 1;
    if (!comm->blocking) join(comm);
    release(comm->buffers); // The rest is not freed, because another thread may still be waiting on it.
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t error) { return error ? "failed in the GPU stand-in" : "no error"; }
const char *ncclGetLastError(ncclComm_t comm) { return last_error; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
    while (has_fault("GPU_STAND_IN_NCCL_STUCK_WHILE")) usleep(1000);
    return *error = comm->state, ncclSuccess;
}

NCCL(ncclGetVersion, (int *version), *version = NCCL_VERSION_CODE)
NCCL(ncclGetUniqueId, (ncclUniqueId *id), struct timespec now; clock_gettime(CLOCK_REALTIME, &now);
     *id = (ncclUniqueId){0}; sprintf(id->internal, "gpu-stand-in-%d-%ld-%ld", getpid(), now.tv_sec, now.tv_nsec))
NCCL(ncclGroupStart, (void), group_depth++)
NCCL(ncclGroupEnd, (void), group_depth--; return end_group())
NCCL(ncclCommInitRank, (ncclComm_t *comm, int size, ncclUniqueId id, int rank), return start(comm, size, id, rank, 1))
NCCL(ncclCommInitRankConfig, (ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config),
     if (config && config->magic != 0xcafebeef) return refuse(ncclInvalidArgument, "the config is not initialized");
     if (strcmp(getenv("NCCL_SOCKET_IFNAME") ?: "", "=lo") != 0) ADD("starts_beyond_loopback", 1);
     return start(comm, size, id, rank, !config || config->blocking))
NCCL(ncclCommAbort, (ncclComm_t comm), if (comm) return end(comm))
NCCL(ncclAllGather, (const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t on),
     return share(from, to, transfer_of(comm, count, type, on), 0))
NCCL(ncclAllReduce,
     (const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t how, ncclComm_t comm, cudaStream_t on),
     return share(from, to, transfer_of(comm, count, type, on), 1))
NCCL(ncclSend, (const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t on),
     return post(transfer_of(comm, 0, type, on), (struct message){(char *)from, count * width(type), 0, peer, 1}))
NCCL(ncclRecv, (void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t on),
     return post(transfer_of(comm, 0, type, on), (struct message){to, count * width(type), 0, peer, 0}))
