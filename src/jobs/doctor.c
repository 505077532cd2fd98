/* What this machine has and lacks. */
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

Status doctor_job(Job *job, Error *err)
{
    Device *cpu;
    TRY(cpu_backend.open(job->arena, &(DeviceOptions){0}, &cpu, err));
    json_object_update_new(job->report,
                           json_pack("{ss ss}", "version", KILN_VERSION, "cpu", cpu_backend.describe(cpu)));
    json_object_update_new(job->report, cuda_examine());
    json_object_set_new(job->report, "cache", examine_cache(job->arena));
    return KILN_OK;
}
