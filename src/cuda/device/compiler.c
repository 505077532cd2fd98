#include "cuda/device/compiler.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/resources.h"
#include "base/tensor.h"
#include "cuda/device/nvrtc.h"

/* ---- The templates ---- */

#define EMBED(symbol, name, path)                                                                    \
    __asm__(".pushsection .rodata\nkernel_" #symbol ": .incbin \"" path "\"\n.byte 0\n.popsection"); \
    extern const char kernel_##symbol[] __attribute__((visibility("hidden")));
#include "kernel_files.h"
#undef EMBED

#define EMBED(symbol, name, path) name,
static const char *const TEMPLATE_NAMES[] = {
#include "kernel_files.h"
};
#undef EMBED

#define EMBED(symbol, name, path) kernel_##symbol,
static const char *const TEMPLATES[] = {
#include "kernel_files.h"
};

Compiler compiler_create(Arena *arena, const char *target, const char *debug_dir, const Reporter *reporter)
{
    Compiler compiler = {arena,
                         target,
                         debug_dir,
                         reporter,
                         hash_bytes(target, strlen(target), 0),
                         .digest_arena = arena_create(arena),
                         .table_lock = PTHREAD_MUTEX_INITIALIZER};
    for (int i = 0; i < COUNT_OF(TEMPLATES); i++)
        compiler.seed = hash_bytes(TEMPLATES[i], strlen(TEMPLATES[i]), compiler.seed);
    return compiler;
}

static uint64_t key_of(const Compiler *compiler, const char *text)
{
    return hash_bytes(text, strlen(text), compiler->seed);
}

typedef struct Learning {
    Compiler *compiler;
    const char *digest;
    uint64_t key;
} Learning;

static Status store_key(void *state, Error *err)
{
    (void)err;
    const Learning *learning = state;
    Arena *arena = learning->compiler->digest_arena;
    table_set_name(arena, &learning->compiler->keys_by_digest, learning->digest,
                   arena_copy(arena, &learning->key, sizeof learning->key));
    return KILN_OK;
}

uint64_t compiler_learn_key(Compiler *compiler, const char *digest, const char *text)
{
    Learning learning = {compiler, digest, key_of(compiler, text)};
    Error err;
    const Status status = guarded_under(&compiler->table_lock, store_key, &learning, &err);
    if (status != KILN_OK)
        raise_error(status, "%s", err.message);
    return learning.key;
}

uint64_t compiler_recall_key(Compiler *compiler, const char *digest)
{
    pthread_mutex_lock(&compiler->table_lock);
    const uint64_t *key = table_get_name(&compiler->keys_by_digest, digest);
    pthread_mutex_unlock(&compiler->table_lock);
    return key ? *key : 0;
}

Binary *compiler_find(Compiler *compiler, uint64_t key)
{
    pthread_mutex_lock(&compiler->table_lock);
    Binary *binary = table_get(&compiler->by_key, &key, sizeof key);
    pthread_mutex_unlock(&compiler->table_lock);
    return binary;
}

static Status index_last_binary(void *state, Error *err)
{
    (void)err;
    Compiler *compiler = state;
    Binary *binary = compiler->binaries.items[compiler->binaries.count - 1];
    table_set(compiler->arena, &compiler->by_key, &binary->key, sizeof binary->key, binary);
    return KILN_OK;
}

static Binary *add_binary(Compiler *compiler, Binary binary)
{
    Binary *added = arena_copy(compiler->arena, &binary, sizeof binary);
    PUSH(compiler->arena, compiler->binaries, added);
    Error err;
    const Status status = guarded_under(&compiler->table_lock, index_last_binary, compiler, &err);
    if (status != KILN_OK)
        raise_error(status, "%s", err.message);
    return added;
}

Binary *compiler_request(Compiler *compiler, const char *text)
{
    Binary *binary = compiler_find(compiler, key_of(compiler, text));
    if (!binary)
        binary = add_binary(compiler, (Binary){key_of(compiler, text)});
    if (!binary->text)
        binary->text = arena_string(compiler->arena, text);
    binary->is_wanted = true;
    return binary;
}

/* ---- Caches. Both hold records: a header, the code, and padding to a multiple of 8 bytes. ---- */

typedef struct Record {
    uint64_t key, size, checksum;
} Record;

static void append_record(Text *out, const Binary *binary)
{
    text_append(
        out, &(Record){binary->key, binary->code.size, hash_bytes(binary->code.data, binary->code.size, binary->key)},
        sizeof(Record));
    text_append(out, binary->code.data, binary->code.size);
    text_append(out, &(uint64_t){0}, -binary->code.size % 8);
}

static bool take_record(Bytes *rest, Binary *binary)
{
    const Record *record = (const Record *)rest->data;
    if (rest->size < sizeof *record || record->size > (rest->size - sizeof *record) / 8 * 8)
        return false;
    *binary = (Binary){record->key, .code = {rest->data + sizeof *record, record->size}};
    const size_t length = sizeof *record + round_up((int64_t)record->size, 8);
    *rest = (Bytes){rest->data + length, rest->size - length};
    return record->checksum == hash_bytes(binary->code.data, binary->code.size, binary->key);
}

static int compare_keys(const void *a, const void *b)
{
    const uint64_t left = (*(Binary *const *)a)->key, right = (*(Binary *const *)b)->key;
    return (left > right) - (left < right);
}

/* Sorted, so that the bytes do not depend on what else was compiled. */
Bytes compiler_export(Arena *arena, const Compiler *compiler)
{
    Text out = text_create(arena);
    Binary **sorted = arena_copy(arena, compiler->binaries.items, compiler->binaries.count * sizeof(Binary *));
    qsort(sorted, compiler->binaries.count, sizeof(Binary *), compare_keys);
    for (int i = 0; i < compiler->binaries.count; i++)
        if (sorted[i]->is_kept)
            append_record(&out, sorted[i]);
    return (Bytes){(uint8_t *)out.chars, out.length};
}

void compiler_import(Compiler *compiler, Bytes cache)
{
    for (Binary binary; take_record(&cache, &binary);)
        add_binary(compiler, binary)->is_kept = compiler->has_kept = true;
}

static const char *cache_path(Arena *arena, const char *folder, const Binary *binary)
{
    return arena_format(arena, "%s/%016" PRIx64 ".kernel", folder, binary->key);
}

/* A cache that is missing, damaged or read-only only costs time. */
static void read_cached(Compiler *compiler, Arena *scratch, const char *folder, Binary *binary)
{
    Bytes file;
    Binary cached;
    if (file_map(scratch, cache_path(scratch, folder, binary), &file, &(Error){0}) == KILN_OK &&
        take_record(&file, &cached) && cached.key == binary->key)
        binary->code = (Bytes){arena_copy(compiler->arena, cached.code.data, cached.code.size), cached.code.size};
}

static void write_cached(Arena *scratch, const char *folder, const Binary *binary)
{
    Error ignored;
    Text record = text_create(scratch);
    append_record(&record, binary);
    if (folder_create(scratch, folder, &ignored) == KILN_OK)
        file_write(scratch, cache_path(scratch, folder, binary), record.chars, record.length, &ignored);
}

/* ---- NVRTC ---- */

typedef struct Compilation {
    Binary *binary;
    void *program;
    int result;
} Compilation;

static Status collect(Compiler *compiler, Arena *scratch, const Nvrtc *nvrtc, Compilation *job, Error *err)
{
    size_t size = 0;
    nvrtc->log_size(job->program, &size);
    char *log = arena_alloc(scratch, size + 1, 1);
    nvrtc->log(job->program, log);
    report(compiler->reporter, KILN_LOG_DEBUG, "compiled kernel %016" PRIx64 "\n%s", job->binary->key, log);
    const bool is_ptx = strstr(compiler->target, "compute_");
    if (!job->result && !(is_ptx ? nvrtc->ptx_size : nvrtc->code_size)(job->program, &size)) {
        uint8_t *code = arena_alloc(compiler->arena, size, 1);
        (is_ptx ? nvrtc->ptx : nvrtc->code)(job->program, code);
        job->binary->code = (Bytes){code, size};
    }
    nvrtc->destroy(&job->program);
    return job->binary->code.size
               ? KILN_OK
               : fail(err, KILN_DEVICE_FAILED, "NVRTC could not compile kernel %016" PRIx64 " for %s: %s",
                      job->binary->key, compiler->target, log);
}

static Status compile_all(Compiler *compiler, Arena *scratch, Compilation *jobs, int count, const char *folder,
                          Error *err)
{
    enum { TOGETHER = 64 };
    Nvrtc nvrtc;
    if (compiler->is_forbidden)
        return fail(err, KILN_UNSUPPORTED,
                    "%d kernel(s) for %s need compiling, which --no-compile forbids; build the "
                    "engine for this GPU, with this kiln, and with a range that has these shapes",
                    count, compiler->target);
    TRY(nvrtc_load(scratch, compiler->target, &nvrtc, err));
    const char *const options[] = {arena_format(scratch, "--gpu-architecture=%s", compiler->target), "--std=c++17",
                                   "--disable-warnings", "--device-as-default-execution-space",
                                   "--ptxas-options=--verbose"};
    for (Compilation *first = jobs; first < jobs + count; first += TOGETHER) {
        const int64_t some = min_i64(TOGETHER, jobs + count - first);
        TRY(report_progress(compiler->reporter, "Compiling", first - jobs, count, err));
#pragma omp parallel for schedule(dynamic) if (with_threads(true))
        for (int64_t i = 0; i < some; i++)
            first[i].result = nvrtc.create(&first[i].program, first[i].binary->text, "kernel.cu", COUNT_OF(TEMPLATES),
                                           TEMPLATES, TEMPLATE_NAMES) ||
                              nvrtc.compile(first[i].program, COUNT_OF(options), options);
        Status status = KILN_OK;
        for (Compilation *job = first; job < first + some; job++) {
            if (collect(compiler, scratch, &nvrtc, job, err) != KILN_OK)
                status = KILN_DEVICE_FAILED;
            else if (folder)
                write_cached(scratch, folder, job->binary);
        }
        TRY(status);
    }
    return KILN_OK;
}

static Status run(Compiler *compiler, Arena *scratch, Error *err)
{
    const char *folder = cache_folder(scratch);
    VEC(Compilation) jobs = {0};
    for (int i = 0; i < compiler->binaries.count; i++) {
        Binary *binary = compiler->binaries.items[i];
        if (compiler->debug_dir && binary->text && !binary->function)
            TRY(file_write(scratch, arena_format(scratch, "%s/%016" PRIx64 ".cu", compiler->debug_dir, binary->key),
                           binary->text, strlen(binary->text), err));
        if (binary->is_wanted && !binary->code.size && folder)
            read_cached(compiler, scratch, folder, binary);
        if (binary->is_wanted && !binary->code.size)
            PUSH(scratch, jobs, (Compilation){binary});
        binary->is_wanted = false;
    }
    return jobs.count ? compile_all(compiler, scratch, jobs.items, jobs.count, folder, err) : KILN_OK;
}

Status compiler_run(Compiler *compiler, Error *err)
{
    Arena *scratch = arena_create(compiler->arena);
    const Status status = run(compiler, scratch, err);
    arena_destroy(scratch);
    return status;
}

Status compiler_rerun(Compiler *compiler, Binary *binary, Error *err)
{
    Arena *scratch = arena_create(compiler->arena);
    binary->code = (Bytes){0};
    const Status status = compile_all(compiler, scratch, &(Compilation){binary}, 1, cache_folder(scratch), err);
    arena_destroy(scratch);
    return status;
}
