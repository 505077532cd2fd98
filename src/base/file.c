#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <iconv.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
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

/* A shared mapping keeps its contents when its pages are dropped, as a file's does. */
static void *map_blank(size_t size)
{
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

static Status copy_descriptor(int descriptor, const char *path, Bytes *mapping, Error *err)
{
    enum { PIECE = 16 << 20 };
    struct stat info;
    if (fstat(descriptor, &info) || !S_ISREG(info.st_mode) || !info.st_size)
        return map_descriptor(descriptor, path, mapping, err);
    uint8_t *copy = map_blank(info.st_size);
    if (copy == MAP_FAILED)
        return fail(err, KILN_NO_MEMORY, "out of memory: could not hold a copy of %s", path);
    *mapping = (Bytes){copy, info.st_size};
    for (size_t at = 0; at < mapping->size;) {
        const ssize_t got = read(descriptor, copy + at, mapping->size - at < PIECE ? mapping->size - at : PIECE);
        if (got <= 0)
            return fail(err, KILN_IO_FAILED, "cannot read %s: %s", path, got ? strerror(errno) : "it shrank meanwhile");
        file_drop_pages((Bytes){copy + at, got});
        at += got;
    }
    return KILN_OK;
}

static Status open_contents(Arena *arena, const char *path, bool copies, Bytes *contents, Error *err)
{
    Bytes *mapping = NEW(arena, Bytes);
    arena_own(arena, unmap, mapping);
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return fail(err, KILN_IO_FAILED, "cannot read %s: %s", path, strerror(errno));
    const Status status = (copies ? copy_descriptor : map_descriptor)(descriptor, path, mapping, err);
    close(descriptor);
    *contents = *mapping;
    return status;
}

Status file_map(Arena *arena, const char *path, Bytes *contents, Error *err)
{
    return open_contents(arena, path, false, contents, err);
}

Status file_map_copy(Arena *arena, const char *path, Bytes *contents, Error *err)
{
    return open_contents(arena, path, true, contents, err);
}

Bytes map_copy(Arena *arena, Bytes bytes)
{
    Bytes *mapping = NEW(arena, Bytes);
    arena_own(arena, unmap, mapping);
    if (!bytes.size)
        return (Bytes){(const uint8_t *)""};
    void *copy = map_blank(bytes.size);
    if (copy == MAP_FAILED)
        raise_error(KILN_NO_MEMORY, "out of memory: could not allocate %zu bytes", bytes.size);
    return *mapping = (Bytes){memcpy(copy, bytes.data, bytes.size), bytes.size};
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

bool is_folder(const char *path)
{
    struct stat info;
    return !stat(path, &info) && S_ISDIR(info.st_mode);
}

bool is_same_file(const char *a, const char *b)
{
    struct stat first, second;
    return !stat(a, &first) && !stat(b, &second) && first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

const char *real_path(Arena *arena, const char *path)
{
    char resolved[PATH_MAX];
    return realpath(path, resolved) ? arena_string(arena, resolved) : NULL;
}

static Status from_utf16(Arena *arena, const char *path, Bytes *contents, Error *err)
{
    size_t left = contents->size, room = 2 * left;
    char *from = (char *)contents->data, *start = arena_alloc(arena, room, 1), *to = start;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return fail(err, KILN_IO_FAILED, "cannot read %s, which is UTF-16: %s", path, strerror(errno));
    iconv(converter, &from, &left, &to, &room);
    iconv_close(converter);
    *contents = (Bytes){(uint8_t *)start, to - start};
    return left ? fail(err, KILN_BAD_DATA, "%s is damaged UTF-16; save it as UTF-8", path) : KILN_OK;
}

Status text_file_map(Arena *arena, const char *path, Bytes *contents, Error *err)
{
    TRY(file_map(arena, path, contents, err));
    if (contents->size >= 2 && !memcmp(contents->data, "\xff\xfe", 2))
        return from_utf16(arena, path, contents, err);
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

const char *temporary_root(void)
{
    const char *chosen = getenv("TMPDIR");
    return chosen && *chosen ? chosen : P_tmpdir;
}

Status temporary_folder(Arena *arena, const char **path, Error *err)
{
    char *name = arena_format(arena, "%s/kiln-XXXXXX", temporary_root());
    if (!(*path = mkdtemp(name)))
        return fail(err, KILN_IO_FAILED, "cannot create %s: %s", name, strerror(errno));
    arena_own(arena, remove_folder, name);
    return KILN_OK;
}
