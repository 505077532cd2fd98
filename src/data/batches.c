#include "data/batches.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/read_files.h"
#include "data/polygraphy.h"

/* ---- Finding the files ---- */

typedef struct Search {
    Arena *arena;
    const Names *inputs;
    Preference preference;
} Search;

static const char *less_extension(Arena *arena, const char *path)
{
    const char *dot = strrchr(basename(path), '.');
    return dot ? arena_format(arena, "%.*s", (int)(dot - path), path) : path;
}

static Status add_folder(const Search *search, const char *name, const char *path, BatchSource *source, Error *err)
{
    Arena *arena = search->arena;
    Folder folder = {name, .photo = photo_default_options()};
    struct stat info;
    if (stat(path, &info))
        return fail(err, KILN_IO_FAILED, "cannot read %s: %s", path, strerror(errno));
    if (S_ISDIR(info.st_mode))
        TRY(list_data(arena, path, search->preference, &folder.paths, &source->left_out, err));
    else if (names_arrays(path) || names_a_photo(path) || *name || has_extension(path, "json"))
        PUSH(arena, folder.paths, arena_string(arena, path));
    else
        return fail(
            err, KILN_BAD_DATA,
            "%s is not data: give a .npy or .npz file, a JPEG, PNG, WebP, BMP or TIFF photo, a folder, or a raw "
            "file as INPUT:FILE",
            path);
    for (int i = 0; i < folder.paths.count; i++) {
        const char *file = folder.paths.items[i],
                   *inside = S_ISDIR(info.st_mode) ? file + strlen(path) : basename(file);
        read_files_add(file);
        PUSH(arena, folder.stems, less_extension(arena, inside + (*inside == '/')));
    }
    folder.has_photos = names_a_photo(folder.paths.items[0]);
    PUSH(arena, source->folders, folder);
    return KILN_OK;
}

/* Where the path starts in "name:path" or "'name':path", if the name is the input's or, with `takes_patterns`, matches
 * it. Both may have colons of their own. */
static const char *path_for(Arena *arena, const char *entry, const char *input, bool takes_patterns)
{
    const char *found = NULL;
    for (const char *colon = entry; (colon = strchr(colon, ':')); colon++) {
        const int is_quoted = *entry == '\'' && colon - entry >= 2 && colon[-1] == '\'';
        const char *name = arena_format(arena, "%.*s", (int)(colon - entry) - 2 * is_quoted, entry + is_quoted);
        const bool is_its = takes_patterns ? name_matches(name, input) : !strcmp(name, input);
        if (is_its && (!found || !file_exists(found)))
            found = colon + 1;
    }
    return found;
}

static const char *place_in_list(Arena *arena, const char *list, const char *input, bool takes_patterns)
{
    char *rest = arena_string(arena, list);
    while (rest) {
        const char *place = path_for(arena, strsep(&rest, ","), input, takes_patterns);
        if (place)
            return place;
    }
    return NULL;
}

/* Null if the input has no place of its own. */
static const char *place_of(Arena *arena, const char *path, const char *input)
{
    if (file_exists(path)) {
        const char *slash = path[strlen(path) - 1] == '/' ? "" : "/";
        const char *inside = arena_format(arena, "%s%s%s", path, slash, input),
                   *array = arena_format(arena, "%s.npy", inside);
        if (file_exists(inside))
            return inside;
        return file_exists(array) ? array : NULL;
    }
    const char *own = place_in_list(arena, path, input, false);
    return own ? own : place_in_list(arena, path, input, true);
}

/* Puts a folder's files in the order of the first's. Single files need not share a name. */
static Status match_names(Arena *arena, const Folder *first, Folder *folder, Error *err)
{
    if (first->paths.count == 1 && folder->paths.count == 1)
        return KILN_OK;
    Table by_stem = {0};
    for (int i = 0; i < folder->paths.count; i++) {
        const char *namesake = table_get_name(&by_stem, folder->stems.items[i]);
        if (namesake)
            return fail(err, KILN_BAD_DATA, "%s and %s have the same name, and inputs are matched by it", namesake,
                        folder->paths.items[i]);
        table_set_name(arena, &by_stem, folder->stems.items[i], (void *)folder->paths.items[i]);
    }
    Names matched = {0};
    for (int i = 0; i < first->paths.count; i++) {
        PUSH(arena, matched, table_get_name(&by_stem, first->stems.items[i]));
        if (!matched.items[i])
            return fail(err, KILN_BAD_DATA, "%s has no file of the same name for the input \"%s\"",
                        first->paths.items[i], folder->name);
    }
    folder->paths = matched;
    return KILN_OK;
}

/* What lies beside the inputs' own places, in a folder or in a list. */
static Status note_the_rest(const Search *search, const char *path, const Table *places, BatchSource *source,
                            Error *err)
{
    Arena *arena = search->arena;
    Names entries = {0};
    if (is_folder(path)) {
        TRY(list_entries(arena, path, &entries, err));
        for (int i = 0; i < entries.count; i++)
            if (!table_get_name(places, entries.items[i]))
                PUSH(arena, source->left_out, entries.items[i]);
        return KILN_OK;
    }
    char *rest = arena_string(arena, path);
    for (const char *entry; (entry = strsep(&rest, ","));) {
        bool is_used = !*entry;
        for (int i = 0; i < search->inputs->count; i++)
            is_used |= path_for(arena, entry, search->inputs->items[i], true) != NULL;
        if (!is_used)
            PUSH(arena, source->left_out, entry);
    }
    return KILN_OK;
}

static Status open_folders(const Search *search, const char *path, BatchSource *source, Error *err)
{
    Arena *arena = search->arena;
    const Names *inputs = search->inputs;
    Table places = {0};
    for (int i = 0; i < inputs->count; i++) {
        const char *place = inputs->count > 1 || !file_exists(path) ? place_of(arena, path, inputs->items[i]) : NULL;
        if (!place)
            continue;
        TRY(add_folder(search, inputs->items[i], place, source, err));
        table_set_name(arena, &places, place, &places);
    }
    if (!source->folders.count)
        return add_folder(search, "", path, source, err);
    for (int i = 1; i < source->folders.count; i++) {
        Folder first = source->folders.items[0], *other = &source->folders.items[i];
        TRY(match_names(arena, other, &first, err)); /* on a copy, to find the files that only `other` has */
        TRY(match_names(arena, source->folders.items, other, err));
    }
    return note_the_rest(search, path, &places, source, err);
}

static void append_names(Arena *arena, Names *to, const Names *more)
{
    for (int i = 0; i < more->count; i++)
        PUSH(arena, *to, more->items[i]);
}

static Status append_folders(const Search *search, const char *path, BatchSource *source, Error *err)
{
    BatchSource more = {0};
    TRY(open_folders(search, path, &more, err));
    for (int i = 0; i < max_i64(more.folders.count, source->folders.count); i++) {
        Folder *to = i < source->folders.count ? &source->folders.items[i] : NULL,
               *from = i < more.folders.count ? &more.folders.items[i] : NULL;
        if (!to || !from || strcmp(to->name, from->name) != 0 || to->has_photos != from->has_photos)
            return fail(err, KILN_BAD_DATA, "\"%s\" does not have the same inputs as the batch before it", path);
        append_names(search->arena, &to->paths, &from->paths);
        append_names(search->arena, &to->stems, &from->stems);
    }
    append_names(search->arena, &source->left_out, &more.left_out);
    return KILN_OK;
}

/* Of a.jpg and a.png, the second keeps its extension. */
static void tell_stems_apart(Arena *arena, Folder *folder)
{
    Table taken = {0};
    for (int i = 0; i < folder->stems.count; i++) {
        const char **stem = &folder->stems.items[i], *extension = strrchr(basename(folder->paths.items[i]), '.');
        if (extension && table_get_name(&taken, *stem))
            *stem = arena_format(arena, "%s%s", *stem, extension);
        while (table_get_name(&taken, *stem))
            *stem = arena_format(arena, "%s-%d", *stem, i);
        table_set_name(arena, &taken, *stem, folder);
    }
}

Status batches_open_preferring(Arena *arena, const char *path, const Names *inputs, int64_t most_bytes,
                               Preference preference, BatchSource *source, Error *err)
{
    const Search search = {arena, inputs, preference};
    *source = (BatchSource){.photos_per_batch = 1, .most_bytes = most_bytes, .held = NEW(arena, HeldFile)};
    source->held->parent = arena;
    char *rest = arena_string(arena, path);
    TRY(open_folders(&search, strsep(&rest, file_exists(path) ? "" : ";"), source, err));
    while (rest)
        TRY(append_folders(&search, strsep(&rest, ";"), source, err));
    Folder *first = source->folders.items;
    tell_stems_apart(arena, first);
    if (!*first->name && has_extension(first->paths.items[0], "json"))
        TRY(polygraphy_open(arena, first->paths.items[0], &source->saved, err));
    source->file_count = source->saved ? (int)json_array_size(source->saved) : first->paths.count;
    return KILN_OK;
}

Status batches_open(Arena *arena, const char *path, const Names *inputs, int64_t most_bytes, BatchSource *source,
                    Error *err)
{
    return batches_open_preferring(arena, path, inputs, most_bytes, ARRAYS_IF_ANY, source, err);
}

int batches_count(const BatchSource *source)
{
    return (int)ceil_div(source->file_count, source->photos_per_batch);
}

/* ---- Reading them ---- */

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
    const int count = (int)min_i64(source->photos_per_batch, folder->paths.count - first);
    NamedTensor one = {folder->name, .is_raw = !folder->has_photos && !names_arrays(path)};
    NamedTensors several = {&one, 1};
    Bytes raw;
    if (one.is_raw) {
        TRY(file_map(arena, path, &raw, err));
        one.tensor = (Tensor){KILN_U8, SHAPE((int64_t)raw.size), (void *)raw.data};
    } else if (has_extension(path, "npz")) {
        TRY(npz_read(arena, path, source->most_bytes, &several, err));
    } else if (folder->has_photos) {
        TRY(read_photos(arena, folder, first, count, source->most_bytes, &one.tensor, err));
    } else {
        TRY(npy_read(arena, path, &one.tensor, err));
    }
    for (int i = 0; i < several.count; i++)
        PUSH(arena, *tensors, several.items[i]);
    return KILN_OK;
}

static Status read_files(Arena *arena, const BatchSource *source, int first, NamedTensors *tensors, Error *err)
{
    for (int i = 0; i < source->folders.count; i++)
        TRY(read_file(arena, source, &source->folders.items[i], first, tensors, err));
    return KILN_OK;
}

static Status hold_file(const BatchSource *source, int file, Error *err)
{
    HeldFile *held = source->held;
    if (held->arena && held->file == file)
        return KILN_OK;
    arena_destroy(held->arena);
    *held = (HeldFile){held->parent, .file = -1};
    held->arena = arena_create(held->parent);
    TRY(read_files(held->arena, source, file, &held->tensors, err));
    held->file = file;
    return KILN_OK;
}

Status batches_read(Arena *arena, const BatchSource *source, int index, Batch *batch, Error *err)
{
    const Folder *folder = source->folders.items;
    if (source->saved) {
        *batch = (Batch){folder->paths.items[0], arena_format(arena, "%s-%d", folder->stems.items[0], index)};
        return add_context(err, polygraphy_read(arena, json_array_get(source->saved, index), &batch->tensors, err),
                           "%s", batch->path);
    }
    const Piece piece = source->pieces ? source->pieces[index] : (Piece){index * source->photos_per_batch};
    *batch = (Batch){folder->paths.items[piece.file], folder->stems.items[piece.file], .piece = piece};
    if (!piece.rows)
        return read_files(arena, source, piece.file, &batch->tensors, err);
    if (piece.count > 1) /* with as many digits as the last, so that the names sort */
        batch->stem =
            arena_format(arena, "%s-%0*d", batch->stem, snprintf(NULL, 0, "%d", piece.count - 1), piece.index);
    TRY(hold_file(source, piece.file, err));
    for (int i = 0; i < source->held->tensors.count; i++)
        PUSH(arena, batch->tensors, source->held->tensors.items[i]);
    return KILN_OK;
}

Status batches_peek(Arena *arena, const BatchSource *source, int file, NamedTensors *tensors, Error *err)
{
    for (const Folder *folder = source->folders.items; folder < source->folders.items + source->folders.count;
         folder++) {
        NamedTensors own = {0};
        if (names_arrays(folder->paths.items[file]))
            TRY(arrays_peek(arena, folder->paths.items[file], folder->name, source->most_bytes, &own, err));
        for (int i = 0; i < own.count; i++)
            PUSH(arena, *tensors, own.items[i]);
    }
    return KILN_OK;
}
