/* From the text of kernels to machine code, through NVRTC, behind a cache on disk and one in the engine. */
#pragma once

#include "base/containers.h"
#include "base/file.h"
#include "base/report.h"

typedef struct Binary {
    uint64_t key;     /* of its text, the templates and the target */
    const char *text; /* null if it came from an engine */
    Bytes code;       /* empty until it is compiled */
    bool is_wanted;   /* by the next compiler_run */
    bool is_kept;     /* it belongs in the engine */
    void *loaded;     /* these two are for the caller: its function, and the same once that may be launched */
    void *_Atomic function;
} Binary;

typedef struct Compiler {
    Arena *arena;
    const char *target, *debug_dir;
    const Reporter *reporter;
    uint64_t seed;
    bool has_kept;     /* kernels were compiled ahead, or imported */
    bool is_forbidden; /* to compile; the caches may still serve */
    Table by_key, keys_by_digest;
    Arena *digest_arena;
    pthread_mutex_t table_lock; /* around those three */
    VEC(Binary *) binaries;
} Compiler;

Compiler compiler_create(Arena *arena, const char *target, const char *debug_dir, const Reporter *reporter);

/* Any thread may call these three at any time, while the other functions serve one thread at a time. */

/* Gives the text's key, and remembers it by the digest of a sketch of the same kernel. */
uint64_t compiler_learn_key(Compiler *compiler, const char *digest, const char *text);
/* Zero if it has not been learned. */
uint64_t compiler_recall_key(Compiler *compiler, const char *digest);
/* Null if that text has never been asked for or imported. */
Binary *compiler_find(Compiler *compiler, uint64_t key);

Binary *compiler_request(Compiler *compiler, const char *text);
/* Compiles all that has been asked for, in parallel. What fails is not tried again until it is asked for again. */
Status compiler_run(Compiler *compiler, Error *err);
/* One again, whatever the caches hold. */
Status compiler_rerun(Compiler *compiler, Binary *binary, Error *err);

Bytes compiler_export(Arena *arena, const Compiler *compiler);
/* Borrows the bytes. */
void compiler_import(Compiler *compiler, Bytes cache);
