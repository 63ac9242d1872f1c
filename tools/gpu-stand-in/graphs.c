// CUDA graphs, which XLA calls command buffers. Kernels do nothing, so a graph keeps only its copies.
#include <cuda.h>
#include <stdlib.h>

#include "stand_in.h"

#define DRIVER(name, ...) CALL(CUresult, name, __VA_ARGS__)

struct CUgraphNode_st {
    CUDA_MEMCPY3D copy;
    CUgraphNode next;
};

// An instance shares the graph's nodes, since XLA makes one of each graph and keeps the two together.
struct CUgraph_st {
    CUgraphNode first, last;
    size_t count;
};

__thread CUgraph captured_graph;

static CUgraph new_graph(void) { return calloc(1, sizeof(struct CUgraph_st)); }

static CUgraphNode add_node(CUgraph graph) {
    CUgraphNode node = calloc(1, sizeof *node);
    *(graph->count++ ? &graph->last->next : &graph->first) = node;
    return graph->last = node;
}

static void list_nodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    size_t listed = 0;
    for (CUgraphNode node = graph->first; nodes && node && listed < *count; node = node->next) nodes[listed++] = node;
    *count = nodes ? listed : graph->count;
}

DRIVER(cuGraphCreate, (CUgraph *graph, unsigned flags), *graph = new_graph())
DRIVER(cuGraphGetNodes, (CUgraph graph, CUgraphNode *nodes, size_t *count), list_nodes(graph, nodes, count))
DRIVER(cuGraphGetRootNodes, (CUgraph graph, CUgraphNode *nodes, size_t *count), list_nodes(graph, nodes, count))
DRIVER(cuGraphDestroy, (CUgraph graph),
       for (CUgraphNode node = graph->first, next; node; node = next) next = node->next, free(node);
       free(graph))

#define ADDS_NODE(name, parameters, ...) \
    DRIVER(name, (CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count, UNPACK parameters), \
           *node = add_node(graph); __VA_ARGS__)
#define UNPACK(...) __VA_ARGS__

ADDS_NODE(cuGraphAddKernelNode, (const CUDA_KERNEL_NODE_PARAMS *kernel))
ADDS_NODE(cuGraphAddMemsetNode, (const CUDA_MEMSET_NODE_PARAMS *fill, CUcontext context))
ADDS_NODE(cuGraphAddChildGraphNode, (CUgraph child))
ADDS_NODE(cuGraphAddMemcpyNode, (const CUDA_MEMCPY3D *what, CUcontext context), (*node)->copy = *what)
// A branch or a loop gets graphs for its bodies, which never run.
ADDS_NODE(cuGraphAddNode, (CUgraphNodeParams *what), if (what->type == CU_GRAPH_NODE_TYPE_CONDITIONAL) {
    what->conditional.phGraph_out = calloc(what->conditional.size, sizeof(CUgraph));
    for (unsigned body = 0; body < what->conditional.size; body++) what->conditional.phGraph_out[body] = new_graph();
})
DRIVER(cuGraphAddEmptyNode, (CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count),
       *node = add_node(graph))
DRIVER(cuGraphExecMemcpyNodeSetParams, (CUgraphExec instance, CUgraphNode node, const CUDA_MEMCPY3D *what, CUcontext on),
       node->copy = *what)

DRIVER(cuGraphInstantiate, (CUgraphExec *instance, CUgraph graph, unsigned long long flags),
       *instance = (CUgraphExec)graph)
DRIVER(cuGraphLaunch, (CUgraphExec instance, CUstream on),
       for (CUgraphNode node = ((CUgraph)instance)->first; node; node = node->next)
           if (node->copy.WidthInBytes)
               copy((void *)node->copy.dstDevice, (void *)node->copy.srcDevice, node->copy.WidthInBytes))

// XLA captures calls of cuBLAS and cuDNN. All that a thread calls meanwhile becomes one node.
DRIVER(cuStreamBeginCaptureToGraph,
       (CUstream stream, CUgraph graph, const CUgraphNode *after, const CUgraphEdgeData *edges, size_t count,
        CUstreamCaptureMode mode),
       add_node(captured_graph = graph))
DRIVER(cuStreamEndCapture, (CUstream stream, CUgraph *graph), *graph = captured_graph; captured_graph = NULL)
DRIVER(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus *status),
       *status = captured_graph ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE)
