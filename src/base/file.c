#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

static void unmap(void *resource)
{
    const Bytes *mapping = resource;
    if (mapping->size)
        munmap((void *)mapping->data, mapping->size);
}

static Status map_descriptor(int descriptor, const char *path, Bytes *mapping, Error *err)
{
    struct stat info;
    if (fstat(descriptor, &info) || !S_ISREG(info.st_mode))
        return fail(err, KILN_IO_FAILED, "cannot read %s: it is not a file", path);
    const void *data = info.st_size ? mmap(NULL, info.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0) : "";
    if (data == MAP_FAILED)
        return fail(err, KILN_IO_FAILED, "cannot read %s: %s", path, strerror(errno));
    *mapping = (Bytes){data, info.st_size};
    return KILN_OK;
}

Status file_map(Arena *arena, const char *path, Bytes *contents, Error *err)
{
    Bytes *mapping = NEW(arena, Bytes);
    arena_own(arena, unmap, mapping);
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return fail(err, KILN_IO_FAILED, "cannot read %s: %s", path, strerror(errno));
    const Status status = map_descriptor(descriptor, path, mapping, err);
    close(descriptor);
    *contents = *mapping;
    return status;
}

void file_drop_pages(Bytes mapped)
{
    const size_t lead = (uintptr_t)mapped.data % sysconf(_SC_PAGESIZE);
    if (mapped.size)
        madvise((void *)(mapped.data - lead), lead + mapped.size, MADV_DONTNEED);
}

Status folder_create(Arena *arena, const char *path, Error *err)
{
    char *prefix = arena_format(arena, "%s/", path);
    for (char *slash = strchr(prefix + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(prefix, 0777) && errno != EEXIST)
            return fail(err, KILN_IO_FAILED, "cannot create the folder %s: %s", prefix, strerror(errno));
        *slash = '/';
    }
    if (access(prefix, F_OK))
        return fail(err, KILN_IO_FAILED, "cannot create the folder %s: %s", path, strerror(errno));
    return KILN_OK;
}

static void discard(void *resource)
{
    NewFile *file = resource;
    if (file->stream)
        fclose(file->stream);
    if (file->temporary_path)
        unlink(file->temporary_path);
}

Status new_file_open(Arena *arena, const char *path, NewFile **file, Error *err)
{
    uint32_t unique = 0;
    if (getentropy(&unique, sizeof unique))
        return fail(err, KILN_IO_FAILED, "cannot write %s: %s", path, strerror(errno));
    NewFile *created = NEW(arena, NewFile);
    arena_own(arena, discard, created);
    created->path = arena_string(arena, path);
    char *temporary_path = arena_format(arena, "%s.%08x.partial", path, unique);
    created->stream = fopen(temporary_path, "wbxe");
    if (!created->stream)
        return fail(err, KILN_IO_FAILED, "cannot write %s: %s", path, strerror(errno));
    created->temporary_path = temporary_path;
    *file = created;
    return KILN_OK;
}

Status new_file_commit(NewFile *file, Error *err)
{
    FILE *stream = file->stream;
    if (fflush(stream) || ferror(stream) || fsync(fileno(stream)))
        return fail(err, KILN_IO_FAILED, "cannot write %s: %s", file->path, strerror(errno));
    file->stream = NULL;
    if (fclose(stream) || rename(file->temporary_path, file->path))
        return fail(err, KILN_IO_FAILED, "cannot write %s: %s", file->path, strerror(errno));
    file->temporary_path = NULL;
    return KILN_OK;
}

static char *pending_path(Arena *arena, const char *path)
{
    return arena_format(arena, "%s.%d.partial", path, gettid());
}

const char *pending_file(Arena *arena, const char *path)
{
    NewFile *file = NEW(arena, NewFile);
    arena_own(arena, discard, file);
    return file->temporary_path = pending_path(arena, path);
}

Status pending_file_commit(Arena *arena, const char *path, Error *err)
{
    if (rename(pending_path(arena, path), path))
        return fail(err, KILN_IO_FAILED, "cannot write %s: %s", path, strerror(errno));
    return KILN_OK;
}

Status file_write(Arena *arena, const char *path, const void *data, size_t size, Error *err)
{
    NewFile *file = NULL;
    TRY(new_file_open(arena, path, &file, err));
    fwrite(data, 1, size, file->stream);
    return new_file_commit(file, err);
}

const char *cache_folder(Arena *arena)
{
    const char *chosen = getenv("KILN_CACHE_DIR"), *caches = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (chosen)
        return *chosen ? chosen : NULL;
    if (caches && *caches)
        return arena_format(arena, "%s/kiln", caches);
    return home ? arena_format(arena, "%s/.cache/kiln", home) : NULL;
}

bool file_exists(const char *path)
{
    return !access(path, F_OK);
}

Status text_file_map(Arena *arena, const char *path, Bytes *contents, Error *err)
{
    TRY(file_map(arena, path, contents, err));
    if (contents->size >= 3 && !memcmp(contents->data, "\xef\xbb\xbf", 3))
        *contents = (Bytes){contents->data + 3, contents->size - 3};
    return KILN_OK;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static void remove_folder(void *path)
{
    nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

Status temporary_folder(Arena *arena, const char **path, Error *err)
{
    char *name = arena_format(arena, "%s/kiln-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : P_tmpdir);
    if (!(*path = mkdtemp(name)))
        return fail(err, KILN_IO_FAILED, "cannot create %s: %s", name, strerror(errno));
    arena_own(arena, remove_folder, name);
    return KILN_OK;
}
