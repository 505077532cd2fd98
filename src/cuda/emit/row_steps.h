/* The steps of an epilogue that depend on the row alone, such as the factor of a folded norm. */
#pragma once

#include "cuda/emit/steps.h"

enum { MOST_ROW_TABLES = 4, MOST_ROW_STEPS = 128 };

/* A table holds one of their values that other steps read. */
typedef struct RowSteps {
    int count;
    int tables[MOST_ROW_TABLES]; /* steps */
    bool is_of_row[MOST_ROW_STEPS];
} RowSteps;

/* None, if they would need too many tables, or one of another type than FP32. */
RowSteps find_row_steps(const Kernel *kernel);
/* `rows` may be null. */
bool is_row_step(const RowSteps *rows, int step);
/* Whether the kernel has a STEP_TOTAL that is none of them, and so cannot be written. */
bool has_stray_total(const Kernel *kernel);

/* How many a RowMoments takes. */
int span_registers(const Kernel *kernel);

/* load_moments, read_rows and store_moments, as epilogue.h describes them. */
void emit_row_functions(StepWriter writer, const RowSteps *rows);
/* In finish: declares a row step's values, if other steps read them. */
void emit_row_value(Draft *draft, const RowSteps *rows, int step);
