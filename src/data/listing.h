/* Which of the files in a folder are the data. */
#pragma once

#include "base/containers.h"

bool has_extension(const char *path, const char *extension);
bool names_arrays(const char *path);
bool names_a_photo(const char *path);

/* What to read from a folder that has both photos and arrays. */
typedef enum Preference {
    ARRAYS_IF_ANY,
    ARRAYS_IF_AS_MANY,
    PHOTOS_IF_AS_MANY,
} Preference;

/* Appends the data to `paths` in the order of the names, and every other file that is not hidden to `left_out`. Photos
 * are taken at any depth. Arrays in inner folders, which are often results, count only if there is nothing else. */
Status list_data(Arena *arena, const char *folder, Preference preference, Names *paths, Names *left_out, Error *err);

/* The files and folders directly inside, less the hidden ones. */
Status list_entries(Arena *arena, const char *folder, Names *paths, Error *err);
