#include "data/batches.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

static bool has_extension(const char *path, const char *extension)
{
    const char *dot = strrchr(path, '.');
    return dot && !strcasecmp(dot + 1, extension);
}

static bool is_array(const char *path)
{
    return has_extension(path, "npy") || has_extension(path, "npz");
}

static bool is_photo(const char *path)
{
    return has_extension(path, "jpg") || has_extension(path, "jpeg") || has_extension(path, "png");
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void close_folder(void *folder)
{
    closedir(folder);
}

static Status list_folder(Arena *arena, const char *path, Names *paths, Error *err)
{
    DIR *folder = opendir(path);
    if (!folder)
        return fail(err, KILN_IO_FAILED, "cannot read %s: %s", path, strerror(errno));
    arena_own(arena, close_folder, folder);
    Names photos = {0};
    for (const struct dirent *entry; (entry = readdir(folder));) {
        Names *list = is_array(entry->d_name) ? paths : &photos;
        const char *file = arena_format(arena, "%s/%s", path, entry->d_name);
        if (*entry->d_name != '.' && (is_array(file) || is_photo(file)))
            PUSH(arena, *list, file);
    }
    if (!paths->count)
        *paths = photos;
    if (!paths->count)
        return fail(err, KILN_BAD_DATA, "the folder %s has no .npy, .npz, JPEG or PNG files", path);
    qsort(paths->items, paths->count, sizeof *paths->items, compare_names);
    return KILN_OK;
}

Status batches_open(Arena *arena, const char *path, BatchSource *source, Error *err)
{
    *source = (BatchSource){.photo = photo_default_options(), .photos_per_batch = 1};
    struct stat info;
    if (stat(path, &info))
        return fail(err, KILN_IO_FAILED, "cannot read %s: %s", path, strerror(errno));
    if (S_ISDIR(info.st_mode))
        TRY(list_folder(arena, path, &source->paths, err));
    else if (is_array(path) || is_photo(path))
        PUSH(arena, source->paths, arena_string(arena, path));
    else
        return fail(err, KILN_BAD_DATA, "%s is not data: give a .npy, .npz, JPEG or PNG file, or a folder", path);
    source->has_photos = is_photo(source->paths.items[0]);
    return KILN_OK;
}

int batches_count(const BatchSource *source)
{
    return (int)ceil_div(source->paths.count, source->photos_per_batch);
}

static Status read_photos(Arena *arena, const BatchSource *source, int first, Tensor *batch, Error *err)
{
    const int count = (int)min_i64(source->photos_per_batch, source->paths.count - first);
    for (int i = 0; i < count; i++) {
        Arena *scratch = arena_create(arena);
        Tensor photo;
        TRY(photo_read(scratch, source->paths.items[first + i], &source->photo, &photo, err));
        Shape shape = photo.shape;
        shape.dims[0] = count;
        if (!i)
            *batch = tensor_create(arena, KILN_F32, &shape);
        memcpy((char *)batch->data + i * tensor_bytes(&photo), photo.data, tensor_bytes(&photo));
        arena_destroy(scratch);
    }
    return KILN_OK;
}

Status batches_read(Arena *arena, const BatchSource *source, int index, Batch *batch, Error *err)
{
    const int first = index * source->photos_per_batch;
    const char *path = source->paths.items[first];
    char *stem = arena_string(arena, basename(path));
    *strrchr(stem, '.') = '\0';
    *batch = (Batch){path, stem};
    if (has_extension(path, "npz"))
        return npz_read(arena, path, &batch->tensors, err);
    Tensor tensor = {0};
    TRY(source->has_photos ? read_photos(arena, source, first, &tensor, err) : npy_read(arena, path, &tensor, err));
    PUSH(arena, batch->tensors, (NamedTensor){"", tensor});
    return KILN_OK;
}
