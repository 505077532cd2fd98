/* Files that hold more samples than a model takes at once, and so are split into batches. */
#pragma once

#include "data/batches.h"
#include "graph/graph.h"

/* The array for one of a model's inputs: that of its name, or the only one, unnamed, for the only input. May be null.
 */
const Tensor *array_for_input(const NamedTensors *arrays, const Values *inputs, int index);
/* The shape with a batch axis of 1 in front, if the input has one axis more and that may be 1. */
Shape with_batch_axis(const DeclaredShape *declared, Shape shape);

/* Looks at the shapes in every file. It leaves out .npy files that are no input, such as labels, and sets `pieces` if
 * any file is a stack. A file that cannot be read stays as it is, to fail in its turn. */
void split_stacks(Arena *arena, const Values *inputs, BatchSource *source);

/* Makes `array` a copy of its part of the piece. An array that fits the input whole serves every piece. */
Status cut_piece(Arena *arena, const DeclaredShape *declared, const Piece *piece, Tensor *array, Error *err);
