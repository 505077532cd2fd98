#include "base/read_files.h"

#include <sys/stat.h>

#include "base/containers.h"

typedef struct Mapped {
    const char *path;
    struct stat info;
} Mapped;

typedef struct ReadFiles {
    Arena *arena;
    Table paths; /* by Identity */
    VEC(Mapped) mapped;
    struct ReadFiles *outer; /* of the job whose callback started this one */
} ReadFiles;

typedef struct Identity {
    uint64_t device, inode;
} Identity;

static _Thread_local ReadFiles *current;

static void end_list(void *list)
{
    current = ((ReadFiles *)list)->outer;
}

void read_files_begin(Arena *arena)
{
    ReadFiles *list = NEW(arena, ReadFiles);
    *list = (ReadFiles){arena, .outer = current};
    arena_own(arena, end_list, list);
    current = list;
}

/* Pipes and devices hold nothing that could be lost. */
static bool identify(const char *path, Identity *identity)
{
    struct stat info;
    if (!current || !path || stat(path, &info) || !S_ISREG(info.st_mode))
        return false;
    *identity = (Identity){info.st_dev, info.st_ino};
    return true;
}

void read_files_add(const char *path)
{
    Identity identity;
    if (identify(path, &identity) && !table_get(&current->paths, &identity, sizeof identity))
        table_set(current->arena, &current->paths, &identity, sizeof identity, arena_string(current->arena, path));
}

void read_files_add_mapped(const char *path)
{
    struct stat info;
    read_files_add(path);
    if (current && !stat(path, &info))
        PUSH(current->arena, current->mapped, (Mapped){arena_string(current->arena, path), info});
}

/* A file that was deleted, or that another took the name of, is still mapped as it was. */
static bool was_written(const Mapped *file)
{
    const struct stat *then = &file->info;
    struct stat now;
    if (stat(file->path, &now) || now.st_dev != then->st_dev || now.st_ino != then->st_ino)
        return false;
    return now.st_size != then->st_size || now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
           now.st_mtim.tv_nsec != then->st_mtim.tv_nsec;
}

Status read_files_verify(Error *err)
{
    if (!current)
        return KILN_OK;
    for (int i = 0; i < current->mapped.count; i++)
        if (was_written(&current->mapped.items[i]))
            return fail(err, KILN_IO_FAILED, "%s changed while kiln was reading it; run the command again",
                        current->mapped.items[i].path);
    return KILN_OK;
}

Status read_files_protect(const char *path, Error *err)
{
    Identity identity;
    const char *input = identify(path, &identity) ? table_get(&current->paths, &identity, sizeof identity) : NULL;
    if (input)
        return fail(err, KILN_BAD_USAGE, "writing %s would overwrite the input %s; choose another name", path, input);
    return KILN_OK;
}
