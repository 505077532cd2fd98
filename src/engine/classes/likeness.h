/* Comparing the programs of one model at two shapes. They are alike if they differ only in their numbers (extents,
 * strides, offsets and other attributes), and in the contents of constants. */
#pragma once

#include "engine/classes/formulas.h"
#include "primitives/program.h"

/* What each primitive of a pattern is in a program that is like it, by id. Null for one that no root needs. Several
 * may have one image, as when two extents happen to be equal. */
typedef struct Images {
    Prim **of;
    int count;
} Images;

/* The two lists of roots go in pairs. False if the programs are not alike. */
bool find_images(Arena *arena, const Program *pattern, const Prims *pattern_roots, const Prims *roots, Images *images);
/* With the inputs and outputs as roots. */
bool find_port_images(Arena *arena, const Program *pattern, const Program *program, Images *images);

/* Sets the flag, by id, of each constant whose image has another shape or other contents. */
void note_varying(const Program *pattern, const Images *images, bool *varies);

/* The numbers of the images, and the fingerprints of the stored constants that should not vary. With null for
 * `varies`, any may. */
Numbers list_numbers(Arena *arena, const Images *images, const bool *varies);
