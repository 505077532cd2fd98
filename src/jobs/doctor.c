/* What this machine has and lacks. */
#include <stdlib.h>

#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "jobs/job.h"

static json_t *examine_cache(Arena *arena)
{
    const char *folder = cache_folder(arena);
    Error problem = {"KILN_CACHE_DIR is empty, or there is no home folder"};
    const bool works =
        folder && folder_create(arena, folder, &problem) == KILN_OK &&
        new_file_open(arena, arena_format(arena, "%s/probe", folder), &(NewFile *){NULL}, &problem) == KILN_OK;
    return json_pack("{so}", works ? "folder" : "problem", json_name(works ? folder : problem.message));
}

/* NVRTC is chosen for the first GPU that kiln can use. With none, it still serves --target. */
static void try_kernels(Arena *arena, json_t *report)
{
    const json_t *gpus = json_object_get(report, "gpus");
    const char *first = NULL;
    for (int i = 0; i < (int)json_array_size(gpus); i++) {
        json_t *gpu = json_array_get(gpus, i);
        const char *capability = json_string_value(json_object_get(gpu, "capability"));
        if (!capability || !json_is_true(json_object_get(gpu, "is_supported")))
            continue;
        char *minor;
        const long major = strtol(capability, &minor, 10);
        const char *target = arena_format(arena, "sm_%ld%s", major, minor + 1);
        json_object_set_new(gpu, "kernel", cuda_try_gpu(arena, i, target));
        first = first ? first : target;
    }
    json_object_set_new(report, "nvrtc", cuda_try_compiler(arena, first ? first : "sm_80"));
}

Status doctor_job(Job *job, Error *err)
{
    Device *cpu;
    TRY(cpu_backend.open(job->arena, &(DeviceOptions){0}, &cpu, err));
    json_object_update_new(job->report,
                           json_pack("{ss ss}", "version", KILN_VERSION, "cpu", cpu_backend.describe(cpu)));
    json_object_update_new(job->report, cuda_examine());
    try_kernels(job->arena, job->report);
    json_object_set_new(job->report, "cache", examine_cache(job->arena));
    return KILN_OK;
}
