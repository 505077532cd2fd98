/* The user gives data and shapes for the whole model's inputs, and a part needs them for its own. The feeder is the
 * model cut short at the parts' inputs. ONNX Runtime runs it, since it may hold nodes that kiln lacks. */
#pragma once

#include "servers/onnxruntime/partition.h"

enum { SMALLEST, USUAL, LARGEST, RANGE_POINTS };

typedef struct Extents {
    int rank;
    int64_t dims[RANGE_POINTS][MOST_AXES];
} Extents;

typedef struct Feeder {
    Scratch *scratch;
    const Settings *settings;
    const OrtSessionOptions *session_options; /* the user's, which know their custom operators */
    const char *folder;

    Names inputs;            /* the model's */
    bool is_direct;          /* there is one part, and it has just those inputs */
    bool is_whole;           /* and it has every node */
    const char *inputs_path; /* of a model with those inputs and no nodes, for reading data */
    const char *path;        /* null unless the feeder has work to do */
    Names outputs;

    bool has_run;
    Extents *extents; /* for each output, if shapes were given */
} Feeder;

/* Its first four fields must be set. It keeps nothing of the graph, which does not outlast the partition. */
OrtStatus *feeder_describe(Feeder *feeder, const Partition *partition);

/* Calls `visit` on each batch of the option "data" or "validate". */
OrtStatus *feeder_read(const Feeder *feeder, const char *option, kiln_batch_visitor *visit, void *user);

/* Writes the parts' data, and finds their shapes. Only the first call does anything. */
OrtStatus *feeder_run(Feeder *feeder);
/* After that, gives a part with these inputs its data and its shapes. */
OrtStatus *feeder_set_options(const Feeder *feeder, Scratch *scratch, const Names *inputs, kiln_options *options);
