/* The part of file.h that writes. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/read_files.h"

static Status cannot_write(const char *path, Error *err)
{
    return fail(err, KILN_IO_FAILED, "cannot write %s: %s", path, strerror(errno));
}

/* Such a link, as /dev/stdout is, stands for something that another program has open. */
static bool is_descriptor(const char *path)
{
    return !strncmp(path, "/proc/", strlen("/proc/")) || !strncmp(path, "/dev/fd/", strlen("/dev/fd/"));
}

/* Unlike realpath, this also finds where a link leads when nothing is there yet. */
static const char *follow_links(Arena *arena, const char *path)
{
    enum { MOST_LINKS = 40 };
    for (int i = 0; i < MOST_LINKS; i++) {
        char target[PATH_MAX];
        const int length = (int)readlink(path, target, sizeof target);
        if (length < 0 || is_descriptor(path))
            break;
        const int folder_length = *target == '/' ? 0 : (int)(basename(path) - path);
        path = arena_format(arena, "%.*s%.*s", folder_length, path, length, target);
    }
    return path;
}

bool is_stream(Arena *arena, const char *path)
{
    struct stat info;
    if (stat(path, &info) || S_ISDIR(info.st_mode))
        return false;
    return !S_ISREG(info.st_mode) || is_descriptor(follow_links(arena, path));
}

bool is_same_place(Arena *arena, const char *a, const char *b)
{
    a = follow_links(arena, a);
    b = follow_links(arena, b);
    return !strcmp(basename(a), basename(b)) && is_same_file(arena_format(arena, "%.*s.", (int)(basename(a) - a), a),
                                                             arena_format(arena, "%.*s.", (int)(basename(b) - b), b));
}

static void discard(void *resource)
{
    NewFile *file = resource;
    if (file->stream)
        fclose(file->stream);
    if (file->temporary_path)
        unlink(file->temporary_path);
}

/* A pipe is opened only on commit, so that its reader gets the whole file or nothing. */
Status new_file_open(Arena *arena, const char *path, NewFile **file, Error *err)
{
    TRY(read_files_protect(path, err));
    if (is_folder(path))
        return fail(err, KILN_IO_FAILED, "cannot write %s: it is a folder", path);
    const bool exists = file_exists(path);
    uint32_t unique = 0;
    if ((!exists && errno != ENOENT) || getentropy(&unique, sizeof unique))
        return cannot_write(path, err);
    NewFile *created = NEW(arena, NewFile);
    arena_own(arena, discard, created);
    created->path = arena_string(arena, path);
    created->target = is_stream(arena, path) ? NULL : follow_links(arena, created->path);
    created->like = created->target;
    if (!created->target && access(path, W_OK))
        return cannot_write(path, err);

    const char *beside = created->target ? created->target : arena_format(arena, "%s/kiln", temporary_root());
    char *temporary_path = arena_format(arena, "%s.%08x.partial", beside, unique);
    const int descriptor = open(temporary_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, exists ? 0600 : 0666);
    if (descriptor < 0)
        return cannot_write(path, err);
    created->temporary_path = temporary_path;
    created->stream = fdopen(descriptor, "wb");
    if (!created->stream) {
        close(descriptor);
        return cannot_write(path, err);
    }
    *file = created;
    return KILN_OK;
}

Status new_file_reserve(Arena *arena, const char *path, NewFile **file, Error *err)
{
    TRY(new_file_open(arena, path, file, err));
    fclose((*file)->stream);
    (*file)->stream = NULL;
    return KILN_OK;
}

/* If the group cannot be kept, what it was allowed must not pass to another. */
static bool copy_permissions(const char *from, const char *to)
{
    struct stat old;
    if (stat(from, &old))
        return true;
    const bool keeps_group = !chown(to, old.st_uid, old.st_gid) || !chown(to, (uid_t)-1, old.st_gid);
    const mode_t mode = old.st_mode & ACCESSPERMS;
    const mode_t as_for_others = (mode & ~S_IRWXG) | (mode & S_IRWXO) << 3;
    return !chmod(to, keeps_group ? mode : as_for_others) || errno == EPERM || errno == ENOTSUP; /* as on FAT */
}

static bool copy_stream(FILE *from, FILE *to)
{
    char bytes[1 << 16];
    for (size_t count; (count = fread(bytes, 1, sizeof bytes, from));)
        if (fwrite(bytes, 1, count, to) != count)
            return false;
    return !ferror(from);
}

/* The temporary file goes first, since a signal may end the wait for a pipe's reader. */
static Status pour(NewFile *file, Error *err)
{
    file->stream = fopen(file->temporary_path, "rbe");
    if (!file->stream)
        return cannot_write(file->path, err);
    unlink(file->temporary_path);
    file->temporary_path = NULL;
    FILE *to = fopen(file->path, "abe");
    if (!to)
        return cannot_write(file->path, err);
    const bool is_whole = copy_stream(file->stream, to);
    if (fclose(to) || !is_whole)
        return cannot_write(file->path, err);
    return KILN_OK;
}

Status new_file_commit(NewFile *file, Error *err)
{
    TRY(read_files_verify(err));
    FILE *stream = file->stream;
    if (stream && (fflush(stream) || ferror(stream) || fsync(fileno(stream))))
        return cannot_write(file->path, err);
    file->stream = NULL;
    if (stream && fclose(stream))
        return cannot_write(file->path, err);
    if (!file->target)
        return pour(file, err);
    if (!copy_permissions(file->like, file->temporary_path) || rename(file->temporary_path, file->target))
        return cannot_write(file->path, err);
    file->temporary_path = NULL;
    return KILN_OK;
}

Status file_write(Arena *arena, const char *path, const void *data, size_t size, Error *err)
{
    NewFile *file = NULL;
    TRY(new_file_open(arena, path, &file, err));
    fwrite(data, 1, size, file->stream);
    return new_file_commit(file, err);
}

Status file_back_up(Arena *arena, const char *path, Error *err)
{
    if (!file_exists(path) || is_stream(arena, path))
        return KILN_OK;
    Bytes contents;
    NewFile *copy = NULL;
    TRY(file_map(arena, path, &contents, err));
    TRY(new_file_open(arena, arena_format(arena, "%s.bak", path), &copy, err));
    copy->like = path;
    fwrite(contents.data, 1, contents.size, copy->stream);
    return new_file_commit(copy, err);
}
