/* The provider in one session, and the parts of the model that it runs. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "servers/onnxruntime/feeder.h"

enum { ON_CPU = -1 };

typedef struct Provider {
    OrtEp interface;
    Scratch scratch;
    const char *name;
    const OrtLogger *logger;
    int ordinal;   /* of its GPU, or ON_CPU */
    kiln_gpu *gpu; /* null on the CPU */
    Settings settings;
    OrtSessionOptions *session_options;
    /* Held back until compiling, the one step whose failure does not move the session to the CPU unasked. */
    OrtStatus *problem;
    bool has_compiled;
    Feeder feeder;
    Names taken_outputs; /* of all its parts */
    uint64_t data_hash;
    const char *folder; /* temporary: models and data, until every part is built */
    atomic_size_t folder_users;
} Provider;

typedef struct Runner Runner;

typedef struct Part {
    OrtNodeComputeInfo interface;
    Provider *provider;
    Scratch scratch;
    Names inputs, outputs;
    size_t *input_places; /* among the fused node's, which may include constants */
    const char *model_path, *engine_path;
    pthread_mutex_t lock; /* around the rest */
    kiln_engine *engine;  /* null until it is built */
    Runner *idle_runners;
} Part;

/* ---- provider.c ---- */

OrtStatus *provider_create(const char *name, int ordinal, const OrtSessionOptions *options, const OrtLogger *logger,
                           Provider **created);
void provider_destroy(Provider *provider);

/* ---- engines.c ---- */

/* The provider's temporary folder goes with its last user. */
OrtStatus *folder_open(Provider *provider);
void folder_leave(Provider *provider);
void folder_remove(Provider *provider);

/* Notes what the user's data holds, since engines are known by that too. */
OrtStatus *hash_data(Provider *provider);
/* Writes the part's model, and loads its engine from the cache or builds it. Without data, building waits. */
OrtStatus *part_prepare(Part *part, size_t number, const OrtGraph *graph, const OrtNode *fused);
/* Builds on the tensors of a run, which lie on the provider's device. */
OrtStatus *part_build_on(Part *part, const kiln_tensor *inputs);

/* ---- run.c ---- */

/* Until it is called again, this thread's runs may return while their work is still queued. */
void allow_early_return(bool is_allowed);
OrtStatus *part_run(Part *part, OrtKernelContext *kernel);
void part_release_runners(Part *part);
