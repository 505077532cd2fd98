#include <string.h>

#include "harness.h"

Status fuzz(Arena *arena, Bytes input, Error *err)
{
    kiln_options *options = small_options(arena);
    const bool is_mix = memmem(input.data, input.size, "floats", strlen("floats"));
    TRY(kiln_options_set(options, "precision", is_mix ? "auto" : input.size % 2 ? "int8" : "fp8", err));
    TRY(kiln_options_set(options, "recipe", saved_as(arena, "recipe.json", input), err));
    TRY(kiln_options_set(options, "max-error", "none", err));
    return kiln_build(SMALL_MODEL, scratch_path(arena, "engine"), options, NULL, err);
}
