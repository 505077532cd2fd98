/* Each column of a linear head is an answer of its own, with its own offset and size. A loud column or a large bias
 * can hide that another no longer follows the input at all. */
#pragma once

#include "base/containers.h"
#include "base/tensor.h"

typedef struct Column {
    double count, mean, variation, error; /* the last two are sums of squares */
} Column;

typedef VEC(Column) Columns;

/* The columns are the last axis. The tensors have one shape. */
void columns_add(Arena *arena, Columns *columns, const Tensor *actual, const Tensor *reference);
/* Of the columns that vary, the share whose error is about as large as their variation. */
double columns_lost(const Columns *columns);
