#include "base/read_files.h"

#include <sys/stat.h>

#include "base/containers.h"

typedef struct ReadFiles {
    Arena *arena;
    Table paths;             /* by Identity */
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

Status read_files_protect(const char *path, Error *err)
{
    Identity identity;
    const char *input = identify(path, &identity) ? table_get(&current->paths, &identity, sizeof identity) : NULL;
    if (input)
        return fail(err, KILN_BAD_USAGE, "writing %s would overwrite the input %s; choose another name", path, input);
    return KILN_OK;
}
