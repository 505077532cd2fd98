#include "data/batches.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/read_files.h"
#include "data/polygraphy.h"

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
        if (*entry->d_name != '.' && (is_array(file) || is_photo(file)) && !is_folder(file))
            PUSH(arena, *list, file);
    }
    if (!paths->count)
        *paths = photos;
    if (!paths->count)
        return fail(err, KILN_BAD_DATA, "the folder %s has no .npy, .npz, JPEG or PNG files", path);
    qsort(paths->items, paths->count, sizeof *paths->items, compare_names);
    return KILN_OK;
}

static Status add_folder(Arena *arena, const char *name, const char *path, BatchSource *source, Error *err)
{
    Folder folder = {name, .photo = photo_default_options()};
    struct stat info;
    if (stat(path, &info))
        return fail(err, KILN_IO_FAILED, "cannot read %s: %s", path, strerror(errno));
    if (S_ISDIR(info.st_mode))
        TRY(list_folder(arena, path, &folder.paths, err));
    else if (is_array(path) || is_photo(path) || *name || has_extension(path, "json"))
        PUSH(arena, folder.paths, arena_string(arena, path));
    else
        return fail(err, KILN_BAD_DATA,
                    "%s is not data: give a .npy, .npz, JPEG or PNG file, a folder, or a raw file as INPUT:FILE", path);
    for (int i = 0; i < folder.paths.count; i++)
        read_files_add(folder.paths.items[i]);
    folder.has_photos = is_photo(folder.paths.items[0]);
    PUSH(arena, source->folders, folder);
    return KILN_OK;
}

/* Null if the input has no place of its own. */
static const char *place_of(Arena *arena, const char *path, const char *input)
{
    const char *inside = arena_format(arena, "%s/%s", path, input), *list = arena_format(arena, ",%s", path);
    if (file_exists(path))
        return file_exists(inside) ? inside : NULL;
    const char *plain = arena_format(arena, ",%s:", input), *quoted = arena_format(arena, ",'%s':", input);
    const char *label = strstr(list, quoted) ? quoted : plain, *found = strstr(list, label);
    const char *start = found ? found + strlen(label) : NULL;
    return start ? arena_format(arena, "%.*s", (int)strcspn(start, ","), start) : NULL;
}

static const char *stem_of(Arena *arena, const char *path)
{
    char *stem = arena_string(arena, basename(path));
    if (strrchr(stem, '.'))
        *strrchr(stem, '.') = '\0';
    return stem;
}

/* Puts a folder's files in the order of the first's. Single files need not share a name. */
static Status match_names(Arena *arena, const Folder *first, Folder *folder, Error *err)
{
    if (first->paths.count == 1 && folder->paths.count == 1)
        return KILN_OK;
    Table by_stem = {0};
    for (int i = 0; i < folder->paths.count; i++)
        table_set_name(arena, &by_stem, stem_of(arena, folder->paths.items[i]), (void *)folder->paths.items[i]);
    Names matched = {0};
    for (int i = 0; i < first->paths.count; i++) {
        PUSH(arena, matched, table_get_name(&by_stem, stem_of(arena, first->paths.items[i])));
        if (!matched.items[i])
            return fail(err, KILN_BAD_DATA, "%s has no file of the same name for the input \"%s\"",
                        first->paths.items[i], folder->name);
    }
    if (folder->paths.count > first->paths.count)
        TRY(match_names(arena, folder, &(Folder){first->name, first->paths}, err));
    folder->paths = matched;
    return KILN_OK;
}

static Status open_folders(Arena *arena, const char *path, const Names *inputs, BatchSource *source, Error *err)
{
    for (int i = 0; i < inputs->count; i++) {
        const char *place = inputs->count > 1 || !file_exists(path) ? place_of(arena, path, inputs->items[i]) : NULL;
        if (place)
            TRY(add_folder(arena, inputs->items[i], place, source, err));
    }
    if (!source->folders.count)
        TRY(add_folder(arena, "", path, source, err));
    for (int i = 1; i < source->folders.count; i++)
        TRY(match_names(arena, source->folders.items, &source->folders.items[i], err));
    return KILN_OK;
}

static Status append_folders(Arena *arena, const char *path, const Names *inputs, BatchSource *source, Error *err)
{
    BatchSource more = {0};
    TRY(open_folders(arena, path, inputs, &more, err));
    for (int i = 0; i < max_i64(more.folders.count, source->folders.count); i++) {
        Folder *to = i < source->folders.count ? &source->folders.items[i] : NULL,
               *from = i < more.folders.count ? &more.folders.items[i] : NULL;
        if (!to || !from || strcmp(to->name, from->name) != 0 || to->has_photos != from->has_photos)
            return fail(err, KILN_BAD_DATA, "\"%s\" does not have the same inputs as the batch before it", path);
        for (int j = 0; j < from->paths.count; j++)
            PUSH(arena, to->paths, from->paths.items[j]);
    }
    return KILN_OK;
}

Status batches_open(Arena *arena, const char *path, const Names *inputs, int64_t most_bytes, BatchSource *source,
                    Error *err)
{
    *source = (BatchSource){.photos_per_batch = 1, .most_bytes = most_bytes};
    char *rest = arena_string(arena, path);
    TRY(open_folders(arena, strsep(&rest, file_exists(path) ? "" : ";"), inputs, source, err));
    while (rest)
        TRY(append_folders(arena, strsep(&rest, ";"), inputs, source, err));
    const Folder *first = source->folders.items;
    if (!*first->name && has_extension(first->paths.items[0], "json"))
        TRY(polygraphy_open(arena, first->paths.items[0], &source->saved, err));
    source->file_count = source->saved ? (int)json_array_size(source->saved) : first->paths.count;
    return KILN_OK;
}

int batches_count(const BatchSource *source)
{
    return (int)ceil_div(source->file_count, source->photos_per_batch);
}

static Status read_photos(Arena *arena, const Folder *folder, int first, int count, int64_t most_bytes, Tensor *batch,
                          Error *err)
{
    for (int i = 0; i < count; i++) {
        Arena *scratch = arena_create(arena);
        Tensor photo;
        TRY(photo_read(scratch, folder->paths.items[first + i], &folder->photo, most_bytes, &photo, err));
        Shape shape = photo.shape;
        shape.dims[0] = count;
        if (!i)
            *batch = tensor_create(arena, KILN_F32, &shape);
        memcpy((char *)batch->data + i * tensor_bytes(&photo), photo.data, tensor_bytes(&photo));
        arena_destroy(scratch);
    }
    return KILN_OK;
}

static Status read_file(Arena *arena, const BatchSource *source, const Folder *folder, int first, NamedTensors *tensors,
                        Error *err)
{
    const char *path = folder->paths.items[first];
    const int count = (int)min_i64(source->photos_per_batch, source->file_count - first);
    NamedTensor one = {folder->name, .is_raw = !folder->has_photos && !is_array(path)};
    NamedTensors several = {&one, 1};
    Bytes raw;
    if (one.is_raw) {
        TRY(file_map(arena, path, &raw, err));
        one.tensor = (Tensor){KILN_U8, SHAPE((int64_t)raw.size), (void *)raw.data};
    } else if (has_extension(path, "npz")) {
        TRY(npz_read(arena, path, source->most_bytes, &several, err));
    } else {
        TRY(folder->has_photos ? read_photos(arena, folder, first, count, source->most_bytes, &one.tensor, err)
                               : npy_read(arena, path, &one.tensor, err));
    }
    for (int i = 0; i < several.count; i++)
        PUSH(arena, *tensors, several.items[i]);
    return KILN_OK;
}

Status batches_read(Arena *arena, const BatchSource *source, int index, Batch *batch, Error *err)
{
    const int first = index * source->photos_per_batch;
    const char *name = source->folders.items[0].paths.items[source->saved ? 0 : first];
    *batch = (Batch){name, stem_of(arena, name)};
    if (source->saved) {
        batch->stem = arena_format(arena, "%s-%d", batch->stem, index);
        return add_context(err, polygraphy_read(arena, json_array_get(source->saved, index), &batch->tensors, err),
                           "%s", name);
    }
    for (int i = 0; i < source->folders.count; i++)
        TRY(read_file(arena, source, &source->folders.items[i], first, &batch->tensors, err));
    return KILN_OK;
}
