#include "data/listing.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"

bool has_extension(const char *path, const char *extension)
{
    const char *dot = strrchr(path, '.');
    return dot && !strcasecmp(dot + 1, extension);
}

bool names_arrays(const char *path)
{
    return has_extension(path, "npy") || has_extension(path, "npz");
}

bool names_a_photo(const char *path)
{
    static const char *const extensions[] = {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff"};
    for (int i = 0; i < COUNT_OF(extensions); i++)
        if (has_extension(path, extensions[i]))
            return true;
    return false;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void close_folder(void *folder)
{
    closedir(folder);
}

Status list_entries(Arena *arena, const char *folder, Names *paths, Error *err)
{
    Arena *scratch = arena_create(arena);
    DIR *entries = opendir(folder);
    if (!entries)
        return fail(err, KILN_IO_FAILED, "cannot read %s: %s", folder, strerror(errno));
    arena_own(scratch, close_folder, entries);
    *paths = (Names){0};
    const char *slash = folder[strlen(folder) - 1] == '/' ? "" : "/";
    for (const struct dirent *entry; (entry = readdir(entries));)
        if (*entry->d_name != '.')
            PUSH(arena, *paths, arena_format(arena, "%s%s%s", folder, slash, entry->d_name));
    arena_destroy(scratch);
    if (paths->count)
        qsort(paths->items, paths->count, sizeof *paths->items, compare_names);
    return KILN_OK;
}

typedef enum FileKind { PHOTO, ARRAYS, INNER_ARRAYS, OTHER, KIND_COUNT } FileKind;

typedef struct Walk {
    Arena *arena;
    Names found[KIND_COUNT];
    Table entered; /* by real path, since a link can lead back up */
} Walk;

static Status walk_folder(Walk *walk, const char *folder, FileKind of_arrays, Error *err)
{
    const char *real = real_path(walk->arena, folder);
    if (real && table_get_name(&walk->entered, real))
        return KILN_OK;
    table_set_name(walk->arena, &walk->entered, real ? real : folder, walk);
    Names paths;
    TRY(list_entries(walk->arena, folder, &paths, err));
    for (int i = 0; i < paths.count; i++) {
        const char *path = paths.items[i];
        const FileKind kind = names_a_photo(path) ? PHOTO : names_arrays(path) ? of_arrays : OTHER;
        if (is_folder(path))
            TRY(walk_folder(walk, path, INNER_ARRAYS, err));
        else
            PUSH(walk->arena, walk->found[kind], path);
    }
    return KILN_OK;
}

static FileKind choose_kind(const Names *found, Preference preference)
{
    const int photos = preference == ARRAYS_IF_ANY ? 0 : found[PHOTO].count, arrays = found[ARRAYS].count;
    if (photos && photos + (preference == PHOTOS_IF_AS_MANY) > arrays)
        return PHOTO;
    if (arrays)
        return ARRAYS;
    return found[INNER_ARRAYS].count ? INNER_ARRAYS : PHOTO;
}

Status list_data(Arena *arena, const char *folder, Preference preference, Names *paths, Names *left_out, Error *err)
{
    Walk walk = {arena};
    TRY(walk_folder(&walk, folder, ARRAYS, err));
    const FileKind chosen = choose_kind(walk.found, preference);
    const Names *others = &walk.found[OTHER];
    if (!walk.found[chosen].count)
        return fail(err, KILN_BAD_DATA, "the folder %s has no .npy, .npz, JPEG, PNG, WebP, BMP or TIFF files%s%s",
                    folder, others->count ? ", only such as " : "", others->count ? others->items[0] : "");
    for (FileKind kind = 0; kind < KIND_COUNT; kind++) {
        Names *list = kind == chosen ? paths : left_out;
        for (int i = 0; i < walk.found[kind].count; i++)
            PUSH(arena, *list, walk.found[kind].items[i]);
    }
    return KILN_OK;
}
